// The vector forms of common/scalar.h's functions, to about two units in the last place.
// Include this before the other headers of common/, whose templates must see these overloads.
#pragma once

#include "simd.h"

namespace seg {

typedef uint32_t BitsVec __attribute__((vector_size(kLanes * 4)));

constexpr float kInfinity = __builtin_inff();
constexpr float kNan = __builtin_nanf("");
// ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// exp of each x up to 88, in place. Gives 0 below -87, so never a denormal.
// Each step waits for the one before, so several vectors in step take little longer than one.
template <int Count> SEG_INLINE void exponentiate(Vec (&x)[Count]) {
  constexpr float kRounder = 0x1.8p23f + 127;  // Adding it leaves a biased exponent in the low bits.
  Vec power[Count], series[Count];
  for (int i = 0; i < Count; ++i) {
    const Vec clamped = larger(splat(-88.0f), x[i]);  // NaN stays.
    const Vec rounded = clamped * 1.44269504f + kRounder, n = rounded - kRounder;
    power[i] = x[i] < -87.0f ? Vec{} : Vec(BitsVec(rounded) << 23);
    x[i] = clamped - n * kLn2High - n * kLn2Low;
    series[i] = splat(0.00829031473f);
  }
  // A minimax fit for the remainder, with a relative error below 1e-7.
  for (float term : {0.04189793f, 0.166676362f, 0.499991495f, 0.999999707f, 1.0f})
    for (int i = 0; i < Count; ++i) series[i] = series[i] * x[i] + term;
  for (int i = 0; i < Count; ++i) x[i] = series[i] * power[i];
}

// Gives infinity above 88.
SEG_INLINE Vec exp_of(Vec x) {
  Vec result[1] = {x};
  exponentiate(result);
  return x > 88.0f ? splat(kInfinity) : result[0];
}

// For x that is not negative.
SEG_INLINE Vec log_of(Vec x) {
  const IntVec denormal = x < 0x1p-126f;
  const BitsVec bits = BitsVec(denormal ? x * 0x1p24f : x);
  // x = m * 2^e with m from sqrt(1/2) to sqrt(2), and log m = 2 artanh((m - 1) / (m + 1)).
  const IntVec exponent = IntVec(bits - bit_cast<uint32_t>(0.70710678f)) >> 23;
  const Vec m = Vec(bits - (BitsVec(exponent) << 23));
  const Vec e = __builtin_convertvector(denormal ? exponent - 24 : exponent, Vec);
  const Vec s = (m - 1.0f) / (m + 1.0f);
  Vec series = splat(2.0f / 9);
  for (float term : {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) series = series * (s * s) + term;
  const Vec result = e * kLn2High + (series * s + e * kLn2Low);
  return x == 0.0f ? splat(-kInfinity) : x < kInfinity ? result : x;
}

SEG_INLINE Vec to_minus_three_quarters(Vec x) {
#if defined(__AVX2__)
#if defined(__AVX512F__)
  const Vec inverse_root = _mm512_maskz_rsqrt14_ps(-1, x);
  const Vec quarter = inverse_root * _mm512_maskz_rsqrt14_ps(-1, inverse_root);
#else
  const Vec inverse_root = _mm256_rsqrt_ps(x);
  const Vec quarter = inverse_root * _mm256_rsqrt_ps(inverse_root);
#endif
  // `quarter` estimates x^-1/4. Two terms of the series for (1 - error)^-3/4 correct its cube. They give
  // NaN at 0 and infinity, where the first estimate is the answer.
  const Vec half = quarter * quarter, estimate = half * quarter, error = 1.0f - x * half * half;
  const Vec refined = estimate + estimate * error * (0.75f + 0.65625f * error);
  return refined == refined ? refined : inverse_root;
#elif defined(SEG_NEON)
  const Vec root = vsqrtq_f32(x);
  return 1.0f / (root * Vec(vsqrtq_f32(root)));
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = to_minus_three_quarters(x[lane]);
  return x;
#endif
}

}  // namespace seg
