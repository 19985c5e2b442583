// Comes after common.cuh in the kernels that use bfloat16.
#include <cuda_bf16.h>

template <>
struct Format<__nv_bfloat16> {
  using Wide = float;
  static __device__ float widen(__nv_bfloat16 x) { return __bfloat162float(x); }
  template <class From>
  static __device__ __nv_bfloat16 narrow(From x) { return __float2bfloat16_rn(float(x)); }
};
