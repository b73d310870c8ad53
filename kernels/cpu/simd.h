// One vector type for every build: 16 floats with AVX-512, 8 with AVX2, 4 with NEON and otherwise.
//
// These are GCC and Clang vector extensions: arithmetic, comparisons and ?: work lane by lane,
// and a * b + c becomes a fused multiply-add where the build has one.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(SEG_NEON)
#include <arm_neon.h>
#endif

#include "../common/scalar.h"

#define SEG_EXPORT extern "C" __attribute__((visibility("default")))

namespace seg {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef int32_t IntVec __attribute__((vector_size(kLanes * 4)));
typedef uint8_t ByteVec __attribute__((vector_size(kLanes)));

template <class To, class From> SEG_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

SEG_INLINE Vec splat(float value) { return constant<Vec>(value); }

// 0, 1, 2, ...
SEG_INLINE IntVec lane_numbers() {
  static constexpr int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  IntVec v;
  std::memcpy(&v, numbers, sizeof v);
  return v;
}

// Loads and stores need no alignment. Unlike memcpy, a store through this type is known to change
// floats only, which keeps sizes and pointers in registers.
typedef float UnalignedVec __attribute__((vector_size(kLanes * 4), aligned(4)));

SEG_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
SEG_INLINE void store(float* to, Vec v) { *reinterpret_cast<UnalignedVec*>(to) = v; }

// ASan does not see masked accesses, so sanitized builds take the plain form.
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
#define SEG_MASKED_AVX512
#elif defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
#define SEG_MASKED_AVX2
#endif

// The first `count` lanes, from 0 to kLanes; the rest are 0, and their memory is not touched.
SEG_INLINE Vec load(const float* from, Index count) {
#if defined(SEG_MASKED_AVX512)
  return count == kLanes ? load(from) : Vec(_mm512_maskz_loadu_ps((1u << count) - 1, from));
#elif defined(SEG_MASKED_AVX2)
  if (count == kLanes) return load(from);
  return _mm256_maskload_ps(from, __m256i(lane_numbers() < int32_t(count)));
#elif defined(SEG_NEON)
  if (count == kLanes) return load(from);
  // Lane by lane, because a call to memcpy would spill the caller's vectors.
  float32x4_t v = vdupq_n_f32(0);
  if (count > 0) v = vld1q_lane_f32(from, v, 0);
  if (count > 1) v = vld1q_lane_f32(from + 1, v, 1);
  if (count > 2) v = vld1q_lane_f32(from + 2, v, 2);
  return v;
#else
  if (count == kLanes) return load(from);
  Vec v{};
  std::memcpy(&v, from, count * sizeof(float));
  return v;
#endif
}

SEG_INLINE void store(float* to, Vec v, Index count) {
  if (count == kLanes) return store(to, v);
#if defined(SEG_MASKED_AVX512)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
#elif defined(SEG_NEON)
  if (count > 0) vst1q_lane_f32(to, v, 0);
  if (count > 1) vst1q_lane_f32(to + 1, v, 1);
  if (count > 2) vst1q_lane_f32(to + 2, v, 2);
#else
  std::memcpy(to, &v, count * sizeof(float));  // AVX2's masked store is very slow on AMD.
#endif
}

// A store that skips the cache, for a 64-byte aligned run of outputs too large to stay there.
// Call stream_fence() before another thread reads them.
SEG_INLINE void stream(float* to, Vec v) {
#if defined(SEG_MASKED_AVX512)
  _mm512_stream_ps(to, v);
#elif defined(SEG_MASKED_AVX2)
  _mm256_stream_ps(to, v);
#else
  store(to, v);
#endif
}

SEG_INLINE void stream_fence() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

// Bytes, one to a lane.
SEG_INLINE IntVec load_bytes(const uint8_t* from, Index count = kLanes) {
#if defined(SEG_MASKED_AVX512)
  return IntVec(_mm512_maskz_cvtepu8_epi32(-1, _mm_maskz_loadu_epi8((1u << count) - 1, from)));
#else
  ByteVec bytes{};
  count == kLanes ? std::memcpy(&bytes, from, kLanes) : std::memcpy(&bytes, from, count);
#if defined(SEG_MASKED_AVX2)
  return IntVec(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bit_cast<int64_t>(bytes))));
#elif defined(SEG_NEON)
  return IntVec(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(bit_cast<uint32_t>(bytes))))));
#else
  return __builtin_convertvector(bytes, IntVec);
#endif
#endif
}

// Every lane must be from 0 to 255.
SEG_INLINE void store_bytes(uint8_t* to, IntVec v, Index count = kLanes) {
#if defined(SEG_MASKED_AVX512)
  _mm_mask_storeu_epi8(to, (1u << count) - 1, _mm512_maskz_cvtepi32_epi8(-1, __m512i(v)));
#else
#if defined(SEG_MASKED_AVX2)
  const __m128i low = _mm256_castsi256_si128(__m256i(v));
  const __m128i words = _mm_packus_epi32(low, _mm256_extracti128_si256(__m256i(v), 1));
  const int64_t bytes = _mm_cvtsi128_si64(_mm_packus_epi16(words, words));
#elif defined(SEG_NEON)
  const uint16x4_t words = vmovn_u32(uint32x4_t(v));
  const uint32_t bytes = vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(words, words))), 0);
#else
  const ByteVec bytes = __builtin_convertvector(v, ByteVec);
#endif
  count == kLanes ? std::memcpy(to, &bytes, kLanes) : std::memcpy(to, &bytes, count);
#endif
}

// Lane i of the result is lane Pick::of(i) of a followed by b.
template <class Pick, int... Lane>
SEG_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::of(Lane)...);
#else
  return __builtin_shuffle(a, b, IntVec{Pick::of(Lane)...});
#endif
}

template <class Pick> SEG_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// shuffle<Unzip<0>> takes the even lanes of two vectors, and shuffle<Unzip<1>> the odd ones.
template <int Odd> struct Unzip {
  static constexpr int of(int lane) { return 2 * lane + Odd; }
};

// shuffle<Zip<0>> alternates the lanes of two vectors' low halves, and shuffle<Zip<1>> the high.
template <int High> struct Zip {
  static constexpr int of(int lane) { return lane / 2 + High * kLanes / 2 + lane % 2 * kLanes; }
};

// Always in the same order.
SEG_INLINE float sum_lanes(Vec v) {
  for (int width = kLanes; width > 1; width /= 2)
    v = shuffle<Unzip<0>>(v, v) + shuffle<Unzip<1>>(v, v);
  return v[0];
}

}  // namespace seg
