// Stride-1 convolution through a tile transform: the forward pass, and both gradients in one sweep.
//
// Tiles go through in batches that fit the cache: transform them, take one matrix product per plane,
// transform back. Where the transformed filters are small, each thread runs batches of its own. Otherwise
// all threads share each batch and divide the planes, so that the filters pass through the cache once.
#include "filters.h"
#include "fourier.h"
#include "pointwise.h"
#include "tiles.h"
#include "winograd.h"

namespace seg::conv {

struct Layer {
  Shape shape;  // of the input
  Parts input;
  Activation activation;  // of the input's full-size part
  Filters weights;        // input channels × output channels
  Index kernel, padding, threads;

  Shape output_shape() const {
    const Index growth = 2 * padding + 1 - kernel;
    return {shape.images, shape.height + growth, shape.width + growth, weights.columns};
  }
};

struct Output {
  Parts parts;            // the result, or the result pooled, or both
  Activation activation;  // a bias, or folded batch norm
  float* moments;         // if not null, receives the full-size result's means and variances
  float tolerance;        // see pool_window
};

struct Gradients {
  float* output;    // given
  Parts input;      // wanted where not null
  Filters weights;  // the same
};

namespace {

constexpr Index kOwnFilterBytes = 3 << 20, kAllCopiesBytes = 48 << 20, kOwnBatchBytes = 256 << 10;

// Rows that are a multiple of 512 bytes long would crowd into a few cache sets.
Index row_stride(Index channels) {
  const Index padded = round_up(channels, kLanes);
  return padded % 128 ? padded : padded + 16;
}

// How the work is divided, and the workspace with it. Sizes are in floats. Shapes alone decide it.
template <class Transform>
struct Plan {
  Grid<Transform::kTile> grid;
  Index in_stride, out_stride, filter_floats, batch;
  bool shared;

  Plan(const Layer& layer, const Shape& tiled, const Filters& filters, Index row_floats)
      : grid(tiled),
        in_stride(row_stride(layer.weights.depth)),
        out_stride(row_stride(layer.weights.columns)),
        filter_floats(Transform::kPlanes * filters.plane_stride()) {
    shared = 4 * filter_floats > std::min(kOwnFilterBytes, kAllCopiesBytes / layer.threads);
    const Index fitting =
        std::max<Index>(1, kOwnBatchBytes / (4 * 24 * Transform::kPlanes * row_floats)) * 24;
    const Index most = shared ? std::max(Transform::kSharedBatch, 4 * layer.threads) : fitting;
    const Index tiles = shared ? grid.count : divide_up(grid.count, layer.threads);
    batch = std::min(most, round_up(divide_up(tiles, divide_up(tiles, most)), 6));
  }

  // An odd number of cache lines, so that a tile's planes spread over all cache sets.
  Index plane_stride(Index stride) const { return round_up(batch * stride, 32) + 16; }
  Index copies(Index threads) const { return shared ? 1 : threads; }
};

template <class Transform>
SEG_INLINE void analyse_tile(const Parts& parts, const Activation& activation, const Shape& shape,
                             Corner corner, Index padding, float* row, Index plane_stride) {
  Vec patch[Transform::kPatch * Transform::kPatch];
  corner = {corner.image, corner.y - padding, corner.x - padding};
  for (Index channel = 0; channel < shape.channels; channel += kLanes) {
    read_tile<Transform::kPatch>(parts, activation, shape, corner, channel, patch);
    Transform::analyse(patch, row + channel, plane_stride);
  }
}

template <class Transform>
class Forward {
  static constexpr int kTile = Transform::kTile, kPlanes = Transform::kPlanes;

 public:
  Forward(const Layer& layer, const Output& output)
      : layer_(layer),
        output_(output),
        shape_(layer.output_shape()),
        plan_(layer, shape_, layer.weights, row_stride(std::max(layer.shape.channels, shape_.channels))),
        stride_(plan_.plane_stride(std::max(plan_.in_stride, plan_.out_stride))) {}

  Index workspace_floats() const {
    const Index planes = plan_.copies(layer_.threads) * kPlanes + layer_.threads;
    return plan_.filter_floats + layer_.threads * Moments::floats(shape_.channels) + planes * stride_;
  }

  void run(float* filters) const {
    const Team all = Team::everyone(), team = plan_.shared ? all : Team{};
    float* sums = filters + plan_.filter_floats;
    float* buffers = sums + layer_.threads * Moments::floats(shape_.channels);
    // Results replace their inputs. A lone thread writes each over the plane before, which it has just
    // used; in a team that plane may be another thread's, so each copies its input to a spare plane first.
    float* spare = buffers + all.member * (plan_.shared ? 1 : kPlanes + 1) * stride_;
    float* inputs = plan_.shared ? buffers + layer_.threads * stride_ : spare + stride_;
    float* results = plan_.shared ? inputs : spare;
    Moments moments(sums + all.member * Moments::floats(shape_.channels), shape_.channels);
    pack_filters<Transform>(layer_.weights, all, filters);
    all.wait();

    const Range tiles = plan_.shared ? Range{0, plan_.grid.count} : all.share(plan_.grid.count);
    for (Index first = tiles.begin; first < tiles.end; first += plan_.batch) {
      const Index count = std::min(plan_.batch, tiles.end - first), bytes = 4 * count * plan_.in_stride;
      const Range rows = team.share(count), planes = team.share(kPlanes);
      for (Index row = rows.begin; row < rows.end; ++row) {
        analyse_tile<Transform>(layer_.input, layer_.activation, layer_.shape, plan_.grid.corner(first + row),
                                layer_.padding, inputs + row * plan_.in_stride, stride_);
      }
      team.wait();
      for (Index plane = planes.begin; plane < planes.end; ++plane) {
        float* input = inputs + plane * stride_;
        const Upcoming next{input + stride_, bytes};
        if (plan_.shared) input = static_cast<float*>(std::memcpy(spare, input, bytes));
        apply_filters(count, layer_.weights.depth, layer_.weights.padded_columns(), {input, plan_.in_stride},
                      filters + plane * layer_.weights.plane_stride(),
                      {results + plane * stride_, plan_.out_stride}, next);
      }
      team.wait();
      for (Index row = rows.begin; row < rows.end; ++row) {
        finish_tile(results + row * plan_.out_stride, plan_.grid.corner(first + row), moments);
      }
      moments.end_run();
      team.wait();
    }
    all.wait();
    if (output_.moments && all.member == 0) Moments::finish(sums, all.size, shape_, output_.moments);
  }

 private:
  void finish_tile(const float* row, const Corner corner, Moments& moments) const {
    const Overlap<kTile> overlap(shape_, corner);
    Vec tile[kTile * kTile];
    for (Index channel = 0; channel < shape_.channels; channel += kLanes) {
      Transform::template collect<kTile>(row + channel, stride_, tile);
      if (output_.parts.pooled) {
        pool_tile<kTile>(tile, shape_, corner, channel, output_.activation, output_.tolerance, output_.parts);
      }
      if (!output_.parts.full) continue;
      if (output_.activation.shift) {
        const Activate activate(output_.activation, Channels(channel, shape_.channels));
        for (Vec& value : tile) value = activate(value);
      }
      if (output_.moments) {
        moments.add(channel, tile[0], overlap.cells(), [&](auto visit) CONV_LAMBDA {
          overlap.each([&](int y, int x) CONV_LAMBDA { visit(tile[y * kTile + x]); });
        });
      }
      write_tile<kTile>(tile, shape_, corner, channel, output_.parts.full);
    }
  }

  const Layer layer_;
  const Output output_;
  const Shape shape_;
  const Plan<Transform> plan_;
  const Index stride_;
};

// The input gradient is a convolution of the output gradient with the flipped filters. Tiling that
// convolution lets both gradients share the transformed output gradient, and no two tiles write one cell.
template <class Transform>
class Backward {
  static constexpr int kTile = Transform::kTile, kPlanes = Transform::kPlanes;

 public:
  Backward(const Layer& layer, const Gradients& gradients)
      : layer_(layer),
        gradients_(gradients),
        filters_(layer.weights.transposed().flipped(layer.kernel)),
        wants_input_(gradients.input.full || gradients.input.pooled),
        wants_weights_(gradients.weights.data),
        plan_(layer, layer.shape, wants_input_ ? filters_ : layer.weights,
              row_stride(filters_.depth) + row_stride(filters_.columns)),
        in_stride_(plan_.plane_stride(plan_.in_stride)),
        out_stride_(plan_.plane_stride(plan_.out_stride)),
        filter_floats_(wants_input_ ? plan_.filter_floats : 0),
        sum_floats_(wants_weights_ ? kPlanes * layer.weights.plane_stride() : 0) {}

  Index workspace_floats() const {
    return filter_floats_ +
           plan_.copies(layer_.threads) * (sum_floats_ + kPlanes * (in_stride_ + out_stride_));
  }

  void run(float* filters) const {
    const Team all = Team::everyone(), team = plan_.shared ? all : Team{};
    const Index copy = plan_.shared ? 0 : all.member;
    float* all_sums = filters + filter_floats_;
    float* sums = all_sums + copy * sum_floats_;
    float* inputs =
        all_sums + plan_.copies(layer_.threads) * sum_floats_ + copy * kPlanes * (in_stride_ + out_stride_);
    float* outputs = inputs + kPlanes * in_stride_;
    if (wants_input_) pack_filters<Transform>(filters_, all, filters);
    all.wait();

    const Range tiles = plan_.shared ? Range{0, plan_.grid.count} : all.share(plan_.grid.count);
    if (tiles.begin == tiles.end) std::fill_n(sums, sum_floats_, 0.0f);
    for (Index first = tiles.begin; first < tiles.end; first += plan_.batch) {
      const Index count = std::min(plan_.batch, tiles.end - first);
      const Range rows = team.share(count), planes = team.share(kPlanes);
      for (Index row = rows.begin; row < rows.end; ++row) {
        start_tile(plan_.grid.corner(first + row), inputs + row * plan_.in_stride,
                   outputs + row * plan_.out_stride);
      }
      team.wait();
      for (Index plane = planes.begin; plane < planes.end; ++plane) {
        const Matrix input{inputs + plane * in_stride_, plan_.in_stride};
        const Matrix output{outputs + plane * out_stride_, plan_.out_stride};
        if (wants_weights_) {
          correlate(count, layer_.weights.depth, layer_.weights.padded_columns(), input, output,
                    sums + plane * layer_.weights.plane_stride(), first > tiles.begin,
                    {output.data + out_stride_, 4 * count * output.stride});
        }
        if (wants_input_) {
          apply_filters(count, filters_.depth, filters_.padded_columns(), output,
                        filters + plane * filters_.plane_stride(), input,
                        {input.data + in_stride_, 4 * count * input.stride});
        }
      }
      team.wait();
      for (Index row = rows.begin; wants_input_ && row < rows.end; ++row) {
        finish_tile(inputs + row * plan_.in_stride, plan_.grid.corner(first + row));
      }
      team.wait();
    }
    all.wait();
    if (wants_weights_) {
      unpack_gradient<Transform>(all_sums, plan_.copies(all.size), all,
                                 gradients_.weights.flipped(layer_.kernel));
    }
  }

 private:
  void start_tile(const Corner corner, float* input_row, float* output_row) const {
    analyse_tile<Transform>({gradients_.output, nullptr, nullptr}, {}, layer_.output_shape(), corner,
                            layer_.kernel - 1 - layer_.padding, output_row, out_stride_);
    Vec tile[kTile * kTile];
    for (Index channel = 0; wants_weights_ && channel < layer_.shape.channels; channel += kLanes) {
      read_tile<kTile>(layer_.input, layer_.activation, layer_.shape, corner, channel, tile);
      Transform::template evaluate<kTile>(tile, input_row + channel, in_stride_);
    }
  }

  void finish_tile(const float* row, const Corner corner) const {
    Vec tile[kTile * kTile];
    for (Index channel = 0; channel < layer_.shape.channels; channel += kLanes) {
      Transform::template collect<kTile>(row + channel, in_stride_, tile);
      if (gradients_.input.full)
        write_tile<kTile>(tile, layer_.shape, corner, channel, gradients_.input.full);
      if (gradients_.input.pooled) pick_tile<kTile>(tile, layer_.shape, corner, channel, gradients_.input);
    }
  }

  const Layer layer_;
  const Gradients gradients_;
  const Filters filters_;
  const bool wants_input_, wants_weights_;
  const Plan<Transform> plan_;
  const Index in_stride_, out_stride_, filter_floats_, sum_floats_;
};

template <template <class> class Pass, class Arguments>
Index launch(const Layer& layer, const Arguments& arguments, float* workspace) {
  const auto run = [&](const auto& pass) {
    if (workspace) {
#pragma omp parallel num_threads(layer.threads)
      pass.run(workspace);
    }
    return pass.workspace_floats();
  };
  if (layer.kernel == Fourier::kKernel) return run(Pass<Fourier>(layer, arguments));
  if (layer.kernel == Winograd::kKernel) return run(Pass<Winograd>(layer, arguments));
  return run(Pass<Pointwise>(layer, arguments));
}

}  // namespace

// Both return the size of their workspace in floats. With a null workspace, that is all they do.

SEG_EXPORT Index segcli_conv_forward(const Layer* layer, const Output* output, float* workspace) {
  return launch<Forward>(*layer, *output, workspace);
}

SEG_EXPORT Index segcli_conv_backward(const Layer* layer, const Gradients* gradients, float* workspace) {
  return launch<Backward>(*layer, *gradients, workspace);
}

}  // namespace seg::conv
