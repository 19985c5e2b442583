// CUDA C++ as g++ understands it: the keywords and built-in functions that kernels use.
// To teach the emulator another built-in, add it here.
#pragma once

#define __CUDACC_VER_MAJOR__ 13
#include <cuda_bf16.h>  // NVIDIA's own headers have host versions of the 16-bit types
#include <cuda_fp16.h>
#include <math.h>
#include <string.h>

#include <type_traits>
#include <utility>

#include "threads.h"

// Keywords. Blocks run one at a time, so one static variable serves them all.
#undef __shared__
#define __shared__ static
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __grid_constant__
#define __grid_constant__
#define threadIdx (::emulator::place.thread)
#define blockIdx (::emulator::place.block)
#define blockDim (::emulator::place.block_size)
#define gridDim (::emulator::place.grid_size)
constexpr int warpSize = 32;

namespace emulator {

template <class To, class From>
To same_bits(From from) {
  To to{};
  memcpy((void*)&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

// `source` counts within the caller's group of `width` lanes; outside it, a lane reads itself.
template <class T>
T shuffle(unsigned mask, T value, int source, int width) {
  int lane = place.lane;
  if (source >= 0 && source < width) lane += source - lane % width;
  return same_bits<T>(exchange(mask, same_bits<unsigned long long>(value)).values[lane]);
}

template <class T>
T replace(T* address, T value) { return std::exchange(*address, value); }

}  // namespace emulator

// Barriers and warp operations.
#define __syncthreads() ((void)::emulator::barrier(__LINE__, false))
#define __syncthreads_count(vote) ::emulator::barrier(__LINE__, vote)
#define __syncthreads_or(vote) (__syncthreads_count(vote) > 0)
#define __syncthreads_and(vote) (__syncthreads_count(!(vote)) == 0)
inline void __threadfence() {}
inline void __trap() { __builtin_trap(); }
inline void __syncwarp(unsigned mask = ~0u) { emulator::exchange(mask, 0); }

#define SHUFFLE(name, source)                                \
  template <class T>                                         \
  T name(unsigned mask, T value, int n, int width = 32) {    \
    int lane = emulator::place.lane % width;                 \
    return emulator::shuffle(mask, value, source, width);    \
  }
SHUFFLE(__shfl_sync, n & (width - 1))
SHUFFLE(__shfl_xor_sync, lane ^ n)
SHUFFLE(__shfl_down_sync, lane + n)
SHUFFLE(__shfl_up_sync, lane - n)
#undef SHUFFLE

inline unsigned __ballot_sync(unsigned mask, int vote) {
  const emulator::Lanes& lanes = emulator::exchange(mask, vote != 0);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; lane++) votes |= unsigned(lanes.values[lane] & 1) << lane;
  return votes & lanes.present;
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

// Atomics. No fibre is interrupted, so plain code will do.
#define ATOMIC(name, T, result) \
  inline T name(T* p, T v) { return emulator::replace<T>(p, result); }
#define INTEGER_ATOMICS(T)                                                  \
  ATOMIC(atomicAdd, T, *p + v) ATOMIC(atomicSub, T, *p - v)                 \
  ATOMIC(atomicMin, T, v < *p ? v : *p) ATOMIC(atomicMax, T, v > *p ? v : *p) \
  ATOMIC(atomicAnd, T, *p & v) ATOMIC(atomicOr, T, *p | v)                  \
  ATOMIC(atomicXor, T, *p ^ v) ATOMIC(atomicExch, T, v)                     \
  inline T atomicCAS(T* p, T expected, T v) { return *p == expected ? atomicExch(p, v) : *p; }
INTEGER_ATOMICS(int)
INTEGER_ATOMICS(unsigned)
INTEGER_ATOMICS(unsigned long long)
ATOMIC(atomicMin, long long, v < *p ? v : *p)
ATOMIC(atomicMax, long long, v > *p ? v : *p)
ATOMIC(atomicAdd, float, *p + v)
ATOMIC(atomicAdd, double, *p + v)
ATOMIC(atomicExch, float, v)
#undef INTEGER_ATOMICS
#undef ATOMIC
inline unsigned short atomicCAS(unsigned short* p, unsigned short expected, unsigned short v) {
  return *p == expected ? emulator::replace(p, v) : *p;
}

// Bits.
inline int __float_as_int(float x) { return emulator::same_bits<int>(x); }
inline unsigned __float_as_uint(float x) { return emulator::same_bits<unsigned>(x); }
inline float __int_as_float(int x) { return emulator::same_bits<float>(x); }
inline float __uint_as_float(unsigned x) { return emulator::same_bits<float>(x); }
inline long long __double_as_longlong(double x) { return emulator::same_bits<long long>(x); }
inline double __longlong_as_double(long long x) { return emulator::same_bits<double>(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline unsigned __brev(unsigned x) {
  unsigned reversed = 0;
  for (int bit = 0; bit < 32; bit++) reversed |= (x >> bit & 1) << (31 - bit);
  return reversed;
}
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return (1ull * high << 32 | low) << (shift & 31) >> 32;
}
template <class T>
T __ldg(const T* address) { return *address; }
template <class T>
void __stwb(T* address, T value) { *address = value; }

// Mathematics. The functions are the host's, so their last bits may differ from a device's.
using std::abs, std::isfinite, std::isinf, std::isnan, std::signbit;
template <class A, class B>
using IfNumbers = std::enable_if_t<std::is_arithmetic_v<A> && std::is_arithmetic_v<B>,
                                   std::common_type_t<A, B>>;
template <class A, class B>
IfNumbers<A, B> min(A a, B b) { return a != a || b < a ? b : a; }
template <class A, class B>
IfNumbers<A, B> max(A a, B b) { return a != a || b > a ? b : a; }
inline float rsqrtf(float x) { return 1 / sqrt(double(x)); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrtl(x); }
inline double normcdf(double x) { return erfc(-x * M_SQRT1_2) / 2; }
inline float normcdff(float x) { return normcdf(x); }
inline double erfinv(double y) {
  if (!(fabs(y) < 1)) return fabs(y) == 1 ? y * INFINITY : NAN;
  // Newton's method, on erfc in the tails, where erf has too few digits left.
  long double a = fabs(y), x = a < 0.5 ? a : sqrtl(-logl(1 - a * a));
  for (int step = 0; step < 8; step++)
    x -= (a < 0.5 ? erfl(x) - a : (1 - a) - erfcl(x)) * expl(x * x) / M_2_SQRTPIl;
  return copysign(double(x), y);
}
inline float erfinvf(float y) { return erfinv(y); }
#define __expf expf  // glibc has taken these two names
#define __logf logf

// These round once, and are never fused into a multiply-add.
#define ROUNDED(name, T, result) \
  inline T name(T a, T b) { volatile T rounded = result; return rounded; }
ROUNDED(__fadd_rn, float, a + b) ROUNDED(__dadd_rn, double, a + b)
ROUNDED(__fsub_rn, float, a - b) ROUNDED(__dsub_rn, double, a - b)
ROUNDED(__fmul_rn, float, a * b) ROUNDED(__dmul_rn, double, a * b)
ROUNDED(__fdiv_rn, float, a / b) ROUNDED(__ddiv_rn, double, a / b)
#undef ROUNDED

// `EXPORT(symbol, kernel)` describes a kernel to kernels.py. A library's uninitialized data, which
// the linker marks, is exactly its `__shared__` variables.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

namespace emulator {

template <class T>
const char* type_name() { return __PRETTY_FUNCTION__; }

template <auto kernel>
struct Exported;

template <class... A, void (*kernel)(A...)>
struct Exported<kernel> {
  template <size_t... I>
  static void spread(void** arguments, std::index_sequence<I...>) { kernel(*(A*)arguments[I]...); }
  static void call(void** arguments) { spread(arguments, std::index_sequence_for<A...>{}); }
  static constexpr Parameter parameters[] = {{type_name<A>, sizeof(A)}..., {}};
  static constexpr Kernel description = {call, parameters, __bss_start, _end};
};

}  // namespace emulator

#define EXPORT(symbol, ...)                                                        \
  extern "C" __attribute__((visibility("default"))) const emulator::Kernel symbol = \
      emulator::Exported<&__VA_ARGS__>::description;
