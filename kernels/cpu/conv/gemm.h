// The matrix products of one plane. Rows are tiles and columns are channels.
#pragma once

#include "lanes.h"

namespace seg::conv {

// Filters are packed in panels of this many columns, each panel row by row; the last may be narrower.
constexpr Index kPanel = kLanes == 16 ? 4 * kLanes : 2 * kLanes;

// A row-major matrix whose rows are padded to whole vectors.
struct Matrix {
  float* data;
  Index stride;
};

// Rows that are a multiple of 512 bytes long would crowd into a few cache sets.
constexpr Index row_stride(Index columns) {
  const Index padded = round_up(columns, kLanes);
  return padded % 128 ? padded : padded + 16;
}

// Memory that the caller needs next, to be fetched while the product keeps the arithmetic units busy.
struct Upcoming {
  const void* data;
  Index bytes;
};

// result (tiles × columns) = input (tiles × depth) · filters (depth × columns)
void apply_filters(Index tiles, Index depth, Index columns, Matrix input, const float* filters, Matrix result,
                   Upcoming upcoming);

// filters (depth × columns) = or += transposed input (tiles × depth) · gradient (tiles × columns)
void correlate(Index tiles, Index depth, Index columns, Matrix input, Matrix gradient, float* filters,
               bool add, Upcoming upcoming);

}  // namespace seg::conv
