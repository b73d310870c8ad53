// Local response normalisation, a tile of pixels at a time.
//
// Planar tiles are vectorised across pixels. Channels-last tiles are one flat run in which a
// channel's neighbours are the adjacent floats, masked at each pixel's ends, so five channels
// fill the vectors as well as sixty-four do. RGB pixels, which SegNet normalises, have a path of their own.
#include <algorithm>
#include <numeric>
#include <vector>

#include "late_writer.h"
#include "parallel.h"
#include "transpose.h"
#include "vector_math.h"

#include "../common/lrn.h"

namespace seg {

struct LrnShape {
  Index images, channels, pixels, channels_last;
};

namespace {

// A run of floats that each stage loops over. It is short, so that reads and writes flow evenly.
struct Row {
  Index at, length;
  Index channel;  // Planar rows only.
};

// Both kinds of tile are made of rows, and offer:
//   slot(channel)         where a row's values lie in a scratch array
//   ahead(row, reach)     how far ahead to fetch a tensor that is read up to `reach` channels further on
//   square_sums(...)      body(offset, count, sum of x² over the window) for each vector of a row
//   sums(...)             the same for the values in a scratch array
// The usual window, of two channels on each side, is passed on as constants so that its loops unroll.
class PlanarTiles {
 public:
  static constexpr bool kPlanar = true;

  // A scratch array is a ring of one window's rows.
  PlanarTiles(const LrnShape& shape, Index window) : channels_(shape.channels), pixels_(shape.pixels), slots_(window) {}

  static Index pitch(const LrnShape& shape) { return shape.pixels; }
  static Index count(const LrnShape& shape) { return shape.images * ceil_div(shape.pixels, kWidth); }
  Index rows() const { return channels_; }
  Index scratch_floats() const { return slots_ * kWidth; }
  Index margin() const { return 0; }

  Row first_row(Index tile) const {
    const Index per_image = ceil_div(pixels_, kWidth), first = tile % per_image * kWidth;
    return {tile / per_image * channels_ * pixels_ + first, smaller(kWidth, pixels_ - first), 0};
  }
  Row row(Row first, Index channel) const { return {first.at + channel * pixels_, first.length, channel}; }
  Index slot(Index channel) const { return uint32_t(channel) % uint32_t(slots_) * kWidth; }
  Index ahead(Row row, Index reach) const {
    const Index rows = smaller(reach + 2, channels_);
    return row.channel + rows < channels_ ? rows * pixels_ : (rows - channels_) * pixels_ + kWidth;
  }

  template <class Body>
  SEG_INLINE void square_sums(Row row, const float* x, float*, int32_t before, int32_t after, Body body) const {
    const auto run = [&](Index below, Index above) SEG_LAMBDA {
      for_vectors(row.length, [&](Index at, Index count) SEG_LAMBDA {
        Vec sum{};
        for (Index shift = -below; shift <= above; ++shift) {
          const Vec value = load(x + row.at + shift * pixels_ + at, count);
          sum = shift == -below ? value * value : sum + value * value;
        }
        body(at, count, sum);
      });
    };
    const Index below = smaller<Index>(before, row.channel), above = smaller<Index>(after, channels_ - 1 - row.channel);
    below == 2 && above == 2 ? run(2, 2) : run(below, above);
  }

  template <class Body>
  SEG_INLINE void sums(Row row, const float* scratch, int32_t before, int32_t after, Body body) const {
    const Index below = smaller<Index>(before, row.channel), above = smaller<Index>(after, channels_ - 1 - row.channel);
    const auto run = [&](Index terms, auto slot_of) SEG_LAMBDA {
      for_vectors(row.length, [&](Index at, Index count) SEG_LAMBDA {
        Vec sum = load(scratch + slot_of(0) + at);
        for (Index term = 1; term < terms; ++term) sum += load(scratch + slot_of(term) + at);
        body(at, count, sum);
      });
    };
    if (below + above == 4 && slots_ == 5) return run(5, [](Index term) { return term * kWidth; });
    run(below + above + 1, [&](Index term) { return slot(row.channel - below + term); });
  }

 private:
  // An odd number of cache lines, so that a window's rows fall into different cache sets.
  static constexpr Index kWidth = 17 * 16;
  const Index channels_, pixels_, slots_;
};

class InterleavedTiles {
 public:
  static constexpr bool kPlanar = false;

  InterleavedTiles(const LrnShape& shape, Index)
      : channels_(shape.channels), floats_(floats(shape)), length_(tile_length(shape)), channel_of_(length_) {
    for (Index at = 0, channel = 0; at < length_; ++at, channel = channel + 1 < channels_ ? channel + 1 : 0)
      channel_of_[at] = channel;
  }

  static Index pitch(const LrnShape& shape) { return tile_length(shape); }
  static Index count(const LrnShape& shape) { return ceil_div(floats(shape), tile_length(shape)); }
  Index rows() const { return 1; }
  Index margin() const { return ceil_div(channels_, 16) * 16; }
  Index scratch_floats() const { return length_; }
  Row first_row(Index tile) const { return {tile * length_, smaller(length_, floats_ - tile * length_), 0}; }
  Row row(Row first, Index) const { return first; }
  Index slot(Index) const { return 0; }
  Index ahead(Row, Index) const { return larger<Index>(length_, 1024); }

  template <class Body>
  SEG_INLINE void square_sums(Row row, const float* x, float* squares, int32_t before, int32_t after, Body body) const {
    for_vectors(row.length, [&](Index at, Index count) SEG_LAMBDA {
      const Vec value = load(x + row.at + at, count);
      store(squares + at, value * value);
    });
    sums(row, squares, before, after, body);
  }

  template <class Body>
  SEG_INLINE void sums(Row row, const float* scratch, int32_t before, int32_t after, Body body) const {
    const int32_t channels = channels_;
    const int32_t* const channel_of = channel_of_.data();
    const auto run = [&](int32_t below, int32_t above) SEG_LAMBDA {
      for_vectors(row.length, [&](Index at, Index count) SEG_LAMBDA {
        IntVec channel;
        std::memcpy(&channel, channel_of + at, sizeof channel);
        Vec sum = load(scratch + at), upper{};
        for (int32_t shift = 1; shift <= below; ++shift)
          sum += Vec(IntVec(load(scratch + at - shift)) & (channel > shift - 1));
        for (int32_t shift = 1; shift <= above; ++shift) {
          const Vec term = Vec(IntVec(load(scratch + at + shift)) & (channel < channels - shift));
          upper = shift == 1 ? term : upper + term;
        }
        body(at, count, sum + upper);
      });
    };
    before == 2 && after == 2 ? run(2, 2) : run(before, after);
  }

 private:
  static Index floats(const LrnShape& shape) { return shape.images * shape.channels * shape.pixels; }
  // Whole pixels and whole cache lines.
  static Index tile_length(const LrnShape& shape) {
    const Index least = std::lcm<Index>(shape.channels, 16);
    return least * ceil_div(512, least);
  }

  const Index channels_, floats_, length_;
  std::vector<int32_t> channel_of_;
};

// The forward pass, or with `grad_y` the backward pass.
template <class Tiles, bool UsualBeta>
void normalize_tiles(const LrnShape& shape, Lrn lrn, const float* grad_y, const float* x, float* out,
                     Index begin, Index end) {
  if (UsualBeta) lrn.beta = 0.75f;  // As a constant, it takes the general power out of the loops.
  const int32_t before = smaller<Index>(lrn.before(), shape.channels - 1);
  const int32_t after = smaller<Index>(lrn.after(), shape.channels - 1);
  const Tiles tiles(shape, before + after + 1);
  const Writer write(out, shape.images * shape.channels * shape.pixels, Tiles::pitch(shape));
  const Index span = tiles.scratch_floats() + tiles.margin();
  Scratch scratch(tiles.margin() + 3 * span);
  float *const crosses = scratch.data() + tiles.margin(), *const directs = crosses + span, *const held = directs + span;
  LateWriter late(write, held);
  // A planar row's gradient waits for the rows whose windows hold it.
  const Index lag = Tiles::kPlanar && grad_y ? before : 0;

  for (Index tile = begin; tile < end; ++tile) {
    const Row first = tiles.first_row(tile);
    for (Index step = 0; step < tiles.rows() + lag; ++step) {
      if (step < tiles.rows()) {
        const Row row = tiles.row(first, step);
        const Index slot = grad_y ? tiles.slot(step) : 0;
        const Index ahead = tiles.ahead(row, after), grad_ahead = tiles.ahead(row, 0);
        float* const bases = directs + slot;
        // A loop of its own, because the processor overlaps short chains of dependent instructions best.
        tiles.square_sums(row, x, crosses, before, after, [&](Index at, Index, Vec sum) SEG_LAMBDA {
          store(bases + at, lrn.base(sum));
        });
        if (!grad_y) {
          for_vectors(row.length, [&](Index at, Index count) SEG_LAMBDA {
            prefetch(x, row.at + at + ahead);
            write(out + row.at + at, load(x + row.at + at, count) * lrn.factor(load(bases + at)), count);
          });
          continue;
        }
        for_vectors(row.length, [&](Index at, Index count) SEG_LAMBDA {
          prefetch(x, row.at + at + ahead);
          late.write(at);
          prefetch(grad_y, row.at + at + grad_ahead);
          const Vec base = load(bases + at), direct = load(grad_y + row.at + at, count) * lrn.factor(base);
          store(directs + slot + at, direct);
          store(crosses + slot + at, direct * lrn.cross(splat(1), load(x + row.at + at, count), base));
        });
      }
      late.finish(step < tiles.rows() ? first.length : 0);
      if (step < lag) continue;
      const Row row = tiles.row(first, step - lag);
      const float* const direct = directs + tiles.slot(row.channel);
      tiles.sums(row, crosses, after, before, [&](Index at, Index count, Vec cross_sum) SEG_LAMBDA {
        store(held + at, lrn.gradient(load(direct + at), load(x + row.at + at, count), cross_sum));
      });
      late.hold(out + row.at, row.length);
    }
  }
  late.finish();
}

template <class Tiles>
void normalize_as(const LrnShape& shape, const Lrn& lrn, const float* grad_y, const float* x, float* out, int threads) {
  const auto body = lrn.beta == 0.75f ? normalize_tiles<Tiles, true> : normalize_tiles<Tiles, false>;
  parallel_for(Tiles::count(shape), shape.images * shape.channels * shape.pixels, threads,
               [&](Index begin, Index end) { body(shape, lrn, grad_y, x, out, begin, end); });
}

// Three channels that all lie in each other's windows share one factor, and never leave the registers.
template <bool ChannelsLast>
void normalize_rgb(const LrnShape& shape, const Lrn& options, const float* grad_y, const float* x, float* out,
                   int threads) {
  using transpose::Triple;
  constexpr Index kTilePixels = 1024, kAhead = 256;
  const Index pixels = shape.pixels, per_image = ceil_div(pixels, kTilePixels), floats = 3 * shape.images * pixels;
  const Index pixel_step = ChannelsLast ? 3 : 1, part_step = ChannelsLast ? kLanes : pixels;
  const Writer write(out, floats, pixels);
  const auto lanes = [](int part, Index count) SEG_LAMBDA {
    return ChannelsLast ? std::clamp<Index>(3 * count - part * kLanes, 0, kLanes) : count;
  };
  const auto read = [=](const float* from, Index count) SEG_LAMBDA {
    Triple values;
    for (int i = 0; i < 3; ++i) {
      prefetch(from, i * part_step + kAhead * pixel_step);
      values.part[i] = lanes(i, count) ? load(from + i * part_step, lanes(i, count)) : Vec{};
    }
    return ChannelsLast ? transpose::to_planes(values) : values;
  };
  parallel_for(shape.images * per_image, floats, threads, [&](Index begin, Index end) {
    const Lrn lrn = options;
    for (Index tile = begin; tile < end; ++tile) {
      const Index first = tile % per_image * kTilePixels;
      for_vectors(smaller(kTilePixels, pixels - first), [&](Index pixel, Index count) SEG_LAMBDA {
        const Index at = tile / per_image * 3 * pixels + (first + pixel) * pixel_step;
        const Triple in = read(x + at, count);
        const Vec base = lrn.base(in.part[0] * in.part[0] + in.part[1] * in.part[1] + in.part[2] * in.part[2]);
        const Vec factor = lrn.factor(base);
        Triple result = grad_y ? read(grad_y + at, count) : in;
        for (Vec& part : result.part) part *= factor;
        if (grad_y) {
          Vec cross_sum{};
          for (int c = 0; c < 3; ++c) cross_sum += lrn.cross(result.part[c], in.part[c], base);
          for (int c = 0; c < 3; ++c) result.part[c] = lrn.gradient(result.part[c], in.part[c], cross_sum);
        }
        if (ChannelsLast) result = transpose::to_pixels(result);
        for (int i = 0; i < 3; ++i)
          if (lanes(i, count)) write(out + at + i * part_step, result.part[i], lanes(i, count));
      });
    }
  });
}

void normalize(const LrnShape& shape, const Lrn& lrn, const float* grad_y, const float* x, float* out, int threads) {
  if (shape.channels == 3 && lrn.after() >= 2)
    return (shape.channels_last ? normalize_rgb<true> : normalize_rgb<false>)(shape, lrn, grad_y, x, out, threads);
  shape.channels_last ? normalize_as<InterleavedTiles>(shape, lrn, grad_y, x, out, threads)
                      : normalize_as<PlanarTiles>(shape, lrn, grad_y, x, out, threads);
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
