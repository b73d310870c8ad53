// Turns kLanes channels-last pixels into one vector per channel, and back, in registers.
//
// Channels go four at a time. Loads and stores put each pixel's four into the right quarter of a
// vector, so that no shuffle has to cross from one quarter to another, which is slow.
#pragma once

#include "simd.h"

namespace seg::transpose {

// Up to this many floats after the last pixel are read or overwritten.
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

// Four channels of kLanes pixels, from the first of them in the first pixel.
SEG_INLINE void to_planes(const float* pixels, Index channels, Vec (&planes)[4]) {
  Vec rows[4];
  for (int row = 0; row < 4; ++row) rows[row] = load_quads(pixels + row * channels, 4 * channels);
  turn(rows, planes);
}

SEG_INLINE void to_pixels(const Vec (&planes)[4], Index channels, float* pixels) {
  Vec rows[4];
  turn(planes, rows);
#pragma GCC unroll 16
  for (int pixel = 0; pixel < kLanes; ++pixel) store_quad(pixels + pixel * channels, rows[pixel % 4], pixel / 4);
}

// Calls body(first channel, constant count) for each four channels. A short group comes first: its stores
// spill into the next pixel, which the later ones mend.
template <class Body> SEG_INLINE void for_quads(Index channels, Body body) {
  const Index whole = channels / 4 * 4;
  if (channels % 4 == 1) body(whole, 1);
  if (channels % 4 == 2) body(whole, 2);
  if (channels % 4 == 3) body(whole, 3);
  for (Index first = 0; first < whole; first += 4) body(first, 4);
}

// Three channels need no memory in between. Three vectors hold each channel once in every lane, since
// kLanes is no multiple of 3, so two blends collect a channel and one shuffle puts it in order.
template <int Part, int Channel> struct Blend {
  static constexpr int of(int lane) { return (Part * kLanes + lane) % 3 == Channel ? kLanes + lane : lane; }
};

template <int Channel> struct LaneOfPixel {
  static constexpr int of(int pixel) { return (3 * pixel + Channel) % kLanes; }
};

template <int Channel> struct PixelOfLane {
  static constexpr int of(int lane) { return lane % 3 == Channel ? lane / 3 : of(lane + kLanes); }
};

struct Triple {
  Vec part[3];
};

template <int Channel> SEG_INLINE Vec plane_of(Triple pixels) {
  const auto [a, b, c] = pixels.part;
  const Vec mixed = shuffle<Blend<2, Channel>>(shuffle<Blend<1, Channel>>(a, b), c);
  return shuffle<LaneOfPixel<Channel>>(mixed, mixed);
}

SEG_INLINE Triple to_planes(Triple pixels) { return {plane_of<0>(pixels), plane_of<1>(pixels), plane_of<2>(pixels)}; }

SEG_INLINE Triple to_pixels(Triple planes) {
  const auto [r, g, b] = planes.part;
  const Vec red = shuffle<PixelOfLane<0>>(r, r), green = shuffle<PixelOfLane<1>>(g, g);
  const Vec blue = shuffle<PixelOfLane<2>>(b, b);
  return {shuffle<Blend<0, 2>>(shuffle<Blend<0, 1>>(red, green), blue),
          shuffle<Blend<1, 2>>(shuffle<Blend<1, 1>>(red, green), blue),
          shuffle<Blend<2, 2>>(shuffle<Blend<2, 1>>(red, green), blue)};
}

}  // namespace seg::transpose
