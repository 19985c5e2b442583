// Runs a launch: one block at a time, each of its threads a fibre with a stack of its own.
//
// A fibre keeps the processor until it meets a barrier, a warp operation or its end, and each warp
// goes as far as it can before the next starts. That is the most uneven schedule that CUDA allows,
// so a missing barrier gives a wrong answer at once, not one run in a million.
#include "threads.h"

#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <xmmintrin.h>

namespace emulator {

Place place;

namespace {

constexpr int WARP = 32, MAX_THREADS = 1024;
constexpr long STACK = (64 << 10) + 64;  // the odd size spreads the stacks over the cache's sets
constexpr unsigned FLUSH_SUBNORMALS = 0x8040;  // in MXCSR; as -ftz=true does
constexpr int FORWARD = 0, REVERSED = 1;       // any greater order is a seed

enum State { READY, AT_BARRIER, AT_EXCHANGE, DONE };
struct Fibre { void* stack; State state; Triple index; int line; unsigned mask; };

Fibre fibres[MAX_THREADS], *running;
void* scheduler;  // its stack pointer, while a fibre runs
Lanes brought, delivered[WARP];
const Lanes* delivery[WARP];
int votes, votes_counted;
const Kernel* kernel;
void** arguments;
const char* error;

// Save the registers that a call must preserve, and resume whoever stopped at `to`.
__attribute__((naked, noipa)) void switch_stack(void** from, void* to) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

void pause(State state) {
  running->state = state;
  switch_stack(&running->stack, scheduler);
}

void thread_main() {
  kernel->call(arguments);
  pause(DONE);
}

void on_signal(int signal) {
  error = signal == SIGSEGV  ? "a thread touched memory outside its arrays"
          : signal == SIGFPE ? "an integer division overflowed or was by zero"
                             : "a thread used a misaligned address, or trapped";
  pause(DONE);
}

// Lay out a stack as if `switch_stack` had stopped just before `thread_main`.
void start(int thread) {
  static char* stacks = (char*)mmap(nullptr, MAX_THREADS * STACK, PROT_READ | PROT_WRITE,
                                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  void** top = (void**)(stacks + (thread + 1) * STACK) - 2;
  *top = (void*)thread_main;
  fibres[thread].stack = top - 6;
  fibres[thread].state = READY;
}

Triple unravel(unsigned long i, Triple size) {
  return {unsigned(i % size.x), unsigned(i / size.x % size.y), unsigned(i / size.x / size.y)};
}

// 0, 1, ..., count - 1 in the launch's order.
void arrange(unsigned* items, unsigned long count, int order, unsigned long& random) {
  for (unsigned long i = 0; i < count; i++) items[i] = order == REVERSED ? count - 1 - i : i;
  if (order == FORWARD || order == REVERSED) return;
  for (unsigned long i = count - 1; i > 0; i--) {
    random = random * 6364136223846793005 + 1442695040888963407;
    unsigned &other = items[(random >> 33) % (i + 1)], item = items[i];
    items[i] = other;
    other = item;
  }
}

// Release each group of waiting lanes that is complete. Lanes that have returned don't count.
bool deliver(Fibre* warp, int width) {
  unsigned alive = 0, waiting = 0;
  for (int lane = 0; lane < width; lane++) {
    alive |= unsigned(warp[lane].state != DONE) << lane;
    waiting |= unsigned(warp[lane].state == AT_EXCHANGE) << lane;
  }
  bool released = false;
  for (int first = 0; first < width; first++) {
    if (warp[first].state != AT_EXCHANGE) continue;
    unsigned group = warp[first].mask & alive;
    if (group & ~waiting || !(group >> first & 1)) continue;
    Lanes& lanes = delivered[first];
    lanes.present = group;
    for (int lane = 0; lane < WARP; lane++) {
      bool present = group >> lane & 1;
      lanes.values[lane] = present ? brought.values[lane] : ~0ull;  // an absent lane reads as NaN
      if (present) warp[lane].state = READY, delivery[lane] = &lanes;
    }
    released = true;
  }
  if (waiting && !released) error = "a warp operation waits for a lane that never comes";
  return released;
}

void run_warp(Fibre* warp, int width, const unsigned* lanes) {
  do {
    for (int i = 0; i < WARP && !error; i++) {
      int lane = lanes[i];
      if (lane >= width || warp[lane].state != READY) continue;
      running = warp + lane;
      place.thread = running->index;
      place.lane = lane;
      switch_stack(&scheduler, running->stack);
    }
  } while (!error && deliver(warp, width));
}

// Every thread has now returned or waits at a barrier. Let them pass; false if none is left.
bool lift_barrier(int threads) {
  int waiting = 0;
  for (int i = 0; i < threads; i++) waiting += fibres[i].state == AT_BARRIER;
  if (!waiting) return false;
  if (waiting < threads) error = "some threads returned while others wait at __syncthreads";
  for (int i = 0; i < threads && !error; i++) {
    if (fibres[i].line != fibres[0].line) error = "threads wait at different __syncthreads";
    fibres[i].state = READY;
  }
  votes_counted = votes;
  votes = 0;
  return !error;
}

void run_block(int threads, int order, unsigned long& random) {
  int count = (threads + WARP - 1) / WARP;
  unsigned warps[MAX_THREADS / WARP], lanes[WARP];
  arrange(warps, count, order, random);
  arrange(lanes, WARP, order, random);
  for (int i = 0; i < threads; i++) start(i);
  // Shared memory starts out as NaN, so that reading it too early shows.
  memset(kernel->shared_begin, 0xff, kernel->shared_end - kernel->shared_begin);
  do {
    for (int i = 0; i < count; i++) {
      int first = warps[i] * WARP;
      run_warp(fibres + first, threads - first < WARP ? threads - first : WARP, lanes);
    }
  } while (!error && lift_barrier(threads));
}

void run_grid(Triple grid, Triple block, int order) {
  unsigned long blocks = 1ul * grid.x * grid.y * grid.z, random = order;
  int threads = block.x * block.y * block.z;
  place.grid_size = grid;
  place.block_size = block;
  for (int i = 0; i < threads; i++) fibres[i].index = unravel(i, block);
  unsigned* turns = new unsigned[blocks];
  arrange(turns, blocks, order, random);
  for (unsigned long i = 0; i < blocks && !error; i++) {
    place.block = unravel(turns[i], grid);
    run_block(threads, order, random);
  }
  delete[] turns;
}

bool fits(Triple size, Triple limit) {
  return size.x && size.y && size.z && size.x <= limit.x && size.y <= limit.y && size.z <= limit.z;
}

}  // namespace

int barrier(int line, bool vote) {
  running->line = line;
  votes += vote;
  pause(AT_BARRIER);
  return votes_counted;
}

const Lanes& exchange(unsigned mask, unsigned long long value) {
  running->mask = mask;
  brought.values[place.lane] = value;
  pause(AT_EXCHANGE);
  return *delivery[place.lane];
}

// Returns null, or what went wrong. `shape` is the grid's size and then the block's.
extern "C" const char* launch(const Kernel* what, void** with, const Triple* shape, int order,
                              bool flush) {
  Triple grid = shape[0], block = shape[1];
  if (!fits(grid, {0x7fffffff, 65535, 65535}) || !fits(block, {1024, 1024, 64}) ||
      block.x * block.y * block.z > MAX_THREADS)
    return "the grid or the block is past CUDA's limits";
  kernel = what, arguments = with, error = nullptr, votes = 0;

  const int signals[] = {SIGSEGV, SIGFPE, SIGILL};
  struct sigaction ours = {}, theirs[3];
  ours.sa_handler = on_signal;
  ours.sa_flags = SA_NODEFER;  // the handler never returns
  for (int i = 0; i < 3; i++) sigaction(signals[i], &ours, &theirs[i]);
  unsigned control = _mm_getcsr();
  if (flush) _mm_setcsr(control | FLUSH_SUBNORMALS);

  run_grid(grid, block, order);

  _mm_setcsr(control);
  for (int i = 0; i < 3; i++) sigaction(signals[i], &theirs[i], nullptr);
  return error;
}

}  // namespace emulator
