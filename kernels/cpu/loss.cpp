// Focal loss and NLL. One pass gives the loss, the gradient or both, and no softmax is stored.
// Lanes are pixels in both layouts.
#include <algorithm>
#include <atomic>
#include <type_traits>
#include <vector>

#include "late_writer.h"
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
constexpr Index kTilePixels = 512;
// A block of pixels goes through every stage in turn. One vector alone would be a chain of dependent
// instructions, and a whole tile would leave memory idle during some stages and swamp it in others.
constexpr Index kBlockPixels = 64, kVectors = kBlockPixels / kLanes;
constexpr Index kTogether = 2;  // Exponentials in step. More would not fit the registers of AVX2.
constexpr Index kLineFloats = 16, kAheadPixels = 128;
constexpr int32_t kIgnored = -1, kBadLabel = -2;

// Each stage is a function of its own, or the compiler would run out of registers.
#define STAGE __attribute__((noinline))
#define UNROLLED(i, count) _Pragma("GCC unroll 4") for (int i = 0; i < count; ++i)

Index tiles_per_image(const LossShape& shape) { return ceil_div(shape.height * shape.width, kTilePixels); }
Index score_floats(const LossShape& shape) { return shape.images * shape.classes * shape.height * shape.width; }

SEG_INLINE int32_t classify(const LossShape& shape, Index label) {
  const int32_t checked = uint64_t(label) < uint64_t(shape.classes) ? int32_t(label) : kBadLabel;
  return label == shape.ignore_index ? kIgnored : checked;
}

// Within each four lanes, the even or odd lanes of one vector and then of another.
template <int Odd> struct Halves {
  static constexpr int of(int lane) { return lane / 4 * 4 + lane % 2 * 2 + Odd + lane % 4 / 2 * kLanes; }
};

// The same for kLanes labels, on their 32-bit halves. A compiler would compare them in 64 bits.
template <class Label> SEG_INLINE void classify(const LossShape& shape, const Label* labels, int32_t* to) {
  IntVec low, high;
  if constexpr (sizeof(Label) == 8) {
    constexpr int kLow = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__;
    const float* const halves = reinterpret_cast<const float*>(labels);
    const Vec first = transpose::load_quads(halves, 8), second = transpose::load_quads(halves + 4, 8);
    low = IntVec(shuffle<Halves<kLow>>(first, second)), high = IntVec(shuffle<Halves<1 - kLow>>(first, second));
  } else {
    for (int lane = 0; lane < kLanes; ++lane) low[lane] = labels[lane];
    high = low >> 31;
  }
  const IntVec known = (high == 0) & (BitsVec(low) < uint32_t(shape.classes));
  const IntVec ignored = (low == int32_t(shape.ignore_index)) & (high == int32_t(shape.ignore_index >> 32));
  static_assert(kIgnored == -1);
  const IntVec result = (known ? low : kBadLabel) | ignored;
  std::memcpy(to, &result, sizeof result);
}

// The labels of a tile, which is up to kTilePixels adjacent pixels of one image, and their weights.
class Labels {
 public:
  Labels(const LossShape& shape, const void* target, const float* weight)
      : shape_(shape), target_(target), class_weights_(weight) {
    std::fill_n(weights_, kTilePixels, shape.alpha);
  }

  void read(Index image, Index start, Index length) {
    shape_.label_bytes == 2 ? read_as<int16_t>(image, start, length) : read_as<int64_t>(image, start, length);
    std::fill(labels_ + length, labels_ + kTilePixels, kIgnored);
    if (!class_weights_) return;
    for (Index i = 0; i < length; ++i) weights_[i] = shape_.alpha * class_weights_[larger(labels_[i], 0)];
  }

  const IntVec* labels(Index at) const { return reinterpret_cast<const IntVec*>(labels_ + at); }
  const float* weights(Index at) const { return weights_ + at; }

  // Asks for a block's worth of the labels that follow the tile's in the target.
  SEG_INLINE void fetch_next(Index at) const {
    const Index bytes = shape_.label_bytes;
    for (Index byte = at * bytes; byte < (at + kBlockPixels) * bytes; byte += 4 * kLineFloats)
      __builtin_prefetch(reinterpret_cast<const void*>(next_ + byte));
  }

 private:
  template <class Label> void read_as(Index image, Index start, Index length) {
    const LossShape shape = shape_;
    for (Index at = 0, row = start / shape.width, column = start % shape.width; at < length; ++row, column = 0) {
      const Index source_row = image * shape.target_height + label_position(row, shape.top, shape.step, shape.per);
      const Label* source = static_cast<const Label*>(target_) + source_row * shape.target_width;
      const Index count = smaller(length - at, shape.width - column);
      Index i = 0;
      if (shape.step == shape.per) {
        const Label* const run = source + shape.left + column;
        for (; i + kLanes <= count; i += kLanes) classify(shape, run + i, labels_ + at + i);
        for (; i < count; ++i) labels_[at + i] = classify(shape, run[i]);
      }
      for (; i < count; ++i)
        labels_[at + i] = classify(shape, source[label_position(column + i, shape.left, shape.step, shape.per)]);
      next_ = uintptr_t(source) + (shape.left + column + count) * sizeof(Label);
      at += count;
    }
  }

  const LossShape shape_;
  const void* const target_;
  const float* const class_weights_;
  uintptr_t next_ = 0;
  alignas(64) int32_t labels_[kTilePixels];
  alignas(64) float weights_[kTilePixels];
};

struct LaneSums {
  Vec loss;
  IntVec counted, bad;
};

struct TileSum {
  float loss;
  int32_t counted;
  bool bad_label;
};

// One thread's pass over blocks. In either layout, it sees a block as one row of scores for each class.
template <bool ChannelsLast, bool Backward> class Pass {
 public:
  Pass(const LossShape& shape, const float* scores, const void* target, const float* weight, Writer write, bool losses)
      : shape_(shape), needs_log_p_(losses || shape.gamma != 0.0f), area_(shape.height * shape.width),
        scores_(scores), tile_(shape, target, weight),
        copies_(block_floats()), last_pixels_(block_floats() + transpose::kOverhang),
        packed_(block_floats() + transpose::kOverhang), write_(write), late_(write, packed_.data()) {}
  ~Pass() { late_.finish(); }

  // Calls body() after the forward pass of each block of the tile.
  template <class Body> void for_blocks(Index tile, Body body) {
    const Index image = tile / tiles_per_image(shape_), start = tile % tiles_per_image(shape_) * kTilePixels;
    const Index length = smaller(kTilePixels, area_ - start);
    tile_.read(image, start, length);
    for (Index at = 0; at < length; at += kBlockPixels) {
      first_pixel_ = image * area_ + start + at;
      first_score_ = image * area_ * shape_.classes + (start + at) * pixel_step();
      length_ = smaller(kBlockPixels, length - at);
      labels_ = tile_.labels(at), weights_ = tile_.weights(at);
      tile_.fetch_next(at);
      needs_log_p_ ? read<true>() : read<false>();
      if (shape_.softmax) sum_exponentials();
      if (needs_log_p_) find_probabilities();
      body();
    }
  }

  STAGE void add_losses(LaneSums& total, float* pixel_losses) const {
    const float gamma = shape_.gamma;
    LaneSums sums = total;
    for_vectors(length_, [&](Index at, Index count) SEG_LAMBDA {
      const Index v = at / kLanes;
      const IntVec label = labels_[v];
      Vec loss = label >= 0 ? load(weights_ + at) * focal_loss(log_p_[v], p_[v], gamma) : Vec{};
      loss = label == kBadLabel ? splat(kNan) : loss;
      if (pixel_losses) store(pixel_losses + first_pixel_ + at, loss, count);
      sums.loss += loss;
      sums.counted -= label != kIgnored;  // True is -1.
      sums.bad -= label == kBadLabel;
    });
    total = sums;
  }

  // Writes scale * (p[c] - [c == label]) to a tensor shaped like the scores. Without softmax, p counts as 0.
  void write_gradient(const float* upstream, bool per_pixel, float* out) {
    find_scales(upstream, per_pixel);
    if (!shape_.softmax) std::fill_n(copies_.data(), block_floats(), 0.0f);
    ChannelsLast ? write_pixels(out + first_score_) : write_rows(out + first_score_);
  }

 private:
  Index block_floats() const { return shape_.classes * kBlockPixels; }
  Index pixel_step() const { return ChannelsLast ? shape_.classes : 1; }

  // Finds the rows, each pixel's largest score and, if `Pick`, its label's score.
  template <bool Pick> STAGE void read() {
    const Index classes = shape_.classes;
    const float* from = scores_ + first_score_;
    float* const copies = copies_.data();
    const IntVec* const labels = labels_;
    rows_ = copies, row_step_ = kBlockPixels;
    if (ChannelsLast) {
      if (first_score_ + block_floats() + transpose::kOverhang > score_floats(shape_)) {
        std::copy_n(from, length_ * classes, last_pixels_.data());  // Or the tensor's end would be overrun.
        from = last_pixels_.data();
      }
      for (Index v = 0; v < kVectors; ++v) top_[v] = splat(-kInfinity);
      return transpose::for_quads(classes, [&](Index first, auto count) SEG_LAMBDA {
        const IntVec c = IntVec{} + int32_t(first);
#pragma GCC unroll 1
        for (Index v = 0; v < kVectors; ++v) {
          Vec scores[4], top = top_[v], picked = picked_[v];
          transpose::to_planes(from + v * kLanes * classes + first, classes, scores);
          const IntVec label = labels[v];
          UNROLLED(i, count) {
            store(copies + (first + i) * kBlockPixels + v * kLanes, scores[i]);
            top = larger(top, scores[i]);
            picked = label == c + i ? scores[i] : picked;
          }
          top_[v] = top;
          if (Pick) picked_[v] = picked;
        }
      });
    }
    if (length_ == kBlockPixels) {
      rows_ = from, row_step_ = area_;
    } else {
      for (Index c = 0; c < classes; ++c) std::copy_n(from + c * area_, length_, copies + c * kBlockPixels);
    }
    for (Index v = 0; v < kVectors; v += 4) {
      Vec top[4], picked[4];
      const float *row = rows_ + v * kLanes, *const last = row + (classes - 1) * row_step_;
      UNROLLED(i, 4) top[i] = picked[i] = load(row + i * kLanes);
      for (IntVec c = IntVec{} + 1; row != last; c += 1) {
        row += row_step_;
        UNROLLED(i, 4) {
          const Vec score = load(row + i * kLanes);
          top[i] = larger(top[i], score);
          picked[i] = labels[v + i] == c ? score : picked[i];
        }
      }
      UNROLLED(i, 4) {
        top_[v + i] = top[i];
        if (Pick) picked_[v + i] = picked[i];
      }
    }
  }

  // The longest stage, so memory is read and written during it. The backward pass keeps each term in copies_.
  STAGE void sum_exponentials() {
    const Index classes = shape_.classes, step = ChannelsLast ? kBlockPixels : row_step_;
    const Index ahead = first_score_ + kAheadPixels * pixel_step(), area = area_;
    const float *const scores = scores_, *const rows = rows_;
    float* const terms = copies_.data();
    const LateWriter late = late_;
    for (Index v = 0, done = 0; v < kVectors; v += kTogether) {
      Vec top[kTogether], sum[kTogether]{};
      Exponential next[kTogether];
      const auto begin = [&](Index c, int i) SEG_LAMBDA {
        return Exponential(load(rows + c * step + (v + i) * kLanes) - top[i]);
      };
      // Each class's exponential is finished while the next one's is begun.
      const auto finish = [&](Index c, auto then) SEG_LAMBDA {
        for (Index at = 0; at < kTogether * kLanes; at += kLineFloats)
          prefetch(scores, ahead + (ChannelsLast ? done : c * area + v * kLanes) + at);
        UNROLLED(i, kTogether) {
          if (Backward && ChannelsLast) late.write(done + i * kLanes);
          const Exponential present = next[i];
          then(i);
          const Vec term = present.value();
          sum[i] += term;
          if (Backward) store(terms + c * kBlockPixels + (v + i) * kLanes, term);
        }
        done += kTogether * kLanes;
      };
      UNROLLED(i, kTogether) top[i] = top_[v + i], next[i] = begin(0, i);
      for (Index c = 0; c + 1 < classes; ++c) finish(c, [&](int i) SEG_LAMBDA { next[i] = begin(c + 1, i); });
      finish(classes - 1, [](int) {});
      UNROLLED(i, kTogether) exp_sum_[v + i] = sum[i];
    }
  }

  // Of each pixel's label. Only a focal loss needs p itself.
  STAGE void find_probabilities() {
    const bool focal = shape_.gamma != 0.0f;
    if (!shape_.softmax) {
      for (Index v = 0; v < kVectors; ++v) log_p_[v] = picked_[v], p_[v] = focal ? exp_of(picked_[v]) : Vec{};
      return;
    }
    Logarithm logs[kVectors];
    Exponential terms[kVectors];
    for (Index v = 0; v < kVectors; ++v) logs[v] = Logarithm(exp_sum_[v]);
    for (Index v = 0; focal && v < kVectors; ++v) terms[v] = Exponential(picked_[v] - top_[v]);
    for (Index v = 0; v < kVectors; ++v) log_p_[v] = picked_[v] - top_[v] - logs[v].value();
    for (Index v = 0; focal && v < kVectors; ++v) p_[v] = terms[v].value() / exp_sum_[v];
  }

  STAGE void find_scales(const float* upstream, bool per_pixel) {
    const float gamma = shape_.gamma;
    const bool softmax = shape_.softmax;
    for_vectors(length_, [&](Index at, Index count) SEG_LAMBDA {
      const Index v = at / kLanes;
      const Vec outer = per_pixel ? load(upstream + first_pixel_ + at, count) : splat(*upstream);
      scale_[v] = outer * load(weights_ + at) * focal_slope(log_p_[v], p_[v], gamma);
      per_term_[v] = softmax ? scale_[v] / exp_sum_[v] : Vec{};
    });
  }

  struct Gradient {
    IntVec label, counts;
    Vec scale, per_term;

    // The mask also clears the NaNs of an ignored pixel.
    SEG_INLINE Vec of(IntVec c, Vec term) const {
      return Vec(IntVec(term * per_term - Vec(IntVec(scale) & (label == c))) & counts);
    }
  };

  SEG_INLINE Gradient gradient(Index v) const { return {labels_[v], labels_[v] >= 0, scale_[v], per_term_[v]}; }

  STAGE void write_pixels(float* out) {
    const Index classes = shape_.classes;
    const float* const terms = copies_.data();
    float* const packed = packed_.data();
    late_.finish(shape_.softmax ? block_floats() : 0);
    transpose::for_quads(classes, [&](Index first, auto count) SEG_LAMBDA {
      const IntVec c = IntVec{} + int32_t(first);
#pragma GCC unroll 1
      for (Index v = 0; v < kVectors; ++v) {
        const Gradient pixels = gradient(v);
        Vec planes[4]{};
        UNROLLED(i, count) planes[i] = pixels.of(c + i, load(terms + (first + i) * kBlockPixels + v * kLanes));
        transpose::to_pixels(planes, classes, packed + v * kLanes * classes + first);
      }
    });
    late_.hold(out, length_ * classes);
  }

  STAGE void write_rows(float* out) {
    constexpr Index kRun = 4;  // Streaming one cache line to each row in turn takes twice as long as two.
    const Index classes = shape_.classes, area = area_;
    float* const terms = copies_.data();
    const auto write_to = [&](const Writer write, float* to, Index step) SEG_LAMBDA {
      for (Index v = 0; v < kVectors; v += kRun) {
        Gradient pixels[kRun];
        UNROLLED(i, kRun) pixels[i] = gradient(v + i);
        IntVec c{};
        for (Index row = 0; row < classes; ++row, c += 1) {
          UNROLLED(i, kRun) {
            const Index at = (v + i) * kLanes;
            write(to + row * step + at, pixels[i].of(c, load(terms + row * kBlockPixels + at)), kLanes);
          }
        }
      }
    };
    if (length_ == kBlockPixels) return write_to(write_, out, area);
    write_to(Writer(nullptr, 0, 0), terms, kBlockPixels);
    for (Index c = 0; c < classes; ++c) std::copy_n(terms + c * kBlockPixels, length_, out + c * area);
  }

  const LossShape shape_;
  const bool needs_log_p_;
  const Index area_;
  const float* const scores_;
  Labels tile_;
  Scratch copies_, last_pixels_, packed_;
  const Writer write_;
  LateWriter late_;

  // The present block. Beyond its length, lanes hold stale values under ignored labels.
  Index first_pixel_ = 0, first_score_ = 0, length_ = 0, row_step_ = 0;
  const IntVec* labels_ = nullptr;
  const float *weights_ = nullptr, *rows_ = nullptr;
  Vec top_[kVectors]{}, picked_[kVectors]{}, exp_sum_[kVectors]{};  // The sum is of exp(score - top).
  Vec log_p_[kVectors]{}, p_[kVectors]{}, scale_[kVectors]{}, per_term_[kVectors]{};
};

template <bool Backward, class Body>
void for_tiles(const LossShape& shape, const float* scores, const void* target, const float* weight, int threads,
               float* grad, bool losses, Body body) {
  const Index pitch = shape.height * shape.width * (shape.channels_last ? shape.classes : 1);
  const Writer write(grad, score_floats(shape), pitch);
  parallel_for(shape.images * tiles_per_image(shape), score_floats(shape), threads, [&](Index begin, Index end) {
    const auto run = [&](auto pass) {
      for (Index tile = begin; tile < end; ++tile) body(pass, tile);
    };
    shape.channels_last ? run(Pass<true, Backward>(shape, scores, target, weight, write, losses))
                        : run(Pass<false, Backward>(shape, scores, target, weight, write, losses));
  });
}

int32_t add_up(IntVec counts) { return int32_t(sum_lanes(__builtin_convertvector(counts, Vec))); }

}  // namespace

// The pixels that are not ignored. A mean's gradient needs that number before the scores are read.
SEG_EXPORT void seg_count_labels(const LossShape* shape, const void* target, int64_t* count, int threads) {
  const Index area = shape->height * shape->width, tiles = tiles_per_image(*shape);
  std::atomic<int64_t> counted{0};
  parallel_for(shape->images * tiles, shape->images * area, threads, [&](Index begin, Index end) {
    Labels labels(*shape, target, nullptr);
    int64_t own = 0;
    for (Index tile = begin; tile < end; ++tile) {
      const Index start = tile % tiles * kTilePixels;
      labels.read(tile / tiles, start, smaller(kTilePixels, area - start));
      IntVec lanes{};
      for (Index at = 0; at < kTilePixels; at += kLanes) lanes -= *labels.labels(at) != kIgnored;
      own += add_up(lanes);
    }
    counted += own;
  });
  *count = counted;
}

// If `grad` is not null, it receives what seg_loss_backward would give for the one value of `upstream`.
SEG_EXPORT void seg_loss(const LossShape* shape, const float* scores, const void* target, const float* weight,
                         int32_t* bad_label, float* pixel_losses, float* total, int64_t* count, const float* upstream,
                         float* grad, int threads) {
  std::vector<TileSum> sums(shape->images * tiles_per_image(*shape));
  const auto run = [&](auto backward) {
    constexpr bool kBackward = decltype(backward)::value;
    for_tiles<kBackward>(*shape, scores, target, weight, threads, grad, true, [&](auto& pass, Index tile) {
      LaneSums lanes{};
      pass.for_blocks(tile, [&] {
        pass.add_losses(lanes, pixel_losses);
        if constexpr (kBackward) pass.write_gradient(upstream, false, grad);
      });
      sums[tile] = {sum_lanes(lanes.loss), add_up(lanes.counted), add_up(lanes.bad) > 0};
    });
  };
  grad ? run(std::true_type{}) : run(std::false_type{});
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
  for_tiles<true>(*shape, scores, target, weight, threads, grad, false, [&](auto& pass, Index tile) {
    pass.for_blocks(tile, [&] { pass.write_gradient(upstream, per_pixel, grad); });
  });
}

}  // namespace seg
