// Pooling: where windows lie, and which value wins.
#pragma once

#include "scalar.h"

namespace seg {

// The larger value, or NaN if either is.
template <class Real> SEG_INLINE Real maximum(Real a, Real b) { return ((b > a) | (b != b)) ? b : a; }

// The argmax is the first real cell for which this holds. `enough` is the maximum less the tolerance.
template <class Real> SEG_INLINE auto ties(Real value, Real enough) {
  return (value >= enough) | (value != value);
}

struct Range {
  Index begin, end;
};

// One axis of a pooling layer: `size` cells give `pooled` windows.
struct PoolAxis {
  Index size, pooled, kernel, stride, padding;

  SEG_INLINE Index origin(Index window) const { return window * stride - padding; }

  // The real cells of a window.
  SEG_INLINE Range cells(Index window) const {
    return {larger<Index>(origin(window), 0), smaller(origin(window) + kernel, size)};
  }

  // The windows that hold a cell.
  SEG_INLINE Range windows(Index cell) const {
    const Index at = cell + padding;
    return {at < kernel ? 0 : (at - kernel) / stride + 1, smaller(at / stride + 1, pooled)};
  }

  // This axis's factor of an average's divisor: padding counts, ceil mode's overhang does not.
  SEG_INLINE Index extent(Index window) const {
    return smaller(kernel, size + padding - origin(window));
  }
};

}  // namespace seg
