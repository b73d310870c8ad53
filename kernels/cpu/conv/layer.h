// What every kind of convolution is given. Each pass has `workspace_floats()`, and a `run(workspace)` that all
// threads enter together.
#pragma once

#include "filters.h"
#include "maps.h"

namespace seg::conv {

// How the products are taken. segcli/backends/conv/launch.py chooses.
enum class Method : Index { kWinograd, kFourier, kDirect, kDepthwise };

struct Layer {
  Shape shape;  // of the input
  Parts input;
  Activation activation;  // of the input's full-size part
  Filters weights;        // input channels × output channels
  Method method;
  Index kernel, stride, padding, threads;

  Shape output_shape() const {
    const auto side = [&](Index length) { return (length + 2 * padding - kernel) / stride + 1; };
    return {shape.images, side(shape.height), side(shape.width), weights.columns};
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

// Returns the size of the workspace in floats. With a null workspace, that is all it does.
template <class Pass>
Index launch(const Pass& pass, Index threads, float* workspace) {
  if (workspace) in_parallel(threads, [&] { pass.run(workspace); });
  return pass.workspace_floats();
}

// These take and give full-size parts only.
Index direct(const Layer& layer, const Output& output, float* workspace);
Index direct(const Layer& layer, const Gradients& gradients, float* workspace);
Index depthwise(const Layer& layer, const Output& output, float* workspace);
Index depthwise(const Layer& layer, const Gradients& gradients, float* workspace);

}  // namespace seg::conv
