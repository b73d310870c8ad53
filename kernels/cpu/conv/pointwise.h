// The identity transform, which lets 1×1 convolutions share the fused loads and stores (see winograd.h).
#pragma once

#include "lanes.h"

namespace seg::conv {

struct Pointwise {
  static constexpr int kKernel = 1, kTile = 4, kPatch = 4, kPlanes = 16;
  static constexpr Index kSharedBatch = 96;

  static float gain(int) { return 1; }

  static SEG_INLINE void analyse(const Vec* patch, float* planes, Index stride) {
    evaluate<kTile>(patch, planes, stride);
  }

  template <int Size>
  static SEG_INLINE void evaluate(const Vec* tile, float* planes, Index stride) {
    CONV_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
      store(planes + plane * stride, tile[plane % (Size * Size)]);
    }
  }

  template <int Size>
  static SEG_INLINE void collect(const float* planes, Index stride, Vec* tile) {
    CONV_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
      const Vec value = load(planes + plane * stride);
      tile[plane % (Size * Size)] = plane < Size * Size ? value : tile[0] + value;
    }
  }
};

}  // namespace seg::conv
