// Channels-last maps, and the cheap steps that are applied to them on the way in and out of a kernel.
// The structures that cross the library's boundary are mirrored in segcli/backends/conv/structs.py.
#pragma once

#include <limits>

#include "lanes.h"

namespace seg::conv {

struct Shape {
  Index images, height, width, channels;

  Shape pooled() const { return {images, (height + 1) / 2, (width + 1) / 2, channels}; }
  Index pixels() const { return images * height * width; }
  Index offset(Index image, Index y, Index x) const { return ((image * height + y) * width + x) * channels; }
};

// Batch norm as a scale and a shift per channel (null for none), then ReLU if asked.
struct Activation {
  const float *scale, *shift;
  Index relu;
  const float* inverse_deviation;  // the scale without batch norm's weight (null for 1)
  const float* mean;               // for batch norm's gradient
};

// An activation's constants for one vector of channels.
struct Activate {
  Vec scale, shift, floor, inverse_deviation;

  SEG_INLINE Activate(const Activation& activation, const Channels& channels)
      : scale(activation.scale ? channels.read(activation.scale) : splat(1)),
        shift(activation.shift ? channels.read(activation.shift) : Vec{}),
        floor(splat(activation.relu ? 0 : -std::numeric_limits<float>::infinity())),
        inverse_deviation(activation.inverse_deviation ? channels.read(activation.inverse_deviation)
                                                       : splat(1)) {}

  SEG_INLINE Vec operator()(Vec value) const {
    value = value * scale + shift;
    return floor > value ? floor : value;  // this order keeps NaN
  }
  SEG_INLINE Vec backward(Vec value, Vec gradient) const {
    return value * scale + shift <= floor ? Vec{} : gradient;
  }
};

// A map that is the sum of a full-size part and a 2×2 unpooled part; either may be null.
struct Parts {
  float* full;
  float* pooled;
  std::uint8_t* argmax;
};

// Differences below this, relative to a normalised value, may be a transform's rounding error.
constexpr float kRoundingNoise = 2e-5f;

// The activation, then 2×2 max pooling. Cells past the edge repeat their neighbour, so they never come first.
//
// Direct convolution gives exact ties in flat regions and along straight edges; a transform leaves noise
// there. So when both rows (or columns) are level within that noise, the first column (or row) wins.
// With a positive `tolerance`, the first cell that close to the maximum wins.
SEG_INLINE Vec pool_window(Vec a, Vec b, Vec c, Vec d, const Activate& activate, float tolerance,
                           IntVec& argmax) {
  // Before ReLU, whose zeros would make chance look like a level row, and without batch norm's
  // weight, since a small one would make every row look level.
  const Vec across = larger(magnitude(a - b), magnitude(c - d)) * activate.inverse_deviation;
  const Vec down = larger(magnitude(a - c), magnitude(b - d)) * activate.inverse_deviation;
  const Vec cells[4] = {activate(a), activate(b), activate(c), activate(d)};
  Vec best = larger(larger(cells[0], cells[1]), larger(cells[2], cells[3]));
  const Vec enough = best - tolerance, noise = kRoundingNoise * (1 + magnitude(best));
  const IntVec first{};
  argmax = cells[0] >= enough   ? first
           : cells[1] >= enough ? first + 1
           : cells[2] >= enough ? first + 2
                                : first + 3;
  argmax = across < noise ? argmax & 2 : argmax;
  argmax = down < noise ? argmax & 1 : argmax;
  CONV_UNROLL for (int cell = 3; cell >= 0; --cell) {
    argmax = cells[cell] != cells[cell] ? first + cell : argmax;
    best = cells[cell] != cells[cell] ? cells[cell] : best;
  }
  return best;
}

// Per-channel sums of values and of their squares, in double. Short runs are summed in float, around a
// pivot taken from the run, so that a large mean does not swamp the variance.
class Moments {
 public:
  static Index floats(Index channels) { return round_up(7 * round_up(channels, kLanes), 16); }

  Moments(float* memory, Index channels) : width_(round_up(channels, kLanes)), run_(memory + 4 * width_) {
    std::memset(memory, 0, 4 * floats(channels));
    totals_ = reinterpret_cast<double*>(memory);
  }

  // `each(visit)` calls `visit` on `count` values, one of which is `sample`. Channel 0 comes first.
  template <class Each>
  SEG_INLINE void add(Index channel, Vec sample, Index count, Each each) {
    if (channel == 0) fresh_ = count_ == 0, count_ += count;
    float *pivots = run_ + channel, *sums = pivots + width_, *squares = sums + width_;
    if (fresh_) store(pivots, sample);
    const Vec pivot = load(pivots);
    Vec sum{}, square{};
    each([&](Vec value) CONV_LAMBDA {
      sum += value - pivot;
      square += (value - pivot) * (value - pivot);
    });
    store(sums, load(sums) + sum);
    store(squares, load(squares) + square);
  }

  void end_run() {
    if (count_ == 0) return;
    for (Index channel = 0; channel < width_; ++channel) {
      const double pivot = run_[channel], sum = run_[width_ + channel];
      totals_[channel] += sum + count_ * pivot;
      totals_[width_ + channel] += run_[2 * width_ + channel] + pivot * (2 * sum + count_ * pivot);
    }
    std::fill_n(run_ + width_, 2 * width_, 0.0f);
    count_ = 0;
  }

  // Writes the means and then the variances, from the memory of all threads, which lies side by side.
  static void finish(const float* memory, int threads, const Shape& shape, float* result) {
    const double count = shape.pixels();
    for (Index channel = 0; channel < shape.channels; ++channel) {
      double sum = 0, square = 0;
      for (int thread = 0; thread < threads; ++thread) {
        const double* totals = reinterpret_cast<const double*>(memory + thread * floats(shape.channels));
        sum += totals[channel];
        square += totals[round_up(shape.channels, kLanes) + channel];
      }
      result[channel] = sum / count;
      result[shape.channels + channel] = std::max(square / count - (sum / count) * (sum / count), 0.0);
    }
  }

 private:
  Index width_, count_ = 0;
  bool fresh_ = true;
  float* run_;
  double* totals_;
};

}  // namespace seg::conv
