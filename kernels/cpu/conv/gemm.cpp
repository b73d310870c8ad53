#include "gemm.h"

namespace seg::conv {
namespace {

// An address that moves on with every step of the inner loop, so that its prefetches are evenly spread.
struct Stream {
  std::uintptr_t address;
  Index step;

  Stream(const void* data, Index skip, Index bytes, Index steps)
      : address(reinterpret_cast<std::uintptr_t>(data) + skip),
        step(std::min<Index>(64, divide_up(bytes, steps))) {}

  SEG_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    address += step;
  }
};

// c (rows × one panel) = or += a (rows × depth) · b (depth × one panel)
struct Product {
  Index rows, depth;
  const float *a, *b;
  float* c;
  Index a_stride, b_stride, c_stride;
  bool add;
  Stream filters, data;
};

// As many rows as the registers hold.
constexpr int block_rows(int vectors) { return vectors * kLanes == kPanel ? 6 : 8; }

template <int Rows, int Vectors, bool Transposed>
void multiply_blocks(Product& product) {
  const Index depth = product.depth, a_stride = product.a_stride, b_stride = product.b_stride;
  const Index row_step = Transposed ? 1 : a_stride, depth_step = Transposed ? a_stride : 1;
  Stream filters = product.filters, data = product.data;
  for (; product.rows >= Rows; product.rows -= Rows) {
    Vec sums[Rows][Vectors];
    CONV_UNROLL for (int row = 0; row < Rows; ++row) {
      CONV_UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = Vec{};
    }
    const float *a = product.a, *b = product.b;
    Index left = depth;
    do {
      Vec line[Vectors];
      CONV_UNROLL for (int v = 0; v < Vectors; ++v) line[v] = load(b + v * kLanes);
      CONV_UNROLL for (int row = 0; row < Rows; ++row) {
        const Vec factor = splat(a[row * row_step]);
        CONV_UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] += factor * line[v];
      }
      if constexpr (Vectors > 1) {  // a single vector leaves no load slots free
        filters.advance();
        data.advance();
      }
      a += depth_step;
      b += b_stride;
    } while (--left);

    float* c = product.c;
    const Index c_stride = product.c_stride;
    const bool add = Transposed && product.add;
    CONV_UNROLL for (int row = 0; row < Rows; ++row, c += c_stride) {
      CONV_UNROLL for (int v = 0; v < Vectors; ++v) {
        store(c + v * kLanes, add ? sums[row][v] + load(c + v * kLanes) : sums[row][v]);
      }
    }
    product.c = c;
    product.a += Rows * row_step;
  }
  product.filters = filters;
  product.data = data;
}

template <bool Transposed, int Vectors = kPanel / kLanes>
void multiply_panel(Product& product, Index columns) {
  if constexpr (Vectors > 1) {
    if (columns < Vectors * kLanes) return multiply_panel<Transposed, Vectors - 1>(product, columns);
  }
  multiply_blocks<block_rows(Vectors), Vectors, Transposed>(product);
  if (product.rows >= 4) multiply_blocks<4, Vectors, Transposed>(product);
  if (product.rows == 3) multiply_blocks<3, Vectors, Transposed>(product);
  if (product.rows == 2) multiply_blocks<2, Vectors, Transposed>(product);
  if (product.rows == 1) multiply_blocks<1, Vectors, Transposed>(product);
}

// The filters are prefetched one panel ahead, which runs on into the next plane's.
Product start(Index rows, Index depth, Index filter_rows, Index columns, const float* filters,
              Upcoming upcoming) {
  const Index panel = std::min(columns, kPanel);
  const Index steps = divide_up(rows, block_rows(panel / kLanes)) * depth * divide_up(columns, kPanel);
  const Stream filter_stream(filters, 4 * filter_rows * panel, 4 * filter_rows * columns, steps);
  const Stream data_stream(upcoming.data, 0, upcoming.bytes, steps);
  return {rows, depth, nullptr, nullptr, nullptr, 0, 0, 0, false, filter_stream, data_stream};
}

}  // namespace

void apply_filters(Index tiles, Index depth, Index columns, Matrix input, const float* filters, Matrix result,
                   Upcoming upcoming) {
  Product product = start(tiles, depth, depth, columns, filters, upcoming);
  product.a_stride = input.stride;
  product.c_stride = result.stride;
  for (Index first = 0; first < columns; first += kPanel) {
    product.rows = tiles;
    product.a = input.data;
    product.b = filters + first * depth;
    product.c = result.data + first;
    product.b_stride = std::min(kPanel, columns - first);
    multiply_panel<false>(product, product.b_stride);
  }
}

void correlate(Index tiles, Index depth, Index columns, Matrix input, Matrix gradient, float* filters,
               bool add, Upcoming upcoming) {
  Product product = start(depth, tiles, depth, columns, filters, upcoming);
  product.a_stride = input.stride;
  product.b_stride = gradient.stride;
  product.add = add;
  for (Index first = 0; first < columns; first += kPanel) {
    product.rows = depth;
    product.a = input.data;
    product.b = gradient.data + first;
    product.c = filters + first * depth;
    product.c_stride = std::min(kPanel, columns - first);
    multiply_panel<true>(product, product.c_stride);
  }
}

}  // namespace seg::conv
