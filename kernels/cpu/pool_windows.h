// How the pooling kernels walk over windows, a vector of them at a time.
#pragma once

#include "parallel.h"
#include "vector_math.h"

#include "../common/pool.h"

namespace seg {

// A map is planes × rows × columns × depth: N × H × W × C if channels-last, else NC × H × W × 1.
struct PoolShape {
  Index planes, depth;
  PoolAxis rows, columns;

  Index floats() const { return planes * rows.size * columns.size * depth; }
  Index row_floats() const { return columns.size * depth; }
  Index cell_row(Index plane, Index row) const { return (plane * rows.size + row) * row_floats(); }
  Index window_row(Index plane, Index row) const {
    return (plane * rows.pooled + row) * columns.pooled * depth;
  }

  // 2×2, stride 2, no padding. Its whole windows take the fast path, through Quad.
  bool halves() const {
    return rows.kernel == 2 && rows.stride == 2 && rows.padding == 0 && columns.kernel == 2 &&
           columns.stride == 2 && columns.padding == 0;
  }
};

// Up to kLanes windows whose results are adjacent: the channels of one window, or, at depth 1,
// neighbouring windows that no edge cuts.
struct Run {
  Index window, channel, count;
  Index lane_step;  // From one lane's cell to the next lane's.
};

// The runs of one row of windows, from window `first` on.
template <class Body> SEG_INLINE void for_runs(const PoolShape& shape, Index first, Body body) {
  const PoolAxis& columns = shape.columns;
  const Index room = columns.size + columns.padding - columns.kernel;
  const Index uncut_end = room < 0 ? 0 : smaller(room / columns.stride + 1, columns.pooled);
  for (Index window = first; window < columns.pooled;) {
    if (shape.depth == 1 && columns.origin(window) >= 0 && window < uncut_end) {
      const Index count = smaller<Index>(kLanes, uncut_end - window);
      body(Run{window, 0, count, columns.stride});
      window += count;
    } else {
      for (Index channel = 0; channel < shape.depth; channel += kLanes)
        body(Run{window, channel, smaller<Index>(kLanes, shape.depth - channel), 1});
      ++window;
    }
  }
}

// `floats` adjacent values, up to two vectors' worth.
SEG_INLINE void load_pair(const float* from, Index floats, Vec& low, Vec& high) {
  low = load(from, smaller<Index>(floats, kLanes));
  high = floats > kLanes ? load(from + kLanes, floats - kLanes) : Vec{};
}

SEG_INLINE Vec load_cells(const float* from, const Run& run) {
  if (run.lane_step == 1) return load(from, run.count);
  if (run.lane_step == 2) {
    Vec low, high;
    load_pair(from, 2 * run.count - 1, low, high);
    return shuffle<Unzip<0>>(low, high);
  }
  float cells[kLanes] = {};
  for (Index lane = 0; lane < run.count; ++lane) cells[lane] = from[lane * run.lane_step];
  return load(cells);
}

SEG_INLINE void add_to_cells(float* to, Vec values, const Run& run) {
  if (run.lane_step == 1) return store(to, load(to, run.count) + values, run.count);
  for (Index lane = 0; lane < run.count; ++lane) to[lane * run.lane_step] += values[lane];
}

// The cells of a vector of 2×2 windows, in argmax order.
struct Quad {
  Vec cell[4];
};

// Calls body(cell offset, window offset, count) on the whole 2×2 windows of one row.
template <bool Planar, class Body> SEG_INLINE void for_quads(const PoolShape& shape, Body body) {
  const Index windows = shape.columns.size / 2, depth = shape.depth;
  if constexpr (Planar) {
    for_vectors(windows, [&](Index at, Index count) SEG_LAMBDA { body(2 * at, at, count); });
  } else {
    for (Index first = 0; first < windows * depth; first += depth)
      for_vectors(depth, [&](Index at, Index count) SEG_LAMBDA { body(2 * first + at, first + at, count); });
  }
}

template <bool Planar> SEG_INLINE Quad load_quad(const float* from, const PoolShape& shape, Index count) {
  Quad quad;
  for (int row = 0; row < 2; ++row) {
    const float* cells = from + row * shape.row_floats();
    Vec &left = quad.cell[2 * row], &right = quad.cell[2 * row + 1];
    prefetch(cells, Planar ? 4 * shape.row_floats() : 512);
    prefetch(cells, Planar ? 4 * shape.row_floats() + kLanes : 512 + shape.depth);
    if constexpr (Planar) {
      Vec low, high;
      load_pair(cells, 2 * count, low, high);
      left = shuffle<Unzip<0>>(low, high), right = shuffle<Unzip<1>>(low, high);
    } else {
      left = load(cells, count), right = load(cells + shape.depth, count);
    }
  }
  return quad;
}

template <bool Planar>
SEG_INLINE void store_quad(Writer write, float* to, const Quad& quad, const PoolShape& shape, Index count) {
  for (int row = 0; row < 2; ++row) {
    float* cells = to + row * shape.row_floats();
    const Vec left = quad.cell[2 * row], right = quad.cell[2 * row + 1];
    if constexpr (Planar) {
      write(cells, shuffle<Zip<0>>(left, right), smaller<Index>(2 * count, kLanes));
      if (2 * count > kLanes) write(cells + kLanes, shuffle<Zip<1>>(left, right), 2 * count - kLanes);
    } else {
      write(cells, left, count);
      write(cells + shape.depth, right, count);
    }
  }
}

}  // namespace seg
