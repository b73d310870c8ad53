// Winograd's F(4×4, 3×3): 36 products per tile where direct convolution needs 144.
//
// A transform turns a tile into `kPlanes` numbers per channel, such that convolution becomes one matrix
// product per plane:  outputs = collect(gain · evaluate(filter) · analyse(patch)).
// `collect` is the transpose of `evaluate`, so outputs and filter can swap roles, which gives the weight
// gradient:  filter = collect(gain · evaluate(outputs) · analyse(patch)).
#pragma once

#include "lanes.h"

namespace seg::conv {

struct Winograd {
  static constexpr int kKernel = 3, kTile = 4, kPatch = 6, kPlanes = 36;
  static constexpr Index kSharedBatch = 192, kSlabBytes = 2560 << 10;

  static float gain(int plane) {
    constexpr double at_a = 2.0 * kA2 * (kA2 - kB2), at_b = 2.0 * kB2 * (kB2 - kA2);
    static constexpr double inverse[6] = {1.0 / (kA2 * kB2), 1 / at_a, 1 / at_a, 1 / at_b, 1 / at_b, 1};
    return inverse[plane / 6] * inverse[plane % 6];
  }

  static SEG_INLINE void analyse(const Vec* patch, float* planes, Index stride) {
    Vec rows[36], column[6];
    CONV_UNROLL for (int y = 0; y < 6; ++y) lagrange(patch + 6 * y, 1, rows + 6 * y);
    CONV_UNROLL for (int x = 0; x < 6; ++x) {
      lagrange(rows + x, 6, column);
      CONV_UNROLL for (int y = 0; y < 6; ++y, planes += stride) store(planes, column[y]);
    }
  }

  template <int Size>
  static SEG_INLINE void evaluate(const Vec* tile, float* planes, Index stride) {
    Vec rows[Size * 6], column[6];
    CONV_UNROLL for (int y = 0; y < Size; ++y) at_points<Size>(tile + Size * y, 1, rows + 6 * y);
    CONV_UNROLL for (int x = 0; x < 6; ++x) {
      at_points<Size>(rows + x, 6, column);
      CONV_UNROLL for (int y = 0; y < 6; ++y, planes += stride) store(planes, column[y]);
    }
  }

  template <int Size>
  static SEG_INLINE void collect(const float* planes, Index stride, Vec* tile) {
    Vec rows[Size * 6], column[6];
    CONV_UNROLL for (int x = 0; x < 6; ++x) {
      CONV_UNROLL for (int y = 0; y < 6; ++y, planes += stride) column[y] = load(planes);
      from_points<Size>(column, rows + x, 6);
    }
    CONV_UNROLL for (int y = 0; y < Size; ++y) from_points<Size>(rows + 6 * y, tile + Size * y, 1);
  }

 private:
  // The points are 0, ±a, ±b and infinity. These round better than ±1 and ±2, and their powers are exact.
  static constexpr float kA = 0.625f, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;

  // Products of the input with the coefficients of each point's (unscaled) Lagrange polynomial.
  static SEG_INLINE void lagrange(const Vec* in, int step, Vec* out) {
    const Vec x0 = in[0], x1 = in[step], x2 = in[2 * step], x3 = in[3 * step], x4 = in[4 * step];
    const Vec even_a = x4 - kB2 * x2, odd_a = x3 - kB2 * x1, even_b = x4 - kA2 * x2, odd_b = x3 - kA2 * x1;
    out[0] = even_b - kB2 * (x2 - kA2 * x0);
    out[1] = even_a + kA * odd_a;
    out[2] = even_a - kA * odd_a;
    out[3] = even_b + kB * odd_b;
    out[4] = even_b - kB * odd_b;
    out[5] = (in[5 * step] - kA2 * x3) - kB2 * odd_b;
  }

  template <int Size>
  static SEG_INLINE void at_points(const Vec* in, int step, Vec* out) {
    const Vec last = in[(Size - 1) * step];
    const Vec even_a = in[0] + kA2 * in[2 * step], even_b = in[0] + kB2 * in[2 * step];
    const Vec odd_a = Size == 4 ? in[step] + kA2 * last : in[step];
    const Vec odd_b = Size == 4 ? in[step] + kB2 * last : in[step];
    out[0] = in[0];
    out[1] = even_a + kA * odd_a;
    out[2] = even_a - kA * odd_a;
    out[3] = even_b + kB * odd_b;
    out[4] = even_b - kB * odd_b;
    out[5] = last;
  }

  template <int Size>
  static SEG_INLINE void from_points(const Vec* in, Vec* out, int step) {
    const Vec even_a = in[1] + in[2], odd_a = in[1] - in[2], even_b = in[3] + in[4], odd_b = in[3] - in[4];
    out[0] = in[0] + even_a + even_b;
    out[step] = kA * odd_a + kB * odd_b;
    if constexpr (Size == 4) {
      out[2 * step] = kA2 * even_a + kB2 * even_b;
      out[3 * step] = in[5] + kA2 * kA * odd_a + kB2 * kB * odd_b;
    } else {
      out[2 * step] = in[5] + kA2 * even_a + kB2 * even_b;
    }
  }
};

}  // namespace seg::conv
