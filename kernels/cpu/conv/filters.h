// Weights into packed planes, and their gradient back out.
#pragma once

#include "../transpose.h"
#include "gemm.h"

namespace seg::conv {

// A dense weight tensor seen as depth × columns filters, which `flip` turns half way round.
struct Filters {
  float* data;
  Index depth, columns;
  Index depth_stride, column_stride, flip;

  Filters transposed() const { return {data, columns, depth, column_stride, depth_stride, flip}; }
  Filters flipped() const { return {data, depth, columns, depth_stride, column_stride, !flip}; }
  Filters column_range(Range part) const {
    return {data + part.begin * column_stride, depth, part.size(), depth_stride, column_stride, flip};
  }
  Filters depth_range(Range part) const { return transposed().column_range(part).transposed(); }
  Index padded_columns() const { return round_up(columns, kLanes); }
  // The extra cache line keeps the planes of one filter out of each other's cache sets.
  Index plane_stride() const { return round_up(depth * padded_columns(), 16) + 16; }
};

// Turns `lanes` runs of `count` floats, which start `step` apart, into `count` vectors. Spare lanes are zero.
SEG_INLINE void read_runs(const float* runs, Index step, Index lanes, Index count, Vec* vectors) {
  if (count == 1 && step == 1) {
    vectors[0] = load(runs, lanes);
  } else if (lanes == kLanes && count >= 4) {
    for (Index next = 0; next < count; next += 4) {
      const Index first = std::min(next, count - 4);
      Vec rows[4];
      for (int row = 0; row < 4; ++row) rows[row] = transpose::load_quads(runs + row * step + first, 4 * step);
      transpose::turn(rows, vectors + first);
    }
  } else {
    std::fill_n(vectors, count, Vec{});
    for (Index lane = 0; lane < lanes; ++lane) {
      for (Index at = 0; at < count; ++at) vectors[at][lane] = runs[lane * step + at];
    }
  }
}

SEG_INLINE void write_runs(const Vec* vectors, Index step, Index lanes, Index count, float* runs) {
  if (count == 1 && step == 1) {
    store(runs, vectors[0], lanes);
  } else if (lanes == kLanes && count >= 4) {
    for (Index next = 0; next < count; next += 4) {
      const Index first = std::min(next, count - 4);
      Vec rows[4];
      transpose::turn(vectors + first, rows);
      CONV_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        transpose::store_quad(runs + lane * step + first, rows[lane % 4], lane / 4);
      }
    }
  } else {
    for (Index lane = 0; lane < lanes; ++lane) {
      for (Index at = 0; at < count; ++at) runs[lane * step + at] = vectors[at][lane];
    }
  }
}

// Calls visit(first weight, channels, offset in a packed plane) for the team member's vectors of filters.
template <class Visit>
SEG_INLINE void each_filter_vector(const Filters& filters, Team team, Visit visit) {
  const Range rows = team.share(divide_up(filters.columns, kPanel) * filters.depth);
  for (Index row = rows.begin; row < rows.end; ++row) {
    const Index first = row / filters.depth * kPanel, k = row % filters.depth;
    const Index width = std::min(kPanel, filters.padded_columns() - first);
    for (Index column = first; column < first + width; column += kLanes) {
      float* weights = filters.data + k * filters.depth_stride + column * filters.column_stride;
      CONV_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        prefetch(weights, 4 * (lane * filters.column_stride + 8 * filters.depth_stride));
      }
      visit(weights, std::min<Index>(kLanes, filters.columns - column),
            first * filters.depth + k * width + column - first);
    }
  }
}

template <class Transform>
void pack_filters(const Filters filters, Team team, float* packed) {
  constexpr int kernel = Transform::kKernel, count = kernel * kernel;
  const Index stride = filters.plane_stride();
  float gains[Transform::kPlanes];
  for (int plane = 0; plane < Transform::kPlanes; ++plane) gains[plane] = Transform::gain(plane);
  each_filter_vector(filters, team, [&](const float* weights, int channels, Index offset) CONV_LAMBDA {
    Vec taps[count], planes[Transform::kPlanes];
    read_runs(weights, filters.column_stride, channels, count, taps);
    if (filters.flip) std::reverse(taps, taps + count);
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
  constexpr int kernel = Transform::kKernel, count = kernel * kernel;
  const Index stride = gradient.plane_stride();
  float gains[Transform::kPlanes];
  for (int plane = 0; plane < Transform::kPlanes; ++plane) gains[plane] = Transform::gain(plane);
  each_filter_vector(gradient, team, [&](float* weights, int channels, Index offset) CONV_LAMBDA {
    Vec taps[count], planes[Transform::kPlanes];
    for (int plane = 0; plane < Transform::kPlanes; ++plane) {
      prefetch(packed + plane * stride + offset, 256);
      Vec sum = load(packed + plane * stride + offset);
      for (int copy = 1; copy < copies; ++copy)
        sum += load(packed + (copy * Transform::kPlanes + plane) * stride + offset);
      planes[plane] = sum * gains[plane];
    }
    Transform::template collect<kernel>(reinterpret_cast<float*>(planes), kLanes, taps);
    if (gradient.flip) std::reverse(taps, taps + count);
    write_runs(taps, gradient.column_stride, channels, count, weights);
  });
}

}  // namespace seg::conv
