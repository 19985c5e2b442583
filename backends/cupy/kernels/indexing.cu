// Gathers, scatters, and the sort that makes a scatter deterministic.
#include "faults.cuh"

// Adds one more axis's indices to the positions so far, if there are any. -1 stays -1.
template <class I>
__global__ void locate(const I* indices, const Index* earlier, Index* positions, Fault* fault,
                       Index count, Index size, int message) {
  Index i = thread_number();
  if (i >= count) return;
  Index before = earlier ? earlier[i] : 0, position = checked(indices[i], size, fault, message);
  positions[i] = before < 0 || position < 0 ? -1 : before * size + position;
}

// A thread's place in a matrix: a pack of one row.
struct RowPack {
  Index row, column;
  int count;

  __device__ RowPack(Index width) : row(thread_number()) {
    column = pop_digit(row, (width + PACK - 1) / PACK) * PACK;
    count = pack_size(width - column);
  }
};

// T is the unsigned integer of the elements' width.
template <class T>
__global__ void gather(const T* x, const Index* positions, T* y, Index rows, Index width) {
  RowPack me(width);
  if (me.row >= rows) return;
  Index from = positions[me.row];
  // What a bad index picks is NaN as a float, and a bad index again as an integer.
  T spoilt = sizeof(T) > 1 ? highest<T>() / 2 : 0;
  Pack<T> found = from < 0 ? filled(spoilt) : load(x + from * width + me.column, me.count);
  store(y + me.row * width + me.column, found, me.count);
}

// Returns how many of the sorted items are `before` something, which is true of the first few.
template <class T, class F>
__device__ Index count_sorted(const T* items, Index size, F before) {
  Index low = 0;
  while (low < size) {
    Index middle = (low + size) / 2;
    if (before(items[middle])) low = middle + 1;
    else size = middle;
  }
  return low;
}

template <class T>
__device__ bool sorts_before(T x, T y) {
  auto a = widen(x), b = widen(y);
  return a < b || (b != b && a == a);  // NaN goes last
}

// One pass of a stable merge sort along rows: each `ways` sorted runs become one. An element finds
// its place by counting what precedes it in each run. `order`, if any, says where it first was.
template <class T, class I>
__global__ void merge_runs(const T* keys, const I* order, T* new_keys, I* new_order, Index count,
                           Index width, Index run, Index ways) {
  Index me = thread_number(), row = me;
  if (me >= count) return;
  Index column = pop_digit(row, width), first = quotient(column, run * ways) * run * ways;
  Index place = row * width + first;
  T key = keys[me];
  auto less = [=](T x) { return sorts_before(x, key); };
  auto less_or_equal = [=](T x) { return !sorts_before(key, x); };
  for (Index start = first; start < Min::of(first + run * ways, width); start += run) {
    const T* others = keys + row * width + start;
    Index size = Min::of(run, width - start);
    if (start > column) place += count_sorted(others, size, less);
    else if (start + run > column) place += column - start;
    else place += count_sorted(others, size, less_or_equal);
  }
  new_keys[place] = key;
  new_order[place] = order ? order[me] : I(column);
}

struct Last {
  template <class T> static __device__ T of(T, T b) { return b; }
};

// Each row of x finds its own updates among the sorted positions, and takes them in their order.
// With Sum this is the gradient of an embedding: in float32, with no atomics. If any position is
// bad it sorts first, and nothing is updated.
template <class Op, class T>
__global__ void scatter(const T* x, const T* updates, const Index* sorted, const Index* order,
                        T* y, Index rows, Index width, Index positions) {
  RowPack me(width);
  Index row = me.row;
  if (row >= rows) return;
  auto total = apply(Itself{}, load(x + row * width + me.column, me.count));
  Index next = count_sorted(sorted, positions, [=](Index position) { return position < row; });
  for (; next < positions && sorted[0] >= 0 && sorted[next] == row; next++) {
    Pack<T> update = load(updates + order[next] * width + me.column, me.count);
    FOR_PACK(i) total.at[i] = Op::of(total.at[i], widen(update.at[i]));
  }
  store(y + row * width + me.column, narrow<T>(total), me.count);
}
