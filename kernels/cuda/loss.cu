// Focal loss, cross-entropy and spatial NLL. Launched by segcli/backends/cuda/backend.py.
//
// Each direction is one pass that picks the labels, takes the softmax and applies the loss. The
// backward pass takes the softmax again, so no probability map is ever stored.
#include "common/loss.h"
#include "cuda/device.cuh"

// Scores are images × classes × height × width. Classes lie `stride` apart: H·W, or 1 if channels-last.
struct Problem {
  i64 images, classes, height, width, stride;
  i64 target_height, target_width, label_bytes;
  i64 top, left, step, per;
  i64 ignore_index, softmax, upstream_per_pixel;

  DEVICE i64 pixels() const { return images * height * width; }
  DEVICE i64 first_score(i64 pixel) const { return pixel + pixel / stride * stride * (classes - 1); }
};

constexpr int kIgnored = -1, kBadLabel = -2;

// What both directions need besides the scores.
struct Criterion {
  const Problem& p;
  const void* target;
  const float* weight;
  float alpha, gamma;

  DEVICE i64 read(i64 at) const {
    return p.label_bytes == 2 ? static_cast<const short*>(target)[at] : static_cast<const i64*>(target)[at];
  }

  // The classes of V pixels of one image. Whatever the target holds, these are safe to index with.
  template <int V>
  DEVICE void pick_labels(int (&labels)[V], i64 pixel) const {
    const i64 line = pixel / p.width, image = line / p.height;
    i64 row = line - image * p.height, column = pixel - line * p.width;
    UNROLL for (int v = 0; v < V; ++v) {
      const i64 target_line = image * p.target_height + seg::label_position(row, p.top, p.step, p.per);
      const i64 target_column = seg::label_position(column, p.left, p.step, p.per);
      const i64 label = read(target_line * p.target_width + target_column);
      labels[v] = label == p.ignore_index ? kIgnored : 0 <= label && label < p.classes ? label : kBadLabel;
      if (++column == p.width) column = 0, ++row;
    }
  }

  DEVICE float scale(int label) const { return weight ? alpha * weight[label] : alpha; }
};

// log p[c] = score[c] - peak - log_sum. Adding the two first would lose digits at large logits.
template <int V>
struct Softmax {
  float peak[V], log_sum[V];

  // One read of the scores: the sum is rescaled whenever the peak rises.
  template <class T>
  DEVICE Softmax(const T* scores, const Problem& p) {
    UNROLL for (int v = 0; v < V; ++v) peak[v] = log_sum[v] = 0.0f;
    if (!p.softmax) return;
    float sum[V] = {};
    UNROLL for (int v = 0; v < V; ++v) peak[v] = -3.402823466e38f;  // -inf would turn a -inf logit to NaN
    ROLLED for (int c = 0; c < p.classes; ++c) {
      float score[V];
      load_floats(score, scores + c * p.stride);
      UNROLL for (int v = 0; v < V; ++v) {
        const float rise = score[v] - peak[v], small = seg::exp_of(-fabsf(rise));
        sum[v] = rise > 0.0f ? sum[v] * small + 1.0f : sum[v] + small;
        peak[v] = rise > 0.0f ? score[v] : peak[v];
      }
    }
    UNROLL for (int v = 0; v < V; ++v) log_sum[v] = seg::log_of(sum[v]);
  }

  DEVICE float log_p(int v, float score) const { return score - peak[v] - log_sum[v]; }
};

struct alignas(16) Total {
  double sum;
  i64 count;
};

// Adds V pixels to `total`. `scores` points at their first class, in global or in shared memory.
template <int V, class T>
DEVICE void add_losses(Total& total, const T* scores, i64 pixel, const Criterion& criterion, int* bad_label,
                       float* pixel_losses) {
  const Problem& p = criterion.p;
  int labels[V];
  criterion.pick_labels(labels, pixel);
  const Softmax<V> softmax(scores, p);
  float sum = 0.0f;
  UNROLL for (int v = 0; v < V; ++v) {
    float loss = 0.0f;
    if (labels[v] >= 0) {
      const float log_p = softmax.log_p(v, widen(scores[labels[v] * p.stride + v]));
      loss = criterion.scale(labels[v]) * seg::focal_loss(log_p, criterion.gamma);
    } else if (labels[v] == kBadLabel) {
      loss = not_a_number();
      *bad_label = 1;  // every writer stores the same value, so the race is harmless
    }
    if (pixel_losses) pixel_losses[pixel + v] = loss;
    sum += loss;
    total.count += labels[v] != kIgnored;
  }
  total.sum += sum;
}

// `grad` may be `scores` itself: each score is read before its gradient takes its place.
template <int V, class T>
DEVICE void write_gradients(T* grad, const T* scores, i64 pixel, const Criterion& criterion,
                            const float* upstream) {
  const Problem& p = criterion.p;
  int labels[V];
  criterion.pick_labels(labels, pixel);
  const Softmax<V> softmax(scores, p);
  float slope[V];
  UNROLL for (int v = 0; v < V; ++v) {
    slope[v] = 0.0f;
    if (labels[v] < 0) continue;
    const float log_p = p.softmax ? softmax.log_p(v, widen(scores[labels[v] * p.stride + v])) : 0.0f;
    slope[v] = upstream[p.upstream_per_pixel ? pixel + v : 0] * criterion.scale(labels[v]) *
               seg::focal_slope(log_p, criterion.gamma);
  }
  ROLLED for (int c = 0; c < p.classes; ++c) {
    float value[V] = {};
    if (p.softmax) load_floats(value, scores + c * p.stride);
    UNROLL for (int v = 0; v < V; ++v) {
      const float probability = p.softmax ? seg::exp_of(softmax.log_p(v, value[v])) : 0.0f;
      // Not 0 × anything: an ignored pixel's scores may be NaN.
      value[v] = labels[v] < 0 ? 0.0f : slope[v] * (probability - (c == labels[v]));
    }
    store_floats(grad + c * p.stride, value);
  }
}

// Thread 0 gets the block's total. The order is fixed, which atomics could not promise.
// This takes the first kScratchBytes of shared memory.
constexpr int kScratchBytes = kThreads / kWarp * sizeof(Total);
DEVICE Total block_total(Total total) {
  UNROLL for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    total.sum += __shfl_down_sync(0xffffffff, total.sum, distance);
    total.count += __shfl_down_sync(0xffffffff, total.count, distance);
  }
  Total* const warps = reinterpret_cast<Total*>(shared_memory);
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = total;
  __syncthreads();
  if (threadIdx.x == 0)
    for (int warp = 1; warp < kThreads / kWarp; ++warp) {
      total.sum += warps[warp].sum;
      total.count += warps[warp].count;
    }
  return total;
}

// A thread takes V neighbouring pixels through all classes.
template <class T, int V>
KERNEL loss(const T* __restrict__ scores, const void* target, const float* weight, int* bad_label,
            float* pixel_losses, Total* block_totals, Problem p, float alpha, float gamma) {
  const Criterion criterion{p, target, weight, alpha, gamma};
  Total total = {};
  FOR_EACH_ITEM(item, p.pixels() / V)
    add_losses<V>(total, scores + p.first_score(item * V), item * V, criterion, bad_label, pixel_losses);
  total = block_total(total);
  if (threadIdx.x == 0) block_totals[blockIdx.x] = total;
}

template <class T, int V>
KERNEL loss_backward(const float* upstream, const T* __restrict__ scores, const void* target,
                     const float* weight, T* __restrict__ grad, Problem p, float alpha, float gamma) {
  const Criterion criterion{p, target, weight, alpha, gamma};
  FOR_EACH_ITEM(item, p.pixels() / V) {
    const i64 first = p.first_score(item * V);
    write_gradients<V>(grad + first, scores + first, item * V, criterion, upstream);
  }
}

// Channels-last, a thread per pixel would read memory `classes` elements apart. So a block moves
// `tile` pixels through shared memory in whole packs, and each thread finds its pixel there.
template <class T>
KERNEL loss_tiled(const T* __restrict__ scores, const void* target, const float* weight, int* bad_label,
                  float* pixel_losses, Total* block_totals, Problem p, float alpha, float gamma, i64 tile) {
  const Criterion criterion{p, target, weight, alpha, gamma};
  T* const staged = reinterpret_cast<T*>(shared_memory + kScratchBytes / sizeof(uint4));
  Total total = {};
  FOR_EACH_TILE(first, p.pixels(), tile) {
    const int count = seg::smaller(tile, p.pixels() - first);
    block_copy(staged, scores + first * p.classes, count * p.classes);
    __syncthreads();
    if (threadIdx.x < count)
      add_losses<1>(total, staged + threadIdx.x * p.classes, first + threadIdx.x, criterion, bad_label,
                    pixel_losses);
    __syncthreads();
  }
  total = block_total(total);
  if (threadIdx.x == 0) block_totals[blockIdx.x] = total;
}

template <class T>
KERNEL loss_backward_tiled(const float* upstream, const T* __restrict__ scores, const void* target,
                           const float* weight, T* __restrict__ grad, Problem p, float alpha, float gamma,
                           i64 tile) {
  const Criterion criterion{p, target, weight, alpha, gamma};
  T* const staged = reinterpret_cast<T*>(shared_memory);
  FOR_EACH_TILE(first, p.pixels(), tile) {
    const int count = seg::smaller(tile, p.pixels() - first);
    if (p.softmax) block_copy(staged, scores + first * p.classes, count * p.classes);
    __syncthreads();
    if (threadIdx.x < count) {
      T* const own = staged + threadIdx.x * p.classes;
      write_gradients<1>(own, own, first + threadIdx.x, criterion, upstream);
    }
    __syncthreads();
    block_copy(grad + first * p.classes, staged, count * p.classes);
    __syncthreads();
  }
}

// One block adds up the others' totals.
KERNEL loss_total(const Total* block_totals, i64 blocks, float* sum, i64* count) {
  Total total = {};
  FOR_EACH_ITEM(block, blocks) {
    total.sum += block_totals[block].sum;
    total.count += block_totals[block].count;
  }
  total = block_total(total);
  if (threadIdx.x == 0) {
    *sum = total.sum;
    *count = total.count;
  }
}
