// Convolution of each channel with a filter of its own.
//
// Threads divide the channels, so none shares a sum. One vector of channels of one image at a time is copied
// into a padded plane, which leaves the inner loops without edges.
#include "layer.h"

namespace seg::conv {
namespace {

constexpr Index kBlock = 4;  // outputs of a row that are worked on together

// The sizes of the planes, in vectors. Rows are widened to whole blocks.
struct Planes {
  const Layer layer;
  const Shape in, out;
  const Index taps, out_width, in_width, in_size, out_size;

  explicit Planes(const Layer& layer)
      : layer(layer),
        in(layer.shape),
        out(layer.output_shape()),
        taps(layer.kernel * layer.kernel),
        out_width(round_up(out.width, kBlock)),
        in_width(std::max((out_width - 1) * layer.stride + layer.kernel, in.width + layer.padding)),
        in_size((in.height + 2 * layer.padding) * in_width),
        out_size(out.height * out_width) {}

  Index interior() const { return layer.padding * (in_width + 1); }

  // Calls visit(offset in the map, offset in a plane of that width) for an image's pixels.
  template <class Visit>
  static SEG_INLINE void each_pixel(const Shape shape, Index image, Index width, Visit visit) {
    Index offset = shape.offset(image, 0, 0);
    for (Index y = 0; y < shape.height; ++y) {
      for (Index x = 0; x < shape.width; ++x, offset += shape.channels) visit(offset, y * width + x);
    }
  }

  SEG_INLINE void read(const float* map, const Shape& shape, Index image, const Channels& channels,
                       const Activation& activation, Index width, Vec* plane) const {
    const Activate activate(activation, channels);
    const Index ahead = 4 * (16 * shape.channels + channels.first);
    each_pixel(shape, image, width, [&](Index offset, Index at) CONV_LAMBDA {
      prefetch(map + offset, ahead);
      plane[at] = activate(channels.read(map + offset));
    });
  }

  SEG_INLINE void write(const Vec* plane, Index width, const Channels& channels, Index image, const Shape& shape,
                        float* map) const {
    const Index ahead = 4 * (16 * shape.channels + channels.first);
    each_pixel(shape, image, width, [&](Index offset, Index at) CONV_LAMBDA {
      prefetch(map + offset, ahead);
      channels.write(map + offset, plane[at]);
    });
  }

  // Calls visit(offset in the output plane, offset of its first tap in the input plane) for each block.
  template <class Visit>
  SEG_INLINE void each_block(Visit visit) const {
    const Index rows = out.height, width = out_width, step = layer.stride, pitch = in_width;
    for (Index y = 0; y < rows; ++y) {
      for (Index x = 0; x < width; x += kBlock) visit(y * width + x, (y * pitch + x) * step);
    }
  }

  // Whole cache lines of channels go to each thread.
  template <class Visit>
  SEG_INLINE void each_channel_vector(Visit visit) const {
    const Range lines = Team::everyone().share(divide_up(in.channels, 16));
    for (Index first = 16 * lines.begin; first < std::min(16 * lines.end, in.channels); first += kLanes) {
      visit(Channels(first, in.channels));
    }
  }
};

class Forward : Planes {
 public:
  Forward(const Layer& layer, const Output& output) : Planes(layer), output_(output) {}

  Index workspace_floats() const { return layer.threads * own_floats(); }

  void run(float* workspace) const {
    float* sums = workspace + Team::everyone().member * own_floats();
    Vec *filter = reinterpret_cast<Vec*>(sums + Moments::floats(kLanes)), *input = filter + taps;
    Vec* result = input + in_size;
    std::fill_n(input, in_size, Vec{});
    each_channel_vector([&](const Channels& channels) CONV_LAMBDA {
      Moments moments(sums, kLanes);
      read_runs(layer.weights.data + channels.first * taps, taps, channels.count, taps, filter);
      for (Index image = 0; image < in.images; ++image) {
        read(layer.input.full, in, image, channels, layer.activation, in_width, input + interior());
        convolve(input, filter, Activate(output_.activation, channels), result);
        write(result, out_width, channels, image, out, output_.parts.full);
        for (const Vec* row = result; output_.moments && row < result + out_size; row += out_width) {
          moments.add(0, row[0], out.width, [&](auto visit) CONV_LAMBDA { std::for_each_n(row, out.width, visit); });
          moments.end_run();
        }
      }
      if (!output_.moments) return;
      float found[2 * kLanes];
      Moments::finish(sums, 1, {out.images, out.height, out.width, kLanes}, found);
      channels.write(output_.moments, load(found));
      channels.write(output_.moments + out.channels, load(found + kLanes));
    });
  }

 private:
  Index own_floats() const { return Moments::floats(kLanes) + round_up(kLanes * (taps + in_size + out_size), 16); }

  void convolve(const Vec* input, const Vec* filter, const Activate activate, Vec* result) const {
    const Index kernel = layer.kernel, step = layer.stride, pitch = in_width;
    each_block([&](Index to, Index from) CONV_LAMBDA {
      Vec sums[kBlock] = {};
      for (Index y = 0; y < kernel; ++y) {
        for (Index x = 0; x < kernel; ++x) {
          const Vec *cells = input + from + y * pitch + x, tap = filter[y * kernel + x];
          CONV_UNROLL for (int at = 0; at < kBlock; ++at) sums[at] += cells[at * step] * tap;
        }
      }
      CONV_UNROLL for (int at = 0; at < kBlock; ++at) result[to + at] = activate(sums[at]);
    });
  }

  const Output output_;
};

class Backward : Planes {
 public:
  Backward(const Layer& layer, const Gradients& gradients) : Planes(layer), gradients_(gradients) {}

  Index workspace_floats() const { return layer.threads * own_floats(); }

  void run(float* workspace) const {
    Vec *filter = reinterpret_cast<Vec*>(workspace + Team::everyone().member * own_floats()), *sums = filter + taps;
    Vec *upstream = sums + taps, *plane = upstream + out_size;
    std::fill_n(upstream, out_size, Vec{});
    each_channel_vector([&](const Channels& channels) CONV_LAMBDA {
      read_runs(layer.weights.data + channels.first * taps, taps, channels.count, taps, filter);
      std::fill_n(sums, taps, Vec{});
      for (Index image = 0; image < in.images; ++image) {
        read(gradients_.output, out, image, channels, {}, out_width, upstream);
        if (gradients_.weights.data) {
          std::fill_n(plane, in_size, Vec{});
          read(layer.input.full, in, image, channels, layer.activation, in_width, plane + interior());
          for (Index tap = 0; tap < taps; ++tap) sums[tap] += correlate(upstream, plane + offset_of(tap));
        }
        if (gradients_.input.full) {
          std::fill_n(plane, in_size, Vec{});
          for (Index tap = 0; tap < taps; ++tap) spread(upstream, filter[tap], plane + offset_of(tap));
          write(plane + interior(), in_width, channels, image, in, gradients_.input.full);
        }
      }
      if (float* weights = gradients_.weights.data) {
        write_runs(sums, taps, channels.count, taps, weights + channels.first * taps);
      }
    });
  }

 private:
  Index own_floats() const { return round_up(kLanes * (2 * taps + in_size + out_size), 16); }
  Index offset_of(Index tap) const { return tap / layer.kernel * in_width + tap % layer.kernel; }

  Vec correlate(const Vec* upstream, const Vec* input) const {
    const Index step = layer.stride;
    Vec sums[kBlock] = {};
    each_block([&](Index to, Index from) CONV_LAMBDA {
      CONV_UNROLL for (int at = 0; at < kBlock; ++at) sums[at] += upstream[to + at] * input[from + at * step];
    });
    return sums[0] + sums[1] + sums[2] + sums[3];
  }

  void spread(const Vec* upstream, const Vec tap, Vec* input) const {
    const Index step = layer.stride;
    each_block([&](Index to, Index from) CONV_LAMBDA {
      CONV_UNROLL for (int at = 0; at < kBlock; ++at) input[from + at * step] += upstream[to + at] * tap;
    });
  }

  const Gradients gradients_;
};

}  // namespace

Index depthwise(const Layer& layer, const Output& output, float* workspace) {
  return launch(Forward(layer, output), layer.threads, workspace);
}

Index depthwise(const Layer& layer, const Gradients& gradients, float* workspace) {
  return launch(Backward(layer, gradients), layer.threads, workspace);
}

}  // namespace seg::conv
