// The vector forms of common/scalar.h's functions, to about two units in the last place.
// Include this before the other headers of common/, whose templates must see these overloads.
#pragma once

#include "simd.h"

namespace seg {

typedef uint32_t BitsVec __attribute__((vector_size(kLanes * 4)));

constexpr float kInfinity = __builtin_inff();
constexpr float kNan = __builtin_nanf("");
// ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
// Both are positive, so that an infinite exponent gives infinity.
constexpr float kLn2High = 0.693145752f, kLn2Low = 1.42860677e-6f;

// NaN stays. Given a constant, GCC would turn `larger` into a comparison and a blend.
SEG_INLINE Vec at_least(float floor, Vec x) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(-1, splat(floor), x);
#elif defined(__AVX2__)
  return _mm256_max_ps(splat(floor), x);
#elif defined(SEG_NEON)
  return vmaxq_f32(splat(floor), x);
#else
  return larger(splat(floor), x);
#endif
}

// exp(x) for x up to 88, in two steps, so that a loop can overlap one vector's first with another's second.
// It is 0 from -88 down. The error grows with x, by about as much as the rounding of x itself would add.
class Exponential {
 public:
  Exponential() = default;

  SEG_INLINE explicit Exponential(Vec x) {
    constexpr float kLog2E = 1.44269504f;
    constexpr float kRounder = 0x1.8p23f + 127;  // Adding it leaves a biased exponent in the low bits.
    const Vec clamped = at_least(-88.0f, x);
    const Vec rounded = clamped * kLog2E + kRounder;
    power_ = Vec(BitsVec(rounded) << 23);
    fraction_ = clamped * kLog2E - (rounded - kRounder);
  }

  SEG_INLINE Vec value() const {
    // A minimax fit of 2^x from -1/2 to 1/2, with a relative error below 1e-7.
    Vec series = splat(0.00132647272f);
    for (float term : {0.0096715128f, 0.0555073374f, 0.240222421f, 0.693146977f, 1.0f})
      series = series * fraction_ + term;
    return series * power_;
  }

 private:
  Vec power_, fraction_;
};

// exp of each x up to 88, in place.
template <int Count> SEG_INLINE void exponentiate(Vec (&x)[Count]) {
  Exponential halfway[Count];
  for (int i = 0; i < Count; ++i) halfway[i] = Exponential(x[i]);
  for (int i = 0; i < Count; ++i) x[i] = halfway[i].value();
}

// Gives infinity above 88.
SEG_INLINE Vec exp_of(Vec x) { return x > 88.0f ? splat(kInfinity) : Exponential(x).value(); }

// log(x * 2^shift), for x that is positive and not denormal. It has two steps, as Exponential has.
class Logarithm {
 public:
  Logarithm() = default;

  SEG_INLINE explicit Logarithm(Vec x, IntVec shift = IntVec{}) {
    // x = m * 2^e with m from sqrt(1/2) to sqrt(2), and log m = 2 artanh((m - 1) / (m + 1)).
    const IntVec exponent = IntVec(BitsVec(x) - bit_cast<uint32_t>(0.70710678f)) >> 23;
    const Vec m = Vec(BitsVec(x) - (BitsVec(exponent) << 23));
    ratio_ = (m - 1.0f) / (m + 1.0f);
    exponent_ = x < kInfinity ? __builtin_convertvector(exponent + shift, Vec) : x;
  }

  SEG_INLINE Vec value() const {
    Vec series = splat(2.0f / 9);
    for (float term : {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) series = series * (ratio_ * ratio_) + term;
    return exponent_ * kLn2High + (series * ratio_ + exponent_ * kLn2Low);
  }

 private:
  Vec ratio_, exponent_;
};

// For x that is not negative.
SEG_INLINE Vec log_of(Vec x) {
  const IntVec denormal = x < 0x1p-126f;
  return x == 0.0f ? splat(-kInfinity) : Logarithm(denormal ? x * 0x1p24f : x, denormal & -24).value();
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
