// Batch norm, ReLU and 2×2 pooling as single sweeps, for the places where no convolution can absorb them.
#include <cmath>

#include "maps.h"

namespace seg::conv {

struct Norm {
  Shape shape;
  const float* input;
  Activation activation;
  Index threads;
};

struct NormGradients {
  Parts output;  // given
  float* input;  // wanted; may be the same memory as output.full
  Index training;       // whether the statistics came from this batch
  float *shift, *gain;  // wanted
};

// A batch norm layer, and the activation that it amounts to.
struct Folding {
  const float *gain, *bias;
  float *running_mean, *running_variance;
  Index* batches;
  const float* moments;  // of this batch, or null to take the running ones
  float *scale, *shift, *inverse_deviation, *mean;  // wanted
  Index channels, count;
  double momentum, epsilon;  // A negative momentum weighs all batches alike.
};

namespace {

// Sweeps go through a row in spans that stay in the first-level cache while the channels take turns.
Index span_pixels(const Shape& shape) { return std::clamp<Index>(1024 / shape.channels, 6, 16) & ~Index{1}; }

// Calls visit(channels, offset of the row, offset of the pooled row, y, pixels), and end_row() after each
// row.
template <class Visit, class EndRow>
SEG_INLINE void each_span(const Shape shape, Range rows, Visit visit, EndRow end_row) {
  const Index span = span_pixels(shape);
  for (Index row = rows.begin; row < rows.end; ++row) {
    const Index image = row / shape.height, y = row % shape.height;
    const Index offset = shape.offset(image, y, 0), pooled_offset = shape.pooled().offset(image, y / 2, 0);
    for (Index x = 0; x < shape.width; x += span) {
      for (Index channel = 0; channel < shape.channels; channel += kLanes) {
        visit(Channels(channel, shape.channels), offset, pooled_offset, y,
              Range{x, std::min(x + span, shape.width)});
      }
    }
    end_row();
  }
}

constexpr Index kAhead = 4096;

// Calls visit(offset, input, gradient before the activation) for the pixels of a span.
template <class Visit>
SEG_INLINE void each_gradient(const Norm& norm, const Parts output, const Channels& channels, Index row,
                              Index pooled_row, Index y, Range pixels, Visit visit) {
  const Activate activate(norm.activation, channels);
  const float* input = norm.input;
  const Index width = norm.shape.channels, ahead = 4 * channels.first + kAhead;
  for (Index x = pixels.begin; x < pixels.end; ++x) {
    const Index offset = row + x * width, pooled_offset = pooled_row + (x >> 1) * width;
    Vec gradient{};
    if (output.full) {
      prefetch(output.full + offset, ahead);
      gradient = channels.read(output.full + offset);
    }
    if (output.pooled) {
      const Vec pooled = channels.read(output.pooled + pooled_offset);
      gradient += channels.read(output.argmax + pooled_offset) == int(2 * (y & 1) + (x & 1)) ? pooled : Vec{};
    }
    prefetch(input + offset, ahead);
    const Vec value = channels.read(input + offset);
    visit(offset, value, activate.backward(value, gradient));
  }
}

void backward(const Norm norm, const NormGradients gradients, float* workspace) {
  const Team all = Team::everyone();
  const Shape shape = norm.shape;
  const Index width = round_up(shape.channels, kLanes), floats = Moments::floats(shape.channels);
  const Range rows = all.share(shape.images * shape.height);
  double* totals = reinterpret_cast<double*>(workspace + all.member * floats);
  float* sums = workspace + all.member * floats + 4 * width;
  std::memset(totals, 0, 4 * floats);

  // Per channel: the sum of the gradient, and of its product with the centred input.
  const auto add_span = [&](const Channels& channels, Index row, Index pooled_row, Index y,
                            Range pixels) CONV_LAMBDA {
    const Vec mean = channels.read(norm.activation.mean);
    Vec sum{}, product{};
    each_gradient(norm, gradients.output, channels, row, pooled_row, y, pixels,
                  [&](Index, Vec value, Vec gradient) CONV_LAMBDA {
                    sum += gradient;
                    product += gradient * (value - mean);
                  });
    store(sums + channels.first, load(sums + channels.first) + sum);
    store(sums + width + channels.first, load(sums + width + channels.first) + product);
  };
  each_span(shape, rows, add_span, [&] {
    for (Index index = 0; index < 2 * width; ++index) totals[index] += sums[index];
    std::fill_n(sums, 2 * width, 0.0f);
  });
  all.wait();

  const double share = gradients.training ? 1.0 / (shape.images * shape.height * shape.width) : 0;
  float *offsets = sums, *slopes = sums + width;
  for (Index channel = 0; channel < shape.channels; ++channel) {
    double sum = 0, product = 0;
    for (int thread = 0; thread < all.size; ++thread) {
      const double* theirs = reinterpret_cast<const double*>(workspace + thread * floats);
      sum += theirs[channel];
      product += theirs[width + channel];
    }
    const double inverse_deviation = norm.activation.inverse_deviation[channel];
    offsets[channel] = sum * share;
    slopes[channel] = product * share * inverse_deviation * inverse_deviation;
    if (all.member == 0) {
      gradients.shift[channel] = sum;
      gradients.gain[channel] = product * inverse_deviation;
    }
  }

  const auto write_span = [&](const Channels& channels, Index row, Index pooled_row, Index y,
                              Range pixels) CONV_LAMBDA {
    const Vec mean = channels.read(norm.activation.mean), scale = channels.read(norm.activation.scale);
    const Vec offset = load(offsets + channels.first), slope = load(slopes + channels.first);
    each_gradient(norm, gradients.output, channels, row, pooled_row, y, pixels,
                  [&](Index at, Vec value, Vec gradient) CONV_LAMBDA {
                    channels.write(gradients.input + at,
                                   scale * (gradient - offset - slope * (value - mean)));
                  });
  };
  each_span(shape, rows, write_span, [] {});
}

void measure(const Norm norm, float* result, float* workspace) {
  const Team all = Team::everyone();
  const Shape shape = norm.shape;
  Moments moments(workspace + all.member * Moments::floats(shape.channels), shape.channels);
  const auto add_span = [&](const Channels& channels, Index row, Index, Index, Range pixels) CONV_LAMBDA {
    const auto at = [&](Index x) CONV_LAMBDA { return channels.read(norm.input + row + x * shape.channels); };
    moments.add(channels.first, at(pixels.begin), pixels.end - pixels.begin, [&](auto visit) CONV_LAMBDA {
      for (Index x = pixels.begin; x < pixels.end; ++x) visit(at(x));
    });
  };
  each_span(shape, all.share(shape.images * shape.height), add_span, [&] { moments.end_run(); });
  all.wait();
  if (all.member == 0) Moments::finish(workspace, all.size, shape, result);
}

void activate(const Norm norm, const Parts output, float tolerance) {
  const Shape shape = norm.shape;
  const Index width = shape.channels;
  const auto visit = [&](const Channels& channels, Index row, Index pooled_row, Index y,
                         Range pixels) CONV_LAMBDA {
    const Activate activate(norm.activation, channels);
    const auto at = [&](Index offset) CONV_LAMBDA {
      prefetch(norm.input + offset, 4 * channels.first + kAhead);
      return channels.read(norm.input + offset);
    };
    for (Index x = pixels.begin; output.full && x < pixels.end; ++x) {
      channels.write(output.full + row + x * width, activate(at(row + x * width)));
    }
    const Index below = y + 1 < shape.height ? shape.width * width : 0;
    for (Index x = pixels.begin; output.pooled && y % 2 == 0 && x < pixels.end; x += 2) {
      const Index left = row + x * width, right = x + 1 < shape.width ? left + width : left;
      IntVec winner;
      const Vec best =
          pool_window(at(left), at(right), at(left + below), at(right + below), activate, tolerance, winner);
      channels.write(output.pooled + pooled_row + x / 2 * width, best);
      channels.write(output.argmax + pooled_row + x / 2 * width, winner);
    }
  };
  each_span(shape, Team::everyone().share(shape.images * shape.height), visit, [] {});
}

}  // namespace

// Given a batch's moments, this also moves the running ones.
SEG_EXPORT void segcli_norm_fold(const Folding* folding) {
  const Folding f = *folding;
  const float *means = f.running_mean, *variances = f.running_variance;
  if (f.moments) {
    means = f.moments, variances = f.moments + f.channels;
    ++*f.batches;
    const float momentum = f.momentum < 0 ? 1.0 / *f.batches : f.momentum, unbias = f.count / (f.count - 1.0);
    for (Index at = 0; at < f.channels; ++at) {
      f.running_mean[at] = (1 - momentum) * f.running_mean[at] + momentum * means[at];
      f.running_variance[at] = (1 - momentum) * f.running_variance[at] + momentum * unbias * variances[at];
    }
  }
  for (Index at = 0; at < f.channels; ++at) {
    f.mean[at] = means[at];
    f.inverse_deviation[at] = 1 / std::sqrt(variances[at] + float(f.epsilon));
    f.scale[at] = f.gain[at] * f.inverse_deviation[at];
    f.shift[at] = f.bias[at] - f.scale[at] * means[at];
  }
}

// Those that take a workspace return its size in floats. With a null workspace, that is all they do.

// Writes the input's means, then its variances.
SEG_EXPORT Index segcli_norm_measure(const Norm* norm, float* result, float* workspace) {
  if (workspace) in_parallel(norm->threads, [&] { measure(*norm, result, workspace); });
  return norm->threads * Moments::floats(norm->shape.channels);
}

SEG_EXPORT void segcli_norm_forward(const Norm* norm, const Parts* output, float tolerance) {
  in_parallel(norm->threads, [&] { activate(*norm, *output, tolerance); });
}

SEG_EXPORT Index segcli_norm_backward(const Norm* norm, const NormGradients* gradients, float* workspace) {
  if (workspace) in_parallel(norm->threads, [&] { backward(*norm, *gradients, workspace); });
  return norm->threads * Moments::floats(norm->shape.channels);
}

}  // namespace seg::conv
