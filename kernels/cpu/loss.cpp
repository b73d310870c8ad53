// Focal loss and NLL, one pass each way. Lanes are pixels in both layouts, and the backward pass
// recomputes the softmax rather than read a stored one.
#include <algorithm>
#include <vector>

#include "parallel.h"
#include "transpose.h"
#include "vector_math.h"

#include "../common/loss.h"

namespace seg {

struct LossShape {
  Index images, classes, height, width;
  Index target_height, target_width, label_bytes;
  Index top, left, step, per;
  Index ignore_index, channels_last, softmax;
  float alpha, gamma;
};

namespace {

// Sums are formed per tile and then added in order, so threads cannot change them.
constexpr Index kTilePixels = 256;
constexpr int32_t kIgnored = -1, kBadLabel = -2;

Index tiles_per_image(const LossShape& shape) { return ceil_div(shape.height * shape.width, kTilePixels); }
Index score_floats(const LossShape& shape) { return shape.images * shape.classes * shape.height * shape.width; }

// A vector of pixels after the forward pass.
struct Pixels {
  IntVec label;
  Vec weight, log_p;
  Vec top, exp_sum;  // The largest score, and the sum of exp(score - top).
};

// One thread's view of a tile: up to kTilePixels adjacent pixels of one image.
//
// Each stage loops over the whole tile. One vector taken through every stage would be a chain of
// dependent instructions too long for the processor to overlap with the next.
class Tile {
 public:
  Tile(const LossShape& shape, const float* scores, const void* target, const float* weight)
      : shape_(shape), area_(shape.height * shape.width), scores_(scores), target_(target),
        weights_(shape.classes, shape.alpha), planes_(kVectors * shape.classes + transpose::kOverhang),
        packed_(shape.channels_last ? kTilePixels * shape.classes + transpose::kOverhang : 0) {
    for (Index c = 0; weight && c < shape.classes; ++c) weights_[c] *= weight[c];
  }

  // The forward pass. With softmax, it leaves exp(score - top) in planes().
  void evaluate(Index tile) {
    const Index image = tile / tiles_per_image(shape_), start = tile % tiles_per_image(shape_) * kTilePixels;
    length_ = smaller(kTilePixels, area_ - start);
    first_pixel_ = image * area_ + start;
    first_score_ = shape_.channels_last ? first_pixel_ * shape_.classes : image * shape_.classes * area_ + start;
    shape_.label_bytes == 2 ? read_labels<int16_t>(image, start) : read_labels<int64_t>(image, start);
    shape_.channels_last ? read_interleaved() : read_planar();
    pick_label_scores();
    if (shape_.softmax) take_log_softmax();
  }

  Index vectors() const { return ceil_div(length_, kLanes); }
  Index count(Index vector) const { return smaller<Index>(kLanes, length_ - vector * kLanes); }
  Index first_pixel(Index vector) const { return first_pixel_ + vector * kLanes; }
  const Pixels& pixels(Index vector) const { return pixels_[vector]; }
  Vec* planes(Index vector) { return planes_.data() + vector * shape_.classes; }

  // Writes planes() to a tensor shaped like the scores.
  void write_planes(Writer write, float* out) {
    const Index classes = shape_.classes;
    out += first_score_;
    if (shape_.channels_last) {
      float* const packed = packed_.data();
      for (Index v = 0; v < vectors(); ++v) transpose::to_pixels(planes(v), classes, packed + v * kLanes * classes);
      for_vectors(length_ * classes, [&](Index at, Index count) SEG_LAMBDA { write(out + at, load(packed + at), count); });
      return;
    }
    for (Index c = 0; c < classes; ++c) {
      float* const row = out + c * area_;
      const Vec* const plane = planes(0) + c;
      for_vectors(length_, [&](Index at, Index count) SEG_LAMBDA { write(row + at, plane[at / kLanes * classes], count); });
    }
  }

 private:
  static constexpr Index kVectors = kTilePixels / kLanes;
  static constexpr Index kTogether = 4;  // In a short tile, the spare ones hold stale values that nothing reads.

  template <class Label> void read_labels(Index image, Index start) {
    const LossShape shape = shape_;
    const auto classify = [&](Index label) SEG_LAMBDA {
      const int32_t checked = uint64_t(label) < uint64_t(shape.classes) ? int32_t(label) : kBadLabel;
      return label == shape.ignore_index ? kIgnored : checked;
    };
    for (Index at = 0, row = start / shape.width, column = start % shape.width; at < length_; ++row, column = 0) {
      const Index source_row = image * shape.target_height + label_position(row, shape.top, shape.step, shape.per);
      const Label* source = static_cast<const Label*>(target_) + source_row * shape.target_width;
      const Index count = smaller(length_ - at, shape.width - column);
      if (shape.step == shape.per) {
        for (Index i = 0; i < count; ++i) labels_[at + i] = classify(source[shape.left + column + i]);
      } else {
        for (Index i = 0; i < count; ++i)
          labels_[at + i] = classify(source[label_position(column + i, shape.left, shape.step, shape.per)]);
      }
      at += count;
    }
    std::fill(labels_ + length_, labels_ + kTilePixels, kIgnored);
  }

  void read_planar() {
    const Index classes = shape_.classes;
    for (Index c = 0; c < classes; ++c) {
      const float* const row = scores_ + first_score_ + c * area_;
      Vec* const plane = planes(0) + c;
      for_vectors(length_, [&](Index at, Index count) SEG_LAMBDA { plane[at / kLanes * classes] = load(row + at, count); });
    }
  }

  void read_interleaved() {
    const Index step = kLanes * shape_.classes;
    const float* from = scores_ + first_score_;
    if (first_score_ + vectors() * step + transpose::kOverhang > score_floats(shape_)) {
      std::copy_n(from, length_ * shape_.classes, packed_.data());  // Or the tensor's end would be overrun.
      from = packed_.data();
    }
    for (Index v = 0; v < vectors(); ++v) transpose::to_planes(from + v * step, shape_.classes, planes(v));
  }

  void pick_label_scores() {
    const int32_t classes = shape_.classes;
    for (Index v = 0; v < vectors(); ++v) {
      const Vec* const scores = planes(v);
      IntVec label;
      std::memcpy(&label, labels_ + v * kLanes, sizeof label);
      Vec top = scores[0], picked{}, weight{};
      for (int32_t c = 0; c < classes; ++c) {
        top = larger(top, scores[c]);
        picked = label == c ? scores[c] : picked;
        weight = label == c ? splat(weights_[c]) : weight;
      }
      pixels_[v] = {label, weight, picked, top, Vec{}};
    }
  }

  void take_log_softmax() {
    const Index classes = shape_.classes;
    // The next tile is fetched during this, the longest stage.
    const Index pixel_step = shape_.channels_last ? classes : 1, class_step = shape_.channels_last ? kLanes : area_;
    for (Index v = 0; v < vectors(); v += kTogether) {
      Vec* const scores = planes(v);
      Vec sums[kTogether]{};
      for (Index c = 0; c < classes; ++c) {
        Vec values[kTogether];
        for (Index i = 0; i < kTogether; ++i) {
          prefetch(scores_, first_score_ + (kTilePixels + (v + i) * kLanes) * pixel_step + c * class_step);
          values[i] = scores[i * classes + c] - pixels_[v + i].top;
        }
        exponentiate(values);
        for (Index i = 0; i < kTogether; ++i) sums[i] += scores[i * classes + c] = values[i];
      }
      for (Index i = 0; i < kTogether; ++i) pixels_[v + i].exp_sum = sums[i];
    }
    for (Index v = 0; v < vectors(); ++v)
      pixels_[v].log_p = pixels_[v].log_p - pixels_[v].top - log_of(pixels_[v].exp_sum);
  }

  const LossShape shape_;
  const Index area_;
  const float* const scores_;
  const void* const target_;
  std::vector<float> weights_;
  std::vector<Vec> planes_;
  Scratch packed_;
  Index length_ = 0, first_pixel_ = 0, first_score_ = 0;
  alignas(64) int32_t labels_[kTilePixels];
  Pixels pixels_[kVectors]{};
};

struct TileSum {
  float loss;
  int32_t counted;
  bool bad_label;
};

TileSum sum_tile(const Tile& tile, float gamma, float* pixel_losses) {
  Vec sum{}, counted{}, bad{};
  for (Index v = 0; v < tile.vectors(); ++v) {
    const Pixels& pixels = tile.pixels(v);
    Vec loss = pixels.label >= 0 ? pixels.weight * focal_loss(pixels.log_p, gamma) : Vec{};
    loss = pixels.label == kBadLabel ? splat(kNan) : loss;
    if (pixel_losses) store(pixel_losses + tile.first_pixel(v), loss, tile.count(v));
    sum += loss;
    counted = pixels.label == kIgnored ? counted : counted + 1.0f;
    bad = pixels.label == kBadLabel ? splat(1.0f) : bad;
  }
  return {sum_lanes(sum), int32_t(sum_lanes(counted)), sum_lanes(bad) > 0};
}

// Replaces the tile's planes by their gradient.
void differentiate_tile(Tile& tile, const LossShape shape, bool per_pixel, const float* upstream) {
  Vec scales[kTilePixels / kLanes];
  for (Index v = 0; v < tile.vectors(); ++v) {
    const Vec outer = per_pixel ? load(upstream + tile.first_pixel(v), tile.count(v)) : splat(*upstream);
    scales[v] = outer * tile.pixels(v).weight * focal_slope(tile.pixels(v).log_p, shape.gamma);
  }
  for (Index v = 0; v < tile.vectors(); ++v) {
    Vec* const planes = tile.planes(v);
    const IntVec label = tile.pixels(v).label;
    const Vec to_probability = 1.0f / tile.pixels(v).exp_sum;
    for (int32_t c = 0; c < shape.classes; ++c) {
      const Vec p = shape.softmax ? planes[c] * to_probability : Vec{};
      planes[c] = label >= 0 ? scales[v] * (label == c ? p - 1.0f : p) : Vec{};
    }
  }
}

template <class Body>
void for_tiles(const LossShape& shape, const float* scores, const void* target, const float* weight, int threads,
               Body body) {
  parallel_for(shape.images * tiles_per_image(shape), score_floats(shape), threads, [&](Index begin, Index end) {
    Tile tile(shape, scores, target, weight);
    for (Index index = begin; index < end; ++index) {
      tile.evaluate(index);
      body(tile, index);
    }
  });
}

}  // namespace

SEG_EXPORT void seg_loss(const LossShape* shape, const float* scores, const void* target, const float* weight,
                         int32_t* bad_label, float* pixel_losses, float* total, int64_t* count, int threads) {
  std::vector<TileSum> sums(shape->images * tiles_per_image(*shape));
  for_tiles(*shape, scores, target, weight, threads,
            [&](Tile& tile, Index index) { sums[index] = sum_tile(tile, shape->gamma, pixel_losses); });
  double loss = 0;
  *count = 0;
  for (const TileSum& sum : sums) {
    loss += sum.loss;
    *count += sum.counted;
    if (sum.bad_label) *bad_label = 1;
  }
  *total = float(loss);
}

SEG_EXPORT void seg_loss_backward(const LossShape* shape, int per_pixel, const float* upstream, const float* scores,
                                  const void* target, const float* weight, float* grad, int threads) {
  const Index pitch = shape->height * shape->width * (shape->channels_last ? shape->classes : 1);
  const Writer write(grad, score_floats(*shape), pitch);
  for_tiles(*shape, scores, target, weight, threads, [&](Tile& tile, Index) {
    differentiate_tile(tile, *shape, per_pixel, upstream);
    tile.write_planes(write, grad);
  });
}

}  // namespace seg
