// Turns kLanes channels-last pixels into one vector per channel, and back, in registers.
//
// Each pixel is padded to Width channels, a power of two, so that log2(Width) rounds of shuffles
// do it; few channels then cost few shuffles. More than kLanes channels go in groups.
#pragma once

#include "simd.h"

namespace seg {

SEG_INLINE Vec permute(Vec v, IntVec lanes) {
#if defined(__clang__)
  Vec result;
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = v[lanes[lane] % kLanes];
  return result;
#else
  return __builtin_shuffle(v, lanes);
#endif
}

class Transposer {
 public:
  // Up to this many floats after the last pixel are read, or overwritten.
  static constexpr Index kOverhang = kLanes;

  explicit Transposer(Index channels) : channels_(channels) {
    while (width_ < channels && width_ < kLanes) width_ *= 2;
    const int32_t packed = smaller<Index>(channels, width_);
    padding_ = lane_numbers() / width_ * packed + lane_numbers() % width_;
    packing_ = lane_numbers() / packed * width_ + lane_numbers() % packed;
  }

  // `planes` has room for the channels rounded up to a multiple of kLanes.
  void to_planes(const float* pixels, Vec* planes) const {
    with_width([&](auto width) { split<width()>(pixels, planes); });
  }

  void to_pixels(const Vec* planes, float* pixels) const {
    with_width([&](auto width) { join<width()>(planes, pixels); });
  }

 private:
  template <int Width = 2, class Body> SEG_INLINE void with_width(Body body) const {
    if constexpr (Width < kLanes)
      if (width_ > Width) return with_width<2 * Width>(body);
    body(std::integral_constant<int, Width>{});
  }

  template <int Width, int Round = 1> static SEG_INLINE void unzip(const Vec* from, Vec* to) {
    Vec next[Width];
    Vec* const result = 2 * Round == Width ? to : next;
#pragma GCC unroll 8
    for (int i = 0; i < Width / 2; ++i) {
      result[i] = shuffle<Unzip<0>>(from[2 * i], from[2 * i + 1]);
      result[Width / 2 + i] = shuffle<Unzip<1>>(from[2 * i], from[2 * i + 1]);
    }
    if constexpr (2 * Round < Width) unzip<Width, 2 * Round>(next, to);
  }

  template <int Width, int Round = 1> static SEG_INLINE void zip(const Vec* from, Vec* to) {
    Vec next[Width];
    Vec* const result = 2 * Round == Width ? to : next;
#pragma GCC unroll 8
    for (int i = 0; i < Width / 2; ++i) {
      result[2 * i] = shuffle<Zip<0>>(from[i], from[Width / 2 + i]);
      result[2 * i + 1] = shuffle<Zip<1>>(from[i], from[Width / 2 + i]);
    }
    if constexpr (2 * Round < Width) zip<Width, 2 * Round>(next, to);
  }

  template <int Width> SEG_INLINE void split(const float* pixels, Vec* planes) const {
    const Index step = kLanes / Width * channels_;
    for (Index group = 0; group < channels_; group += Width) {
      Vec padded[Width];
#pragma GCC unroll 16
      for (int i = 0; i < Width; ++i) {
        const Vec v = load(pixels + i * step + group);
        padded[i] = Width < kLanes ? permute(v, padding_) : v;
      }
      unzip<Width>(padded, planes + group);
    }
  }

  // A store's spare lanes spill into the next pixel, so the order lets later stores mend them.
  template <int Width> SEG_INLINE void join(const Vec* planes, float* pixels) const {
    const Index step = kLanes / Width * channels_;
    for (Index group = (channels_ - 1) / Width * Width; group >= 0; group -= Width) {
      Vec padded[Width];
      zip<Width>(planes + group, padded);
#pragma GCC unroll 16
      for (int i = 0; i < Width; ++i)
        store(pixels + i * step + group, Width < kLanes ? permute(padded[i], packing_) : padded[i]);
    }
  }

  Index channels_;
  int32_t width_ = 2;
  IntVec padding_, packing_;
};

}  // namespace seg
