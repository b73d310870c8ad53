// Weights into packed planes, and their gradient back out.
#pragma once

#include "gemm.h"

namespace seg::conv {

// A weight tensor seen as depth × columns filters. Negative tap strides turn the filters half way round.
struct Filters {
  float* data;
  Index depth, columns;
  Index depth_stride, column_stride, y_stride, x_stride;

  Filters transposed() const {
    return {data, columns, depth, column_stride, depth_stride, y_stride, x_stride};
  }
  Filters flipped(int kernel) const {
    return {data + (kernel - 1) * (y_stride + x_stride),
            depth,
            columns,
            depth_stride,
            column_stride,
            -y_stride,
            -x_stride};
  }
  Index padded_columns() const { return round_up(columns, kLanes); }
  // The extra cache line keeps the planes of one filter out of each other's cache sets.
  Index plane_stride() const { return round_up(depth * padded_columns(), 16) + 16; }
};

// Calls visit(first weight, channels, offset in a packed plane) for the team member's vectors of filters.
template <class Visit>
SEG_INLINE void each_filter_vector(const Filters& filters, Team team, Visit visit) {
  const Range rows = team.share(divide_up(filters.columns, kPanel) * filters.depth);
  for (Index row = rows.begin; row < rows.end; ++row) {
    const Index first = row / filters.depth * kPanel, k = row % filters.depth;
    const Index width = std::min(kPanel, filters.padded_columns() - first);
    for (Index column = first; column < first + width; column += kLanes) {
      visit(filters.data + k * filters.depth_stride + column * filters.column_stride,
            std::min<Index>(kLanes, filters.columns - column),
            first * filters.depth + k * width + column - first);
    }
  }
}

template <class Transform>
void pack_filters(const Filters filters, Team team, float* packed) {
  constexpr int kernel = Transform::kKernel;
  const Index stride = filters.plane_stride();
  float gains[Transform::kPlanes];
  for (int plane = 0; plane < Transform::kPlanes; ++plane) gains[plane] = Transform::gain(plane);
  each_filter_vector(filters, team, [&](const float* weights, int channels, Index offset) CONV_LAMBDA {
    Vec taps[kernel * kernel], planes[Transform::kPlanes];
    if (channels < kLanes) std::fill_n(taps, kernel * kernel, Vec{});
    for (int lane = 0; lane < channels; ++lane, weights += filters.column_stride) {
      prefetch(weights, 4 * 4 * filters.depth_stride);
      CONV_UNROLL for (int y = 0; y < kernel; ++y) {
        CONV_UNROLL for (int x = 0; x < kernel; ++x) {
          reinterpret_cast<float*>(taps + y * kernel + x)[lane] =
              weights[y * filters.y_stride + x * filters.x_stride];
        }
      }
    }
    Transform::template evaluate<kernel>(taps, reinterpret_cast<float*>(planes), kLanes);
    for (int plane = 0; plane < Transform::kPlanes; ++plane) {
      prefetch(packed + plane * stride + offset, 256);
      store(packed + plane * stride + offset, planes[plane] * gains[plane]);
    }
  });
}

// Adds up `copies` packed gradients, which lie side by side, and writes the weights' gradient.
template <class Transform>
void unpack_gradient(const float* packed, int copies, Team team, const Filters gradient) {
  constexpr int kernel = Transform::kKernel;
  const Index stride = gradient.plane_stride();
  float gains[Transform::kPlanes];
  for (int plane = 0; plane < Transform::kPlanes; ++plane) gains[plane] = Transform::gain(plane);
  each_filter_vector(gradient, team, [&](float* weights, int channels, Index offset) CONV_LAMBDA {
    Vec taps[kernel * kernel], planes[Transform::kPlanes];
    for (int plane = 0; plane < Transform::kPlanes; ++plane) {
      prefetch(packed + plane * stride + offset, 256);
      Vec sum = load(packed + plane * stride + offset);
      for (int copy = 1; copy < copies; ++copy)
        sum += load(packed + (copy * Transform::kPlanes + plane) * stride + offset);
      planes[plane] = sum * gains[plane];
    }
    Transform::template collect<kernel>(reinterpret_cast<float*>(planes), kLanes, taps);
    for (int lane = 0; lane < channels; ++lane, weights += gradient.column_stride) {
      prefetch(weights, 4 * 4 * gradient.depth_stride);
      CONV_UNROLL for (int y = 0; y < kernel; ++y) {
        CONV_UNROLL for (int x = 0; x < kernel; ++x) {
          weights[y * gradient.y_stride + x * gradient.x_stride] =
              reinterpret_cast<float*>(taps + y * kernel + x)[lane];
        }
      }
    }
  });
}

}  // namespace seg::conv
