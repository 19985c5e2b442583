// What a kernel's library may ask of the scheduler in threads.cc.
#pragma once

namespace emulator {

struct Triple { unsigned x, y, z; };

// The running thread's place in the launch. The scheduler sets it before each turn.
struct Place { Triple thread, block, block_size, grid_size; int lane; };
extern Place place;

// Wait for the block's other threads, which must come to the same `line`.
// Returns how many of them voted true.
int barrier(int line, bool vote);

// Wait for the lanes in `mask`, and return the value that each of the 32 brought.
struct Lanes { unsigned present; unsigned long long values[32]; };
const Lanes& exchange(unsigned mask, unsigned long long value);

// A kernel as its library exports it. The fields are mirrored in kernels.py.
struct Parameter { const char* (*type)(); unsigned long size; };
struct Kernel {
  void (*call)(void** arguments);
  const Parameter* parameters;  // ends with a null type
  char *shared_begin, *shared_end;
};

}  // namespace emulator
