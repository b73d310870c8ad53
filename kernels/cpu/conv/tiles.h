// Moves square tiles between maps and small local arrays, one vector of channels at a time.
#pragma once

#include "maps.h"

namespace seg::conv {

struct Corner {
  Index image, y, x;
};

// Numbers the tiles of a map row by row.
template <int Tile>
struct Grid {
  Index rows, columns, count;

  explicit Grid(const Shape& shape)
      : rows(divide_up(shape.height, Tile)),
        columns(divide_up(shape.width, Tile)),
        count(shape.images * rows * columns) {}

  Corner corner(Index tile) const {
    return {tile / columns / rows, tile / columns % rows * Tile, tile % columns * Tile};
  }
};

// The cells of a Size×Size tile that lie inside the map.
template <int Size>
struct Overlap {
  int top, bottom, left, right;

  SEG_INLINE Overlap(const Shape& shape, const Corner& corner)
      : top(std::clamp<Index>(-corner.y, 0, Size)),
        bottom(std::clamp<Index>(shape.height - corner.y, 0, Size)),
        left(std::clamp<Index>(-corner.x, 0, Size)),
        right(std::clamp<Index>(shape.width - corner.x, 0, Size)) {}

  SEG_INLINE bool whole() const { return top == 0 && left == 0 && bottom == Size && right == Size; }
  SEG_INLINE Index cells() const { return (bottom - top) * (right - left); }

  template <class Visit>
  SEG_INLINE void each(Visit visit) const {
    if (whole()) {
      for (int y = 0; y < Size; ++y) {
        CONV_UNROLL for (int x = 0; x < Size; ++x) visit(y, x);
      }
    } else {
      for (int y = top; y < bottom; ++y) {
        for (int x = left; x < right; ++x) visit(y, x);
      }
    }
  }
};

// How far ahead along a row to prefetch, in bytes: one tile, or more where the pixels are narrow.
template <int Size>
SEG_INLINE Index lookahead(Index channels) {
  return 4 * Size * std::max<Index>(channels, 64);
}

// Reads activation(full) + unpool(pooled), with zeros outside the map.
template <int Size>
void read_tile(const Parts& parts, const Activation& activation, const Shape shape, const Corner corner,
               Index channel, Vec* __restrict tile) {
  const Channels channels(channel, shape.channels);
  const Overlap<Size> overlap(shape, corner);
  if (!overlap.whole() || !parts.full) {
    for (int y = 0; y < Size; ++y) {
      CONV_UNROLL for (int x = 0; x < Size; ++x) tile[y * Size + x] = Vec{};
    }
  }
  if (const float* full = parts.full) {
    const Activate activate(activation, channels);
    const Index origin = shape.offset(corner.image, corner.y, corner.x), row = shape.width * shape.channels;
    const Index ahead = 4 * channel + lookahead<Size>(shape.channels);
    overlap.each([&](int y, int x) CONV_LAMBDA {
      const float* pixel = full + (origin + y * row + x * shape.channels);
      prefetch(pixel, ahead);
      tile[y * Size + x] = activate(channels.read(pixel));
    });
  }
  if (const float* pooled = parts.pooled) {
    const std::uint8_t* argmax = parts.argmax;
    const Shape small = shape.pooled();
    for (int y = overlap.top; y < overlap.bottom; ++y) {
      const Index row = small.offset(corner.image, (corner.y + y) >> 1, 0);
      const int cell = 2 * ((corner.y + y) & 1);
      Vec* line = tile + y * Size;
      // One pooled pixel serves two cells of the row.
      for (int x = overlap.left - ((corner.x + overlap.left) & 1); x < overlap.right; x += 2) {
        const Index offset = row + ((corner.x + x) >> 1) * shape.channels;
        const Vec value = channels.read(pooled + offset);
        const IntVec winner = channels.read(argmax + offset);
        if (x >= overlap.left) line[x] += winner == cell ? value : Vec{};
        if (x + 1 < overlap.right) line[x + 1] += winner == cell + 1 ? value : Vec{};
      }
    }
  }
}

template <int Size>
SEG_INLINE void write_tile(const Vec* tile, const Shape shape, const Corner corner, Index channel,
                           float* map) {
  const Channels channels(channel, shape.channels);
  const Index origin = shape.offset(corner.image, corner.y, corner.x), row = shape.width * shape.channels;
  const Index ahead = 4 * channel + lookahead<Size>(shape.channels);
  Overlap<Size>(shape, corner).each([&](int y, int x) CONV_LAMBDA {
    float* pixel = map + (origin + y * row + x * shape.channels);
    prefetch(pixel, ahead);
    channels.write(pixel, tile[y * Size + x]);
  });
}

// Calls visit(offset in the pooled map, the window's four cells, the last argmax within the map).
// Tiles start at even positions.
template <int Size, class Visit>
SEG_INLINE void each_window(const Vec* tile, const Shape shape, const Corner corner, Visit visit) {
  const Overlap<Size> overlap(shape, corner);
  for (int y = 0; y < overlap.bottom; y += 2) {
    const Vec *upper = tile + y * Size, *lower = y + 1 < overlap.bottom ? upper + Size : upper;
    Index offset = shape.pooled().offset(corner.image, (corner.y + y) / 2, corner.x / 2);
    for (int x = 0; x < overlap.right; x += 2, offset += shape.channels) {
      const int next = std::min(x + 1, overlap.right - 1);
      visit(offset, upper[x], upper[next], lower[x], lower[next], 2 * (lower != upper) + next - x);
    }
  }
}

template <int Size>
void pool_tile(const Vec* tile, const Shape shape, const Corner corner, Index channel,
               const Activation& activation, float tolerance, const Parts to) {
  const Channels channels(channel, shape.channels);
  const Activate activate(activation, channels);
  each_window<Size>(tile, shape, corner, [&](Index offset, Vec a, Vec b, Vec c, Vec d, int) CONV_LAMBDA {
    IntVec winner;
    channels.write(to.pooled + offset, pool_window(a, b, c, d, activate, tolerance, winner));
    channels.write(to.argmax + offset, winner);
  });
}

// Unpooling's backward pass: only the argmax cells of the tile are kept.
template <int Size>
void pick_tile(const Vec* tile, const Shape shape, const Corner corner, Index channel, const Parts to) {
  const Channels channels(channel, shape.channels);
  each_window<Size>(tile, shape, corner, [&](Index offset, Vec a, Vec b, Vec c, Vec d, int last) CONV_LAMBDA {
    const IntVec winner = channels.read(to.argmax + offset);
    const Vec picked = winner == 0 ? a : winner == 1 ? b : winner == 2 ? c : d;
    // An argmax that was cut out of a larger map can point past the edge, where unpooling drops the value.
    channels.write(to.pooled + offset, (winner & ~last) == 0 ? picked : Vec{});
  });
}

}  // namespace seg::conv
