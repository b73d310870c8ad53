// The vector forms of common/scalar.h's functions, to about one unit in the last place.
// Include this before the other headers of common/, whose templates must see these overloads.
#pragma once

#include "simd.h"

namespace seg {

typedef uint32_t BitsVec __attribute__((vector_size(kLanes * 4)));

constexpr float kInfinity = __builtin_inff();
constexpr float kNan = __builtin_nanf("");
// ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// Gives 0 below -87 and infinity above 88, so never a denormal.
SEG_INLINE Vec exp_of(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // Adding it leaves a biased exponent in the low bits.
  const Vec rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  const Vec r = x - n * kLn2High - n * kLn2Low;
  Vec series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = series * r + term;
  const Vec result = series * Vec(BitsVec(rounded) << 23);
  return x < -87.0f ? Vec{} : x > 88.0f ? splat(kInfinity) : result;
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
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = to_minus_three_quarters(x[lane]);
  return x;
#endif
}

}  // namespace seg
