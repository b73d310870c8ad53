// Turns kLanes channels-last pixels into one vector per channel, and back, in registers.
//
// Channels go four at a time. Loads and stores put each pixel's four into the right quarter of a
// vector, so that no shuffle has to cross from one quarter to another, which is slow.
#pragma once

#include "simd.h"

namespace seg::transpose {

// Up to this many floats after the last pixel are read or overwritten, and as many planes after the last.
constexpr Index kOverhang = 3;

// Four floats from every `step`.
SEG_INLINE Vec load_quads(const float* from, Index step) {
#if defined(__AVX512F__)
  __m512 v = _mm512_maskz_broadcast_f32x4(0x000f, _mm_loadu_ps(from));
  for (int quad = 1; quad < 4; ++quad)
    v = _mm512_mask_broadcast_f32x4(v, 0xf << 4 * quad, _mm_loadu_ps(from + quad * step));
  return v;
#elif defined(__AVX2__)
  return _mm256_set_m128(_mm_loadu_ps(from + step), _mm_loadu_ps(from));
#else
  return load(from);
#endif
}

SEG_INLINE void store_quad(float* to, Vec v, int quad) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  _mm_storeu_ps(to, quad ? _mm256_extractf128_ps(v, 1) : _mm256_castps256_ps128(v));
#else
  std::memcpy(to, reinterpret_cast<const float*>(&v) + 4 * quad, 4 * sizeof(float));
#endif
}

// Within each four lanes, alternates runs of `Run` lanes from two vectors' low or high halves.
template <int Run, int High> struct Weave {
  static constexpr int of(int lane) {
    const int run = lane % 4 / Run;
    return lane / 4 * 4 + 2 * High + run / 2 * Run + lane % Run + run % 2 * kLanes;
  }
};

// Transposes each 4×4 block.
SEG_INLINE void turn(const Vec* from, Vec* to) {
  const Vec low01 = shuffle<Weave<1, 0>>(from[0], from[1]), high01 = shuffle<Weave<1, 1>>(from[0], from[1]);
  const Vec low23 = shuffle<Weave<1, 0>>(from[2], from[3]), high23 = shuffle<Weave<1, 1>>(from[2], from[3]);
  to[0] = shuffle<Weave<2, 0>>(low01, low23);
  to[1] = shuffle<Weave<2, 1>>(low01, low23);
  to[2] = shuffle<Weave<2, 0>>(high01, high23);
  to[3] = shuffle<Weave<2, 1>>(high01, high23);
}

SEG_INLINE void to_planes(const float* pixels, Index channels, Vec* planes) {
  for (Index first = 0; first < channels; first += 4) {
    Vec rows[4];
    for (int row = 0; row < 4; ++row) rows[row] = load_quads(pixels + row * channels + first, 4 * channels);
    turn(rows, planes + first);
  }
}

// A store's spare lanes spill into the next pixel, so the order lets later stores mend them.
SEG_INLINE void to_pixels(const Vec* planes, Index channels, float* pixels) {
  for (Index first = (channels - 1) / 4 * 4; first >= 0; first -= 4) {
    Vec rows[4];
    turn(planes + first, rows);
#pragma GCC unroll 16
    for (int pixel = 0; pixel < kLanes; ++pixel)
      store_quad(pixels + pixel * channels + first, rows[pixel % 4], pixel / 4);
  }
}

}  // namespace seg::transpose
