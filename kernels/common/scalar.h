// The scalar functions that the other headers here build on.
//
// Those headers are templates over `Real`: float, or the CPU's vector type, whose overloads
// cpu/simd.h declares and which must be included first. NVRTC has no standard headers, so none
// is used. Conditions are written with ?: and &, which work on vectors too.
#pragma once

#if defined(__CUDACC__) || defined(__CUDACC_RTC__)
#define SEG_INLINE __device__ __forceinline__
#define SEG_LIBM(name) name
#else
#define SEG_INLINE inline __attribute__((always_inline))
#define SEG_LIBM(name) __builtin_##name
#endif

namespace seg {

using Index = long long;

SEG_INLINE float exp_of(float x) { return SEG_LIBM(expf)(x); }
SEG_INLINE float log_of(float x) { return SEG_LIBM(logf)(x); }
SEG_INLINE float to_minus_three_quarters(float x) {
  const float root = SEG_LIBM(sqrtf)(x);
  return 1.0f / (root * SEG_LIBM(sqrtf)(root));
}

template <class T> SEG_INLINE T smaller(T a, T b) { return a < b ? a : b; }
template <class T> SEG_INLINE T larger(T a, T b) { return a > b ? a : b; }
template <class Real> SEG_INLINE Real constant(float value) { return value - Real{}; }

}  // namespace seg
