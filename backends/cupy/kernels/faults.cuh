// A kernel can't raise. It notes the first bad index in four words, which the host reads when it
// next reads anything: whether the index is signed (1) or not (2), the index, the axis's size, and
// the number of the message to raise.
using Fault = unsigned long long;

// Returns the position that `index` stands for, or -1 if there is none.
template <class I>
__device__ Index checked(I index, Index size, Fault* fault, int message = 0) {
  Index position = is_signed<I> && index < 0 ? index + size : Index(index);
  if (position >= 0 && position < size) return position;
  if (atomicCAS(fault, 0ull, is_signed<I> ? 1ull : 2ull) == 0)
    fault[1] = index, fault[2] = size, fault[3] = message;
  return -1;
}
