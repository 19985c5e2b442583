// Comes after common.cuh in the kernels that use float16, since NVIDIA's header is slow to compile.
#include <cuda_fp16.h>

template <>
struct Format<__half> {
  using Wide = float;
  static __device__ float widen(__half x) { return __half2float(x); }
  static __device__ __half narrow(double x) { return __double2half(x); }
  template <class From>
  static __device__ __half narrow(From x) { return __float2half_rn(float(x)); }
};
