// Local response normalisation, a tile of pixels at a time.
//
// Planar tiles are vectorised across pixels. Channels-last tiles are one flat run in which a
// channel's neighbours are the adjacent floats, masked at each pixel's ends, so three channels
// fill the vectors as well as sixty-four do.
#include <vector>

#include "parallel.h"
#include "vector_math.h"

#include "../common/lrn.h"

namespace seg {

struct LrnShape {
  Index images, channels, pixels, channels_last;
};

namespace {

// Calls body(before, after), with constants for the usual size of 5 so that its loops unroll.
template <class Body> SEG_INLINE Vec with_window(Index before, Index after, Body body) {
  return before == 2 && after == 2 ? body(2, 2) : body(before, after);
}

// Both kinds of tile offer:
//   for_vectors(body)   body(offset in the tensor, offset in a scratch array, channel, count)
//   window_sum(...)     the sum over the neighbouring channels in a scratch array
class PlanarTiles {
 public:
  explicit PlanarTiles(const LrnShape& shape)
      : channels_(shape.channels), pixels_(shape.pixels), width_(tile_width(shape)) {}

  static Index pitch(const LrnShape& shape) { return shape.pixels; }
  static Index count(const LrnShape& shape) { return shape.images * ceil_div(shape.pixels, tile_width(shape)); }
  Index margin() const { return 0; }
  Index scratch_floats() const { return channels_ * width_; }
  Index next_tile() const { return width_; }

  template <class Body> SEG_INLINE void for_vectors(Index tile, Body body) const {
    const Index per_image = ceil_div(pixels_, width_), first = tile % per_image * width_;
    for (Index channel = 0; channel < channels_; ++channel) {
      const Index row = (tile / per_image * channels_ + channel) * pixels_ + first;
      seg::for_vectors(smaller(width_, pixels_ - first), [&](Index at, Index count) SEG_LAMBDA {
        body(row + at, channel * width_ + at, channel, count);
      });
    }
  }

  SEG_INLINE Vec window_sum(const float* scratch, Index at, Index channel, Index before, Index after) const {
    const auto add_up = [&](Index below, Index above) SEG_LAMBDA {
      Vec sum = load(scratch + at - below * width_);
      for (Index shift = 1 - below; shift <= above; ++shift) sum += load(scratch + at + shift * width_);
      return sum;
    };
    return with_window(smaller(before, channel), smaller(after, channels_ - 1 - channel), add_up);
  }

 private:
  // An odd number of cache lines, so that a window's rows fall into different cache sets.
  static Index tile_width(const LrnShape& shape) { return 16 * (smaller<Index>(256 / shape.channels, 64) | 9); }

  const Index channels_, pixels_, width_;
};

class InterleavedTiles {
 public:
  explicit InterleavedTiles(const LrnShape& shape)
      : channels_(shape.channels), floats_(floats(shape)), length_(tile_length(shape)), channel_of_(length_) {
    for (Index at = 0, channel = 0; at < length_; ++at, channel = channel + 1 < channels_ ? channel + 1 : 0)
      channel_of_[at] = channel;
  }

  static Index pitch(const LrnShape& shape) { return tile_length(shape); }
  static Index count(const LrnShape& shape) { return ceil_div(floats(shape), tile_length(shape)); }
  Index margin() const { return ceil_div(channels_, 16) * 16; }
  Index scratch_floats() const { return length_; }
  Index next_tile() const { return length_; }

  template <class Body> SEG_INLINE void for_vectors(Index tile, Body body) const {
    const Index first = tile * length_;
    seg::for_vectors(smaller(length_, floats_ - first), [&](Index at, Index count) SEG_LAMBDA {
      IntVec channel;
      std::memcpy(&channel, channel_of_.data() + at, sizeof channel);
      body(first + at, at, channel, count);
    });
  }

  SEG_INLINE Vec window_sum(const float* scratch, Index at, IntVec channel, Index before, Index after) const {
    return with_window(before, after, [&](int32_t below, int32_t above) SEG_LAMBDA {
      Vec sum = load(scratch + at);
      for (int32_t shift = 1; shift <= below; ++shift)
        sum += channel > shift - 1 ? load(scratch + at - shift) : Vec{};
      for (int32_t shift = 1; shift <= above; ++shift)
        sum += channel < int32_t(channels_) - shift ? load(scratch + at + shift) : Vec{};
      return sum;
    });
  }

 private:
  static Index floats(const LrnShape& shape) { return shape.images * shape.channels * shape.pixels; }
  static Index tile_length(const LrnShape& shape) { return 16 * shape.channels * ceil_div(64, shape.channels); }

  const Index channels_, floats_, length_;
  std::vector<int32_t> channel_of_;
};

// The forward pass, or with `grad_y` the backward pass.
template <class Tiles>
void normalize_tiles(const LrnShape& shape, const Lrn lrn, const float* grad_y, const float* x, float* out,
                     Index begin, Index end) {
  const Tiles tiles(shape);
  const Writer write(out, shape.images * shape.channels * shape.pixels, Tiles::pitch(shape));
  const Index before = smaller<Index>(lrn.before(), shape.channels - 1);
  const Index after = smaller<Index>(lrn.after(), shape.channels - 1);
  const Index span = tiles.scratch_floats() + tiles.margin(), ahead = tiles.next_tile();
  Scratch scratch(tiles.margin() + 2 * span);
  float *const squares = scratch.data() + tiles.margin(), *const bases = squares + span;

  for (Index tile = begin; tile < end; ++tile) {
    tiles.for_vectors(tile, [&](Index at, Index slot, auto, Index count) SEG_LAMBDA {
      const Vec value = load(x + at, count);
      store(squares + slot, value * value);
    });
    // A loop of its own, because the processor overlaps short chains of dependent instructions best.
    tiles.for_vectors(tile, [&](Index, Index slot, auto channel, Index) SEG_LAMBDA {
      store(bases + slot, lrn.base(tiles.window_sum(squares, slot, channel, before, after)));
    });
    if (!grad_y) {
      tiles.for_vectors(tile, [&](Index at, Index slot, auto, Index count) SEG_LAMBDA {
        prefetch(x + at, ahead);
        write(out + at, load(x + at, count) * lrn.factor(load(bases + slot)), count);
      });
      continue;
    }
    float *const directs = bases, *const crosses = squares;
    tiles.for_vectors(tile, [&](Index at, Index slot, auto, Index count) SEG_LAMBDA {
      prefetch(x + at, ahead);
      const Vec base = load(bases + slot), direct = load(grad_y + at, count) * lrn.factor(base);
      store(directs + slot, direct);
      store(crosses + slot, lrn.cross(direct, load(x + at, count), base));
    });
    tiles.for_vectors(tile, [&](Index at, Index slot, auto channel, Index count) SEG_LAMBDA {
      prefetch(grad_y + at, ahead);
      const Vec cross_sum = tiles.window_sum(crosses, slot, channel, after, before);
      write(out + at, lrn.gradient(load(directs + slot), load(x + at, count), cross_sum), count);
    });
  }
}

void normalize(const LrnShape& shape, const Lrn& lrn, const float* grad_y, const float* x, float* out, int threads) {
  const Index tiles = shape.channels_last ? InterleavedTiles::count(shape) : PlanarTiles::count(shape);
  const auto body = shape.channels_last ? normalize_tiles<InterleavedTiles> : normalize_tiles<PlanarTiles>;
  parallel_for(tiles, shape.images * shape.channels * shape.pixels, threads,
               [&](Index begin, Index end) { body(shape, lrn, grad_y, x, out, begin, end); });
}

}  // namespace

SEG_EXPORT void seg_lrn(const LrnShape* shape, const Lrn* lrn, const float* x, float* y, int threads) {
  normalize(*shape, *lrn, nullptr, x, y, threads);
}

SEG_EXPORT void seg_lrn_backward(const LrnShape* shape, const Lrn* lrn, const float* grad_y, const float* x,
                                 float* grad_x, int threads) {
  normalize(*shape, *lrn, grad_y, x, grad_x, threads);
}

}  // namespace seg
