// Pooling. Each kernel either reduces windows or spreads values over them, and is a small
// policy for one of those two loops, with a `quad` form for whole 2×2 windows.
#include <algorithm>

#include "pool_windows.h"

namespace seg {
namespace {

// The windows of one run, as a reducing policy sees them.
struct Window {
  const PoolShape& shape;
  const float* plane;
  Index row;
  Run run;

  // Calls body(values, argmax code) on each real cell, last first.
  template <class Body> SEG_INLINE void for_cells(Body body) const {
    const Range rows = shape.rows.cells(row), columns = shape.columns.cells(run.window);
    for (Index h = rows.end - 1; h >= rows.begin; --h) {
      const float* cells = plane + h * shape.row_floats() + run.channel;
      const Index codes = (h - shape.rows.origin(row)) * shape.columns.kernel - shape.columns.origin(run.window);
      for (Index w = columns.end - 1; w >= columns.begin; --w)
        body(load_cells(cells + w * shape.depth, run), int32_t(codes + w));
    }
  }
};

SEG_INLINE float area(const PoolShape& shape, Index row, const Run& run) {
  return float(shape.rows.extent(row) * shape.columns.extent(run.window));
}

struct MaxPool {
  uint8_t* argmax;
  float tolerance;

  SEG_INLINE Vec quad(const Quad& q, Index at, Index count) const {
    const Vec best = maximum(maximum(q.cell[0], q.cell[1]), maximum(q.cell[2], q.cell[3]));
    IntVec code = IntVec{} + 3;
    for (int cell = 2; cell >= 0; --cell) code = ties(q.cell[cell], best - tolerance) ? IntVec{} + cell : code;
    store_bytes(argmax + at, code, count);
    return best;
  }

  SEG_INLINE Vec window(const Window& window, Index at) const {
    Vec best = splat(-kInfinity);
    IntVec code{};
    window.for_cells([&](Vec values, int32_t) SEG_LAMBDA { best = maximum(best, values); });
    window.for_cells([&](Vec values, int32_t cell) SEG_LAMBDA {
      code = ties(values, best - tolerance) ? IntVec{} + cell : code;
    });
    store_bytes(argmax + at, code, window.run.count);
    return best;
  }
};

// Argmax bytes are only ever compared, never used as offsets, so any value is safe.
struct Gather {
  const uint8_t* argmax;

  SEG_INLINE Vec quad(const Quad& q, Index at, Index count) const {
    const IntVec code = load_bytes(argmax + at, count);
    Vec picked{};
    for (int cell = 0; cell < 4; ++cell) picked = code == cell ? q.cell[cell] : picked;
    return picked;
  }

  SEG_INLINE Vec window(const Window& window, Index at) const {
    const IntVec code = load_bytes(argmax + at, window.run.count);
    Vec picked{};
    window.for_cells([&](Vec values, int32_t cell) SEG_LAMBDA { picked = code == cell ? values : picked; });
    return picked;
  }
};

struct AvgPool {
  SEG_INLINE Vec quad(const Quad& q, Index, Index) const {
    return (q.cell[0] + q.cell[1] + q.cell[2] + q.cell[3]) * 0.25f;
  }

  SEG_INLINE Vec window(const Window& window, Index) const {
    Vec sum{};
    window.for_cells([&](Vec values, int32_t) SEG_LAMBDA { sum += values; });
    return sum / area(window.shape, window.row, window.run);
  }
};

// A spreading policy says what one cell of each window receives.
struct Unpool {
  const uint8_t* argmax;

  SEG_INLINE auto share(Vec values, Index at, Index count, float) const {
    const IntVec code = load_bytes(argmax + at, count);
    return [=](int32_t cell) SEG_LAMBDA { return code == cell ? values : Vec{}; };
  }
};

struct AvgPoolBackward {
  SEG_INLINE auto share(Vec values, Index, Index, float area) const {
    return [each = values / area](int32_t) SEG_LAMBDA { return each; };
  }
};

template <bool Planar, class Policy>
void reduce_row(const PoolShape shape, const Policy policy, const float* x, float* y, Writer write, Index plane,
                Index row) {
  const Index results = shape.window_row(plane, row);
  Index done = 0;
  if (shape.halves() && row < shape.rows.size / 2) {
    const float* cells = x + shape.cell_row(plane, 2 * row);
    for_quads<Planar>(shape, [&](Index cell, Index window, Index count) SEG_LAMBDA {
      const Quad quad = load_quad<Planar>(cells + cell, shape, count);
      write(y + results + window, policy.quad(quad, results + window, count), count);
    });
    done = shape.columns.size / 2;
  }
  if (done == shape.columns.pooled) return;
  for_runs(shape, done, [&](const Run& run) {
    const Index at = results + run.window * shape.depth + run.channel;
    store(y + at, policy.window(Window{shape, x + shape.cell_row(plane, 0), row, run}, at), run.count);
  });
}

// Writes one row of cells from column `first` on. Each row collects from its own windows, in a
// fixed order, so overlapping windows need no atomics.
template <class Policy>
void collect_row(const PoolShape& shape, const Policy policy, const float* y, float* x, Index plane, Index h,
                 Index first) {
  float* cells = x + shape.cell_row(plane, h);
  std::fill(cells + first * shape.depth, cells + shape.row_floats(), 0.0f);
  const Range rows = shape.rows.windows(h);
  for (Index row = rows.begin; row < rows.end; ++row) {
    for_runs(shape, first / shape.columns.stride, [&](const Run& run) {
      const Index at = shape.window_row(plane, row) + run.window * shape.depth + run.channel;
      const auto share = policy.share(load(y + at, run.count), at, run.count, area(shape, row, run));
      const Index codes = (h - shape.rows.origin(row)) * shape.columns.kernel - shape.columns.origin(run.window);
      const Range columns = shape.columns.cells(run.window);
      for (Index w = columns.begin; w < columns.end; ++w)
        add_to_cells(cells + w * shape.depth + run.channel, share(int32_t(codes + w)), run);
    });
  }
}

// Writes rows 2 * pair and 2 * pair + 1.
template <bool Planar, class Policy>
void spread_rows(const PoolShape shape, const Policy policy, const float* y, float* x, Writer write, Index plane,
                 Index pair) {
  Index done = 0;
  if (shape.halves() && pair < shape.rows.size / 2) {
    const Index values = shape.window_row(plane, pair);
    float* cells = x + shape.cell_row(plane, 2 * pair);
    for_quads<Planar>(shape, [&](Index cell, Index window, Index count) SEG_LAMBDA {
      const auto share = policy.share(load(y + values + window, count), values + window, count, 4.0f);
      store_quad<Planar>(write, cells + cell, Quad{{share(0), share(1), share(2), share(3)}}, shape, count);
    });
    done = shape.columns.size / 2 * 2;
  }
  if (done == shape.columns.size) return;
  for (Index h = 2 * pair; h < smaller(2 * pair + 2, shape.rows.size); ++h)
    collect_row(shape, policy, y, x, plane, h, done);
}

template <class Row> void for_rows(const PoolShape& shape, Index rows, int threads, Row body) {
  parallel_for(shape.planes * rows, shape.floats(), threads, [&](Index begin, Index end) {
    for (Index item = begin; item < end; ++item) body(item / rows, item % rows);
  });
}

template <class Policy> void reduce(const PoolShape& shape, Policy policy, const float* x, float* y, int threads) {
  const bool planar = shape.depth == 1;
  const Writer write(y, shape.window_row(shape.planes, 0), planar ? shape.columns.pooled : shape.depth);
  const auto body = planar ? reduce_row<true, Policy> : reduce_row<false, Policy>;
  for_rows(shape, shape.rows.pooled, threads,
           [&](Index plane, Index row) { body(shape, policy, x, y, write, plane, row); });
}

template <class Policy> void spread(const PoolShape& shape, Policy policy, const float* y, float* x, int threads) {
  const bool planar = shape.depth == 1;
  const Writer write(x, shape.floats(), planar ? shape.columns.size : shape.depth);
  const auto body = planar ? spread_rows<true, Policy> : spread_rows<false, Policy>;
  for_rows(shape, ceil_div(shape.rows.size, 2), threads,
           [&](Index plane, Index pair) { body(shape, policy, y, x, write, plane, pair); });
}

}  // namespace

SEG_EXPORT void seg_max_pool(const PoolShape* shape, float tolerance, const float* x, float* y, uint8_t* argmax,
                             int threads) {
  reduce(*shape, MaxPool{argmax, tolerance}, x, y, threads);
}

SEG_EXPORT void seg_gather(const PoolShape* shape, const float* x, const uint8_t* argmax, float* y, int threads) {
  reduce(*shape, Gather{argmax}, x, y, threads);
}

SEG_EXPORT void seg_avg_pool(const PoolShape* shape, const float* x, float* y, int threads) {
  reduce(*shape, AvgPool{}, x, y, threads);
}

SEG_EXPORT void seg_unpool(const PoolShape* shape, const float* y, const uint8_t* argmax, float* x, int threads) {
  spread(*shape, Unpool{argmax}, y, x, threads);
}

SEG_EXPORT void seg_avg_pool_backward(const PoolShape* shape, const float* grad_y, float* grad_x, int threads) {
  spread(*shape, AvgPoolBackward{}, grad_y, grad_x, threads);
}

}  // namespace seg
