// How a generated kernel finds its elements. Its arrays have one shape, and any strides.

// Axes are listed from the last to the first. Those from `rank` on are unused.
template <int AXES, int ARRAYS>
struct Indexer {
  Index rank, sizes[AXES], strides[ARRAYS][AXES];
};

// A thread's place: `count` neighbours along the last axis, or none if it is beyond the end.
template <int AXES>
struct Place {
  Index index[AXES];
  int rank, count;

  template <int ARRAYS>
  __device__ Place(const Indexer<AXES, ARRAYS>& indexer) : rank(indexer.rank) {
    Index rest = thread_number();
#pragma unroll
    for (int axis = 0; axis < AXES; axis++) {
      Index extent = axis ? indexer.sizes[axis] : (indexer.sizes[0] + PACK - 1) / PACK;
      if (axis < rank - 1) index[axis] = pop_digit(rest, extent);
      else if (axis == rank - 1 && rest < extent) index[axis] = rest, rest = 0;
      else index[axis] = 0;
    }
    index[0] *= PACK;
    count = rest ? 0 : pack_size(indexer.sizes[0] - index[0]);
  }

  __device__ Index offset(const Index (&strides)[AXES]) const {
    Index total = 0;
#pragma unroll
    for (int axis = 0; axis < AXES; axis++) {
      if (axis == rank) break;
      total += index[axis] * strides[axis];
    }
    return total;
  }

  template <class T>
  __device__ Pack<T> read(const T* array, const Index (&strides)[AXES]) const {
    return load(array + offset(strides), count, strides[0]);
  }

  // Reads an array that holds 0, 1, 2, ... and so needs no memory.
  __device__ Pack<Index> read(Index first, const Index (&strides)[AXES]) const {
    Pack<Index> pack;
    first += offset(strides);
    FOR_PACK(i) pack.at[i] = first + (i < count ? i : 0) * strides[0];
    return pack;
  }

  template <class T>
  __device__ void write(T* array, const Index (&strides)[AXES], const Pack<T>& pack) const {
    store(array + offset(strides), pack, count, strides[0]);
  }
};

// Clears a flag, which starts out set, unless all hold. Threads that race write the same value.
__device__ inline void require(bool* flag, Pack<bool> pack) {
  bool all = true;
  FOR_PACK(i) all &= pack.at[i];
  if (!all) *flag = false;
}
