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
  Vec exp_sum;  // Only with softmax.
};

// One thread's view of a tile: up to kTilePixels adjacent pixels of one image.
class Tile {
 public:
  Tile(const LossShape& shape, const float* scores, const void* target, const float* weight)
      : shape_(shape), pixels_(shape.height * shape.width), scores_(scores), target_(target),
        weights_(shape.classes, shape.alpha), transposer_(shape.classes),
        planes_(ceil_div(shape.classes, kLanes) * kLanes),
        packed_(shape.channels_last ? kTilePixels * shape.classes + Transposer::kOverhang : 0) {
    for (Index c = 0; weight && c < shape.classes; ++c) weights_[c] *= weight[c];
  }

  void move_to(Index tile) {
    const Index image = tile / tiles_per_image(shape_), start = tile % tiles_per_image(shape_) * kTilePixels;
    length_ = smaller(kTilePixels, pixels_ - start);
    first_pixel_ = image * pixels_ + start;
    first_score_ = shape_.channels_last ? first_pixel_ * shape_.classes : image * shape_.classes * pixels_ + start;
    shape_.label_bytes == 2 ? read_labels<int16_t>(image, start) : read_labels<int64_t>(image, start);
  }

  Index length() const { return length_; }
  Index first_pixel() const { return first_pixel_; }

  // With softmax, this leaves exp(score - maximum) in planes().
  SEG_INLINE Pixels evaluate(Index at, Index count) {
    read_scores(at, count);
    Vec* const planes = planes_.data();
    const int32_t classes = shape_.classes;
    Pixels pixels{};
    std::memcpy(&pixels.label, labels_ + at, sizeof pixels.label);
    Vec top = planes[0];
    for (int32_t c = 0; c < classes; ++c) {
      top = larger(top, planes[c]);
      pixels.log_p = pixels.label == c ? planes[c] : pixels.log_p;
      pixels.weight = pixels.label == c ? splat(weights_[c]) : pixels.weight;
    }
    if (!shape_.softmax) return pixels;
    for (int32_t c = 0; c < classes; ++c) {
      // Arithmetic and the next tile's loads then overlap.
      shape_.channels_last ? prefetch(scores_ + first_score_, (at + kTilePixels) * classes + c * kLanes)
                           : prefetch(scores_ + first_score_, c * pixels_ + at + kTilePixels / 2);
      pixels.exp_sum += planes[c] = exp_of(planes[c] - top);
    }
    pixels.log_p = pixels.log_p - top - log_of(pixels.exp_sum);
    return pixels;
  }

  Vec* planes() { return planes_.data(); }

  // Writes planes() to a tensor shaped like the scores. End the tile with flush().
  SEG_INLINE void write_planes(Writer write, float* out, Index at, Index count) {
    if (shape_.channels_last) return transposer_.to_pixels(planes(), packed_.data() + at * shape_.classes);
    for (Index c = 0; c < shape_.classes; ++c) write(out + first_score_ + c * pixels_ + at, planes_[c], count);
  }

  void flush(Writer write, float* out) {
    if (!shape_.channels_last) return;
    for_vectors(length_ * shape_.classes, [&](Index at, Index count) SEG_LAMBDA {
      write(out + first_score_ + at, load(packed_.data() + at), count);
    });
  }

 private:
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

  SEG_INLINE void read_scores(Index at, Index count) {
    const Index classes = shape_.classes;
    if (!shape_.channels_last) {
      for (Index c = 0; c < classes; ++c) planes_[c] = load(scores_ + first_score_ + c * pixels_ + at, count);
      return;
    }
    const Index first = first_score_ + at * classes;
    const float* from = scores_ + first;
    if (first + kLanes * classes + Transposer::kOverhang > score_floats(shape_)) {
      // At the tensor's end, read from a copy. Nothing has been packed from `at` on yet.
      float* const copy = packed_.data() + at * classes;
      std::copy_n(from, count * classes, copy);
      from = copy;
    }
    transposer_.to_planes(from, planes());
  }

  const LossShape shape_;
  const Index pixels_;
  const float* const scores_;
  const void* const target_;
  std::vector<float> weights_;
  const Transposer transposer_;
  std::vector<Vec> planes_;
  Scratch packed_;
  Index length_ = 0, first_pixel_ = 0, first_score_ = 0;
  alignas(64) int32_t labels_[kTilePixels];
};

struct TileSum {
  float loss;
  int32_t counted;
  bool bad_label;
};

TileSum sum_tile(Tile& tile, float gamma, float* pixel_losses) {
  Vec sum{}, counted{}, bad{};
  for (Index at = 0; at < tile.length(); at += kLanes) {
    const Index count = smaller<Index>(kLanes, tile.length() - at);
    const Pixels pixels = tile.evaluate(at, count);
    Vec loss = pixels.label >= 0 ? pixels.weight * focal_loss(pixels.log_p, gamma) : Vec{};
    loss = pixels.label == kBadLabel ? splat(kNan) : loss;
    if (pixel_losses) store(pixel_losses + tile.first_pixel() + at, loss, count);
    sum += loss;
    counted = pixels.label == kIgnored ? counted : counted + 1.0f;
    bad = pixels.label == kBadLabel ? splat(1.0f) : bad;
  }
  return {sum_lanes(sum), int32_t(sum_lanes(counted)), sum_lanes(bad) > 0};
}

void differentiate_tile(Tile& tile, const LossShape shape, bool per_pixel, const float* upstream, Writer write,
                        float* grad) {
  Vec* const planes = tile.planes();
  for (Index at = 0; at < tile.length(); at += kLanes) {
    const Index count = smaller<Index>(kLanes, tile.length() - at);
    const Pixels pixels = tile.evaluate(at, count);
    const Vec outer = per_pixel ? load(upstream + tile.first_pixel() + at, count) : splat(*upstream);
    const Vec scale = outer * pixels.weight * focal_slope(pixels.log_p, shape.gamma);
    const Vec to_probability = 1.0f / pixels.exp_sum;
    for (int32_t c = 0; c < shape.classes; ++c) {
      const Vec p = shape.softmax ? planes[c] * to_probability : Vec{};
      planes[c] = pixels.label >= 0 ? scale * (pixels.label == c ? p - 1.0f : p) : Vec{};
    }
    tile.write_planes(write, grad, at, count);
  }
  tile.flush(write, grad);
}

template <class Body>
void for_tiles(const LossShape& shape, const float* scores, const void* target, const float* weight, int threads,
               Body body) {
  parallel_for(shape.images * tiles_per_image(shape), score_floats(shape), threads, [&](Index begin, Index end) {
    Tile tile(shape, scores, target, weight);
    for (Index index = begin; index < end; ++index) {
      tile.move_to(index);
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
  for_tiles(*shape, scores, target, weight, threads,
            [&](Tile& tile, Index) { differentiate_tile(tile, *shape, per_pixel, upstream, write, grad); });
}

}  // namespace seg
