// Vectors across channels. A map is channels-last, so one vector holds neighbouring channels of one pixel.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "../parallel.h"

#define CONV_LAMBDA __attribute__((always_inline))
#define CONV_UNROLL _Pragma("GCC unroll 16")

namespace seg::conv {

constexpr Index divide_up(Index value, Index step) { return (value + step - 1) / step; }
constexpr Index round_up(Index value, Index step) { return divide_up(value, step) * step; }

SEG_INLINE Vec magnitude(Vec value) { return Vec(IntVec(value) & 0x7fffffff); }

// Takes an offset, because the address may lie past the end of the array.
SEG_INLINE void prefetch(const void* base, Index bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes));
}

// The channels from `first` on that fit in a vector. Missing ones read as zero and are never written.
struct Channels {
  const Index first, count;

  SEG_INLINE Channels(Index first, Index total)
      : first(first), count(std::min<Index>(kLanes, total - first)) {}

  SEG_INLINE IntVec read(const std::uint8_t* pixel) const { return load_bytes(pixel + first, count); }
  SEG_INLINE void write(std::uint8_t* pixel, IntVec value) const { store_bytes(pixel + first, value, count); }
#if defined(SEG_MASKED_AVX512)
  // Always masking costs nothing here, and leaves the unrolled tile loops without branches.
  SEG_INLINE Vec read(const float* pixel) const {
    return _mm512_maskz_loadu_ps((1u << count) - 1, pixel + first);
  }
  SEG_INLINE void write(float* pixel, Vec value) const {
    _mm512_mask_storeu_ps(pixel + first, (1u << count) - 1, value);
  }
#else
  SEG_INLINE Vec read(const float* pixel) const { return load(pixel + first, count); }
  SEG_INLINE void write(float* pixel, Vec value) const { store(pixel + first, value, count); }
#endif
};

using Range = Share;

}  // namespace seg::conv
