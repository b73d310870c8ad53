// Stride-1 convolution through a tile transform: the forward pass, and both gradients in one sweep.
//
// Tiles go through in batches that fit the cache: transform them, take one matrix product per plane,
// transform back. Where the transformed filters are small, each thread runs batches of its own. Otherwise
// all threads share each batch and divide the planes, so that the filters pass through the cache once.
// If a single batch uses them, they are transformed slab by slab, and never leave the cache.
#include "fourier.h"
#include "layer.h"
#include "tiles.h"
#include "winograd.h"

namespace seg::conv {
namespace {

constexpr Index kOwnFilterBytes = 3 << 20, kAllCopiesBytes = 48 << 20, kOwnBatchBytes = 256 << 10;

// How the work is divided, and the workspace with it. Sizes are in floats. Shapes alone decide it.
template <class Transform>
struct Plan {
  Grid<Transform::kTile> grid;
  Index in_stride, out_stride, columns, slab_width, batch;
  bool shared;

  // Slabs divide the columns of `filters`.
  Plan(const Layer& layer, const Shape& tiled, const Filters& filters, Index row_floats)
      : grid(tiled),
        in_stride(row_stride(layer.weights.depth)),
        out_stride(row_stride(layer.weights.columns)),
        columns(filters.columns) {
    shared = 4 * floats(filters) > std::min(kOwnFilterBytes, kAllCopiesBytes / layer.threads);
    const Index fitting =
        std::max<Index>(1, kOwnBatchBytes / (4 * 24 * Transform::kPlanes * row_floats)) * 24;
    const Index most = shared ? std::max(Transform::kSharedBatch, 4 * layer.threads) : fitting;
    const Index tiles = shared ? grid.count : divide_up(grid.count, layer.threads);
    batch = std::min(most, round_up(divide_up(tiles, divide_up(tiles, most)), 6));
    const Index panels = Transform::kSlabBytes / (4 * Transform::kPlanes * filters.depth * kPanel);
    slab_width = shared && tiles <= batch ? std::min(columns, std::max<Index>(1, panels) * kPanel) : columns;
  }

  static Index floats(const Filters& filters) { return Transform::kPlanes * filters.plane_stride(); }
  bool one_slab() const { return slab_width == columns; }
  Range slab(Index first) const { return {first, std::min(first + slab_width, columns)}; }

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
        stride_(plan_.plane_stride(std::max(plan_.in_stride, plan_.out_stride))),
        filter_floats_(plan_.floats(layer.weights.column_range(plan_.slab(0)))) {}

  Index workspace_floats() const {
    const Index planes = plan_.shared ? 2 * kPlanes : layer_.threads * (kPlanes + 1);
    return filter_floats_ + layer_.threads * Moments::floats(shape_.channels) + planes * stride_;
  }

  void run(float* filters) const {
    const Team all = Team::everyone(), team = plan_.shared ? all : Team{};
    float* sums = filters + filter_floats_;
    float* buffers = sums + layer_.threads * Moments::floats(shape_.channels);
    // A lone thread writes each plane's results over the plane before, which it has just used.
    float* results = buffers + (plan_.shared ? 0 : all.member * (kPlanes + 1)) * stride_;
    float* inputs = results + (plan_.shared ? kPlanes : 1) * stride_;
    Moments moments(sums + all.member * Moments::floats(shape_.channels), shape_.channels);
    if (plan_.one_slab()) pack_filters<Transform>(layer_.weights, all, filters);
    all.wait();

    const Range tiles = plan_.shared ? Range{0, plan_.grid.count} : all.share(plan_.grid.count);
    for (Index first = tiles.begin; first < tiles.end; first += plan_.batch) {
      const Index count = std::min(plan_.batch, tiles.end - first), bytes = 4 * count * plan_.in_stride;
      const Range rows = team.share(count), planes = team.share(kPlanes);
      for (Index row = rows.begin; row < rows.end; ++row) {
        analyse_tile<Transform>(layer_.input, layer_.activation, layer_.shape, plan_.grid.corner(first + row),
                                layer_.padding, inputs + row * plan_.in_stride, stride_);
      }
      for (Index column = 0; column < plan_.columns; column += plan_.slab_width) {
        const Filters slab = layer_.weights.column_range(plan_.slab(column));
        if (!plan_.one_slab()) pack_filters<Transform>(slab, team, filters);
        team.wait();
        for (Index plane = planes.begin; plane < planes.end; ++plane) {
          float* input = inputs + plane * stride_;
          apply_filters(count, slab.depth, slab.padded_columns(), {input, plan_.in_stride},
                        filters + plane * slab.plane_stride(),
                        {results + plane * stride_ + column, plan_.out_stride}, {input + stride_, bytes});
        }
        team.wait();
      }
      for (Index row = rows.begin; row < rows.end; ++row) {
        finish_tile(results + row * plan_.out_stride, plan_.grid.corner(first + row), moments);
      }
      moments.end_run();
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
  const Index stride_, filter_floats_;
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
        filters_(layer.weights.transposed().flipped()),
        wants_input_(gradients.input.full || gradients.input.pooled),
        wants_weights_(gradients.weights.data),
        plan_(layer, layer.shape, filters_, row_stride(filters_.depth) + row_stride(filters_.columns)),
        in_stride_(plan_.plane_stride(plan_.in_stride)),
        out_stride_(plan_.plane_stride(plan_.out_stride)),
        filter_floats_(wants_input_ ? plan_.floats(filters_.column_range(plan_.slab(0))) : 0),
        sum_floats_(wants_weights_ ? plan_.floats(layer.weights.depth_range(plan_.slab(0))) : 0) {}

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
    if (wants_input_ && plan_.one_slab()) pack_filters<Transform>(filters_, all, filters);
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
      for (Index channel = 0; channel < plan_.columns; channel += plan_.slab_width) {
        const Filters slab = filters_.column_range(plan_.slab(channel)), summed = slab.transposed();
        if (wants_input_ && !plan_.one_slab()) pack_filters<Transform>(slab, team, filters);
        team.wait();
        for (Index plane = planes.begin; plane < planes.end; ++plane) {
          const Matrix input{inputs + plane * in_stride_ + channel, plan_.in_stride};
          const Matrix output{outputs + plane * out_stride_, plan_.out_stride};
          if (wants_weights_) {
            correlate(count, summed.depth, summed.padded_columns(), input, output,
                      sums + plane * summed.plane_stride(), first > tiles.begin,
                      {output.data + out_stride_, 4 * count * output.stride});
          }
          if (wants_input_) {
            apply_filters(count, slab.depth, slab.padded_columns(), output, filters + plane * slab.plane_stride(),
                          input, {input.data + in_stride_, 4 * count * input.stride});
          }
        }
        team.wait();
        if (wants_weights_ && !plan_.one_slab()) {
          const Filters gradient = gradients_.weights.flipped().depth_range(plan_.slab(channel));
          unpack_gradient<Transform>(sums, 1, team, gradient);
        }
      }
      for (Index row = rows.begin; wants_input_ && row < rows.end; ++row) {
        finish_tile(inputs + row * plan_.in_stride, plan_.grid.corner(first + row));
      }
      team.wait();
    }
    all.wait();
    if (wants_weights_ && plan_.one_slab()) {
      unpack_gradient<Transform>(all_sums, plan_.copies(all.size), all, gradients_.weights.flipped());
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
Index by_method(const Layer& layer, const Arguments& arguments, float* workspace) {
  switch (layer.method) {
    case Method::kWinograd: return launch(Pass<Winograd>(layer, arguments), layer.threads, workspace);
    case Method::kFourier: return launch(Pass<Fourier>(layer, arguments), layer.threads, workspace);
    case Method::kDepthwise: return depthwise(layer, arguments, workspace);
    default: return direct(layer, arguments, workspace);
  }
}

}  // namespace

// Both return the size of their workspace in floats. With a null workspace, that is all they do.

SEG_EXPORT Index segcli_conv_forward(const Layer* layer, const Output* output, float* workspace) {
  return by_method<Forward>(*layer, *output, workspace);
}

SEG_EXPORT Index segcli_conv_backward(const Layer* layer, const Gradients* gradients, float* workspace) {
  return by_method<Backward>(*layer, *gradients, workspace);
}

}  // namespace seg::conv
