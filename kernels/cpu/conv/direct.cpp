// Convolution as a plain matrix product, for the sizes and strides that no transform serves.
//
// A row of the matrix is the patch of one output pixel: tap by tap, and within a tap channel by channel. Rows
// are gathered in batches that fit the cache.
#include <numeric>
#include <vector>

#include "layer.h"

namespace seg::conv {
namespace {

constexpr Index kBatchBytes = 128 << 10, kSliceBytes = 256 << 10;

Index batch_rows(Index row_floats) { return std::clamp<Index>(kBatchBytes / (4 * 24 * row_floats), 2, 8) * 24; }

// Where element (row, column) of a matrix lies once it is packed in panels.
Index packed_at(Index row, Index column, Index rows, Index padded_columns) {
  const Index first = column / kPanel * kPanel;
  return first * rows + row * std::min(kPanel, padded_columns - first) + column - first;
}

// Moves the patches of some input channels between a map and the rows of a matrix.
class Patches {
 public:
  Patches(const Layer& layer, Range channels)
      : in_(layer.shape),
        out_(layer.output_shape()),
        kernel_(layer.kernel),
        stride_(layer.stride),
        padding_(layer.padding),
        first_(channels.begin),
        width_(channels.size()),
        floor_(layer.activation.relu ? 0 : -std::numeric_limits<float>::infinity()),
        scale_(kernel_ * width_ + kLanes, 1),
        shift_(kernel_ * width_ + kLanes, 0) {
    for (Index at = 0; at < kernel_ * width_; ++at) {
      if (layer.activation.scale) scale_[at] = layer.activation.scale[first_ + at % width_];
      if (layer.activation.shift) shift_[at] = layer.activation.shift[first_ + at % width_];
    }
  }

  // Whole vectors are stored, so a row needs room for one more. Each store's excess is overwritten by the next.
  static Index stride(Index depth) { return row_stride(depth + kLanes); }

  // Whether two pixels' patches can share a cell, or leave one out.
  static bool scatters(const Layer& layer) { return layer.kernel > 1 || layer.stride > 1; }

  void gather(const float* map, Range pixels, Matrix rows) const {
    const Vec floor = splat(floor_);
    const float *scale = scale_.data(), *shift = shift_.data();
    const Index ahead = 4 * std::max<Index>(512, 2 * stride_ * in_.channels);
    const auto copy = [&](float* to, Index offset, Index length) CONV_LAMBDA {
      for_vectors(length, [&](Index at, Index count) CONV_LAMBDA {
        prefetch(map + offset + at, ahead);
        const Vec value = load(map + offset + at, count) * load(scale + at) + load(shift + at);
        store(to + at, floor > value ? floor : value);
      });
    };
    each_run(pixels, rows, copy, [](float* to, Index length) CONV_LAMBDA {
      for (Index at = 0; at < length; at += kLanes) store(to + at, Vec{});
    });
  }

  template <bool Add>
  void scatter(Matrix rows, Range pixels, float* map) const {
    const auto copy = [&](const float* from, Index offset, Index length) CONV_LAMBDA {
      for_vectors(length, [&](Index at, Index count) CONV_LAMBDA {
        float* to = map + offset + at;
        store(to, Add ? load(from + at) + load(to, count) : load(from + at), count);
      });
    };
    each_run(pixels, rows, copy, [](float*, Index) {});
  }

  // The input pixels before this one hold all that the patches up to output pixel `last` touch.
  Index reach(Index last) const {
    const Index image = last / out_.width / out_.height, y = last / out_.width % out_.height;
    const Index rows = y + 1 < out_.height ? std::min(y * stride_ - padding_ + kernel_, in_.height) : in_.height;
    return (image * in_.height + rows) * in_.width;
  }

  // About the part of the map that the next batch of as many pixels is the first to read.
  Upcoming after(const float* map, Range pixels) const {
    const auto offset = [&](Index pixel) {
      return std::min(pixel * in_.pixels() / out_.pixels() + padding_ * in_.width, in_.pixels()) * in_.channels;
    };
    const Index floats = offset(pixels.end + pixels.size()) - offset(pixels.end);
    return {map + offset(pixels.end), width_ == in_.channels ? 4 * floats : 0};
  }

  void clear(Range input_pixels, float* map) const {
    for (Index pixel = input_pixels.begin; pixel < input_pixels.end; ++pixel) {
      float* to = map + pixel * in_.channels + first_;
      for_vectors(width_, [&](Index at, Index count) CONV_LAMBDA { store(to + at, Vec{}, count); });
    }
  }

 private:
  // Goes along each row with inside(place, offset in the map, length) and outside(place, length).
  template <class Inside, class Outside>
  SEG_INLINE void each_run(Range pixels, Matrix rows, Inside inside, Outside outside) const {
    const Shape in = in_, out = out_;
    const Index kernel = kernel_, width = width_;
    Index x = pixels.begin % out.width, y = pixels.begin / out.width % out.height;
    Index image = pixels.begin / out.width / out.height;
    for (Index row = 0; row < pixels.size(); ++row) {
      const Index top = y * stride_ - padding_, left = x * stride_ - padding_;
      const Index begin = std::max<Index>(-left, 0), end = std::min(kernel, in.width - left);
      // With every channel, neighbouring taps are one run in the map too.
      const Index taps = width == in.channels ? end - begin : 1;
      float* place = rows.data + row * rows.stride;
      if (taps == kernel && top >= 0 && top + kernel <= in.height) {  // as most are: one run a line
        Index offset = in.offset(image, top, left) + first_;
        for (Index line = 0; line < kernel; ++line, offset += in.width * in.channels) {
          inside(place + line * kernel * width, offset, kernel * width);
        }
      } else {
        for (Index line = top; line < top + kernel; ++line, place += kernel * width) {
          if (line < 0 || line >= in.height) {
            outside(place, kernel * width);
            continue;
          }
          outside(place, begin * width);
          for (Index tap = begin; tap < end; tap += taps) {
            inside(place + tap * width, in.offset(image, line, left + tap) + first_, taps * width);
          }
          outside(place + end * width, (kernel - end) * width);
        }
      }
      if (++x < out.width) continue;
      x = 0;
      if (++y == out.height) y = 0, ++image;
    }
  }

  const Shape in_, out_;
  const Index kernel_, stride_, padding_, first_, width_;
  const float floor_;
  std::vector<float> scale_, shift_;
};

class Forward {
 public:
  Forward(const Layer& layer, const Output& output)
      : layer_(layer),
        output_(output),
        shape_(layer.output_shape()),
        depth_(layer.kernel * layer.kernel * layer.shape.channels),
        columns_(layer.weights.padded_columns()),
        in_stride_(Patches::stride(depth_)),
        out_stride_(row_stride(columns_)),
        batch_(batch_rows(in_stride_ + out_stride_)),
        filter_floats_(round_up(depth_ * columns_, 16)) {}

  Index workspace_floats() const {
    return filter_floats_ +
           layer_.threads * (Moments::floats(shape_.channels) + batch_ * (in_stride_ + out_stride_));
  }

  void run(float* filters) const {
    const Team all = Team::everyone();
    float* sums = filters + filter_floats_;
    float* buffers = sums + layer_.threads * Moments::floats(shape_.channels);
    const Matrix rows{buffers + all.member * batch_ * (in_stride_ + out_stride_), in_stride_};
    const Matrix results{rows.data + batch_ * in_stride_, out_stride_};
    Moments moments(sums + all.member * Moments::floats(shape_.channels), shape_.channels);
    pack(all, filters);
    all.wait();

    const Patches patches(layer_, {0, layer_.shape.channels});
    const Range pixels = all.share(shape_.pixels());
    for (Index first = pixels.begin; first < pixels.end; first += batch_) {
      const Range batch{first, std::min(first + batch_, pixels.end)};
      patches.gather(layer_.input.full, batch, rows);
      apply_filters(batch.size(), depth_, columns_, rows, filters, results, patches.after(layer_.input.full, batch));
      finish(results, batch, moments);
    }
    all.wait();
    if (output_.moments && all.member == 0) Moments::finish(sums, all.size, shape_, output_.moments);
  }

 private:
  void pack(Team team, float* filters) const {
    constexpr Index kRun = 16;
    const Index taps = layer_.kernel * layer_.kernel;
    const Range vectors = team.share(columns_ / kLanes);
    for (Index column = vectors.begin * kLanes; column < vectors.end * kLanes; column += kLanes) {
      const Index lanes = Channels(column, shape_.channels).count;
      for (Index first = 0, channel = 0, tap = 0; first < depth_; first += kRun) {
        const Index count = std::min(kRun, depth_ - first);
        Vec run[kRun];
        read_runs(layer_.weights.data + column * depth_ + first, depth_, lanes, count, run);
        for (Index at = 0; at < count; ++at) {
          store(filters + packed_at(tap * layer_.shape.channels + channel, column, depth_, columns_), run[at]);
          if (++tap == taps) tap = 0, ++channel;
        }
      }
    }
  }

  void finish(const Matrix results, const Range batch, Moments& moments) const {
    const Index width = shape_.channels;
    for (Index channel = 0; channel < width; channel += kLanes) {
      const auto each = [&](auto visit) CONV_LAMBDA {
        for (Index row = 0; row < batch.size(); ++row) visit(results.data + row * results.stride + channel);
      };
      if (output_.activation.shift) {
        const Activate activate(output_.activation, Channels(channel, width));
        each([&](float* at) CONV_LAMBDA { store(at, activate(load(at))); });
      }
      if (!output_.moments) continue;
      moments.add(channel, load(results.data + channel), batch.size(), [&](auto visit) CONV_LAMBDA {
        each([&](float* at) CONV_LAMBDA { visit(load(at)); });
      });
    }
    moments.end_run();
    for (Index row = 0; row < batch.size(); ++row) {
      float* pixel = output_.parts.full + (batch.begin + row) * width;
      for_vectors(width, [&](Index at, Index count) CONV_LAMBDA {
        prefetch(pixel + at, 2048);
        store(pixel + at, load(results.data + row * results.stride + at), count);
      });
    }
  }

  const Layer layer_;
  const Output output_;
  const Shape shape_;
  const Index depth_, columns_, in_stride_, out_stride_, batch_, filter_floats_;
};

// A task is one slice of the input channels in one band of the pixels, so no two write the same cell. A slice's
// filters fit the cache, and each band sums a weight gradient of its own.
class Backward {
 public:
  Backward(const Layer& layer, const Gradients& gradients)
      : layer_(layer),
        gradients_(gradients),
        shape_(layer.output_shape()),
        taps_(layer.kernel * layer.kernel),
        width_(std::min(layer.shape.channels,
                        std::max<Index>(1, kSliceBytes / (4 * 16 * taps_ * shape_.channels)) * 16)),
        slices_(divide_up(layer.shape.channels, width_)),
        bands_(slices_ >= 4 * layer.threads ? 1 : layer.threads / std::gcd(slices_, layer.threads)),
        slice_floats_(round_up(shape_.channels * round_up(taps_ * width_, kLanes), 16)),
        in_stride_(Patches::stride(taps_ * width_)),
        out_stride_(row_stride(shape_.channels)),
        batch_(batch_rows(in_stride_ + out_stride_)) {}

  Index workspace_floats() const {
    return (1 + bands_) * slices_ * slice_floats_ + layer_.threads * batch_ * (in_stride_ + out_stride_);
  }

  void run(float* filters) const {
    const Team all = Team::everyone();
    float* sums = filters + slices_ * slice_floats_;
    float* buffer = sums + bands_ * slices_ * slice_floats_ + all.member * batch_ * (in_stride_ + out_stride_);
    std::fill_n(buffer, batch_ * in_stride_, 0.0f);
    if (gradients_.input.full) pack(all, buffer, filters);
    all.wait();
    const Range tasks = all.share(slices_ * bands_);
    for (Index task = tasks.begin; task < tasks.end; ++task) {
      const Index slice = task % slices_;
      sweep(channels_of(slice), pixels_of(task / slices_), filters + slice * slice_floats_,
            sums + task * slice_floats_, buffer);
    }
    all.wait();
    if (gradients_.weights.data) unpack(all, sums, buffer);
  }

 private:
  Range channels_of(Index slice) const {
    return {slice * width_, std::min((slice + 1) * width_, layer_.shape.channels)};
  }

  Range pixels_of(Index band) const {
    const bool by_image = gradients_.input.full && Patches::scatters(layer_);
    const Index unit = by_image ? shape_.height * shape_.width : 1;
    const Range units = Team{int(band), int(bands_)}.share(shape_.pixels() / unit);
    return {units.begin * unit, units.end * unit};
  }

  void sweep(Range channels, Range pixels, const float* filters, float* sums, float* buffer) const {
    const Patches patches(layer_, channels);
    const Index outputs = shape_.channels, columns = round_up(taps_ * channels.size(), kLanes);
    const Matrix rows{buffer, in_stride_}, upstream{buffer + batch_ * in_stride_, out_stride_};
    Index cleared = pixels.begin / (shape_.height * shape_.width) * layer_.shape.height * layer_.shape.width;
    if (pixels.size() == 0) std::fill_n(sums, slice_floats_, 0.0f);
    for (Index first = pixels.begin; first < pixels.end; first += batch_) {
      const Range batch{first, std::min(first + batch_, pixels.end)};
      for (Index row = 0; row < batch.size(); ++row) {
        const float* pixel = gradients_.output + (first + row) * outputs;
        for_vectors(outputs, [&](Index at, Index count) CONV_LAMBDA {
          store(upstream.data + row * upstream.stride + at, load(pixel + at, count));
        });
      }
      const Upcoming next{gradients_.output + batch.end * outputs, 4 * batch_ * outputs};
      if (gradients_.weights.data) {
        patches.gather(layer_.input.full, batch, rows);
        correlate(batch.size(), outputs, columns, upstream, rows, sums, first > pixels.begin, next);
      }
      if (!gradients_.input.full) continue;
      apply_filters(batch.size(), outputs, columns, upstream, filters, rows,
                    gradients_.weights.data ? patches.after(layer_.input.full, batch) : next);
      if (Patches::scatters(layer_)) {
        const Index reach = patches.reach(batch.end - 1);
        patches.clear({std::exchange(cleared, reach), reach}, gradients_.input.full);
        patches.scatter<true>(rows, batch, gradients_.input.full);
      } else {
        patches.scatter<false>(rows, batch, gradients_.input.full);
      }
    }
  }

  // Calls visit(slice, its width, output channel, offset of that filter's part) for the team member's share.
  template <class Visit>
  SEG_INLINE void each_filter(Team team, Visit visit) const {
    const Range share = team.share(slices_ * shape_.channels);
    for (Index at = share.begin; at < share.end; ++at) {
      const Index slice = at / shape_.channels, output = at % shape_.channels;
      const Range channels = channels_of(slice);
      visit(slice, channels.size(), output, (output * layer_.shape.channels + channels.begin) * taps_);
    }
  }

  // Each filter passes through `row`, in the order of a patch.
  void pack(Team team, float* row, float* filters) const {
    std::vector<Vec> taps(taps_);
    each_filter(team, [&](Index slice, Index width, Index output, Index offset) CONV_LAMBDA {
      const Index columns = round_up(taps_ * width, kLanes);
      for_vectors(width, [&](Index at, Index count) CONV_LAMBDA {
        prefetch(layer_.weights.data + offset + at * taps_, 4 * 4 * layer_.weights.column_stride);
        read_runs(layer_.weights.data + offset + at * taps_, taps_, count, taps_, taps.data());
        for (Index tap = 0; tap < taps_; ++tap) store(row + tap * width + at, taps[tap], count);
      });
      for (Index at = 0; at < columns; at += kLanes) {
        store(filters + slice * slice_floats_ + packed_at(output, at, shape_.channels, columns), load(row + at));
      }
    });
  }

  void unpack(Team team, const float* sums, float* row) const {
    std::vector<Vec> taps(taps_);
    each_filter(team, [&](Index slice, Index width, Index output, Index offset) CONV_LAMBDA {
      const Index columns = round_up(taps_ * width, kLanes);
      for (Index at = 0; at < columns; at += kLanes) {
        const float* first = sums + slice * slice_floats_ + packed_at(output, at, shape_.channels, columns);
        Vec sum{};
        for (Index band = 0; band < bands_; ++band) sum += load(first + band * slices_ * slice_floats_);
        store(row + at, sum);
      }
      for_vectors(width, [&](Index at, Index count) CONV_LAMBDA {
        for (Index tap = 0; tap < taps_; ++tap) taps[tap] = load(row + tap * width + at);
        write_runs(taps.data(), taps_, count, taps_, gradients_.weights.data + offset + at * taps_);
      });
    });
  }

  const Layer layer_;
  const Gradients gradients_;
  const Shape shape_;
  const Index taps_, width_, slices_, bands_, slice_floats_, in_stride_, out_stride_, batch_;
};

}  // namespace

Index direct(const Layer& layer, const Output& output, float* workspace) {
  return launch(Forward(layer, output), layer.threads, workspace);
}

Index direct(const Layer& layer, const Gradients& gradients, float* workspace) {
  return launch(Backward(layer, gradients), layer.threads, workspace);
}

}  // namespace seg::conv
