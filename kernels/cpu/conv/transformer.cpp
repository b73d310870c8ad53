// A transformer block for inference, with its products in 16-bit integers, of which x86 takes two for each float.
//
// Both vectors of every dot product are scaled to one length before they are rounded. By Cauchy–Schwarz no sum
// can then overflow, and about 11 bits of each value survive. All else is float32. A vector holds one feature of
// neighbouring tokens, and a thread takes a panel of tokens through the block while they are in its cache.
#if defined(__AVX2__)

#include <atomic>
#include <cmath>

#include "../vector_math.h"
#include "layer.h"

namespace seg::conv {

struct Affine {
  const float *weight, *bias;
};

// Widths are multiples of 32, and a head's of 4.
struct Block {
  Index sequences, tokens, width, hidden, heads, threads, vnni;
  Affine norm1, qkv, projection, norm2, expand, contract;
  const float *gain1, *gain2;
  float epsilon;
};

namespace {

constexpr int kVectors = 2, kTokens = kVectors * kLanes;
constexpr float kLength = 32000, kShortest = 1e-30f;

// One feature of a panel's tokens.
struct Line {
  Vec part[kVectors];
};

// Value i of a rounded vector shares a 32-bit word with the one half the vector further on.
SEG_INLINE IntVec paired(Vec low, Vec high) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  return IntVec((BitsVec(low + kRounder) & 0xffff) | BitsVec(high + kRounder) << 16);
}

// Adds the products of both halves of each word. VNNI does that in one instruction, with the same result.
// It is written out, so that one build serves processors with and without it.
template <bool Vnni> SEG_INLINE IntVec add_products(IntVec sum, IntVec a, IntVec b) {
#if defined(__AVX512F__)
  if (!Vnni) return sum + IntVec(_mm512_madd_epi16(__m512i(a), __m512i(b)));
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif __GNUC__ >= 12 || __clang_major__ >= 14  // Older assemblers lack the 256-bit form.
  if (!Vnni) return sum + IntVec(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
  sum += IntVec(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#endif
  return sum;
}

// Left to itself, the compiler fuses this in some copies of a loop and not in others.
SEG_INLINE Vec multiply_add(Vec a, float b, float c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, splat(b), splat(c));
#else
  return _mm256_fmadd_ps(a, splat(b), splat(c));
#endif
}

SEG_INLINE Vec root(Vec x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
}

// Rounded rows. `units` holds the worth of 1 in each.
struct Rows {
  std::int32_t* words;
  float* units;
  Index row_step, word_step;

  Rows from(Index row) const { return {words + row * row_step, units + row, row_step, word_step}; }
};

void round_rows(const float* matrix, Range rows, const Rows to) {
  const Index half = to.row_step;
  for (Index row = rows.begin; row < rows.end; ++row) {
    const float* values = matrix + 2 * row * half;
    Vec low{}, high{};
    for (Index at = 0; at < half; at += kLanes) {
      prefetch(values + 2 * at, 4096);
      low += load(values + at) * load(values + at);
      high += load(values + half + at) * load(values + half + at);
    }
    const float factor = 1 / (to.units[row] = std::sqrt(sum_lanes(low + high)) / kLength + kShortest);
    for (Index at = 0; at < half; at += kLanes) {
      const IntVec words = paired(load(values + at) * factor, load(values + half + at) * factor);
      std::memcpy(to.words + row * half + at, &words, sizeof words);
    }
  }
}

// Rounds each token's vector into `count` / 2 lines of words, followed by a line of units.
void round_tokens(const Line* lines, Index count, Line* to) {
  const Index half = count / 2;
  for (int v = 0; v < kVectors; ++v) {
    Vec low{}, high{};
    for (Index at = 0; at < half; ++at) {
      low += lines[at].part[v] * lines[at].part[v];
      high += lines[half + at].part[v] * lines[half + at].part[v];
    }
    const Vec factor = 1 / (to[half].part[v] = root(low + high) / kLength + kShortest);
    for (Index at = 0; at < half; ++at) {
      const IntVec words = paired(lines[at].part[v] * factor, lines[half + at].part[v] * factor);
      std::memcpy(&to[at].part[v], &words, sizeof words);
    }
  }
}

// result (rows × tokens) = a (rows × depth) · b (depth × tokens), plus a bias for each row if there is one.
template <bool Vnni, int kRows>
__attribute__((noinline)) void multiply_rows(const Rows a, Index rows, Index depth, const Line* b, const float* bias,
                                             Line* result) {
  const Line* units = b + depth / 2;
  for (Index first = 0; first < rows; first += kRows) {
    IntVec sums[kRows][kVectors] = {};
    const std::int32_t* words = a.words + first * a.row_step;
    const char* next = reinterpret_cast<const char*>(words);
    _Pragma("GCC unroll 2") for (const Line* line = b; line < units; ++line, words += a.word_step) {
      prefetch(next + (line - b) * 4 * kRows, 4 * kRows * a.row_step);
      CONV_UNROLL for (int row = 0; row < kRows; ++row) {
        const IntVec factor = IntVec{} + words[row * a.row_step];
        CONV_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[row][v] = add_products<Vnni>(sums[row][v], factor, IntVec(line->part[v]));
        }
      }
    }
    CONV_UNROLL for (int row = 0; row < kRows; ++row) {
      CONV_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Vec sum = __builtin_convertvector(sums[row][v], Vec) * units->part[v];
        result[first + row].part[v] = multiply_add(sum, a.units[first + row], bias ? bias[first + row] : 0);
      }
    }
  }
}

void layer_norm(const Line* lines, Index count, const Affine affine, float epsilon, Line* to) {
  for (int v = 0; v < kVectors; ++v) {
    Vec sum{}, square{};
    for (Index at = 0; at < count; ++at) sum += lines[at].part[v];
    const Vec mean = sum / float(count);
    for (Index at = 0; at < count; ++at) square += (lines[at].part[v] - mean) * (lines[at].part[v] - mean);
    const Vec scale = 1 / root(square / float(count) + epsilon);
    for (Index at = 0; at < count; ++at) {
      to[at].part[v] = (lines[at].part[v] - mean) * scale * affine.weight[at] + affine.bias[at];
    }
  }
}

// The normal distribution's tail is Abramowitz and Stegun's 7.1.26.
void gelu(Line* lines, Index count) {
  for (Line* line = lines; line < lines + count; ++line) {
    Line bell;
    for (int v = 0; v < kVectors; ++v) bell.part[v] = -0.5f * line->part[v] * line->part[v];
    exponentiate(bell.part);
    for (int v = 0; v < kVectors; ++v) {
      const Vec x = line->part[v], t = 1 / (1 + 0.23164189f * magnitude(x));
      Vec series = splat(1.061405429f);
      for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = series * t + term;
      const Vec tail = 0.5f * series * t * bell.part[v];
      line->part[v] = x * (x < 0 ? tail : 1 - tail);
    }
  }
}

// Leaves the exponentials in `scores`, and returns what they are to be multiplied by.
Line softmax(Line* scores, Index count, float scale) {
  Line top = scores[0], sum{};
  for (Index at = 1; at < count; ++at) {
    for (int v = 0; v < kVectors; ++v) top.part[v] = larger(top.part[v], scores[at].part[v]);
  }
  for (Index at = 0; at < count; ++at) {
    Line line;
    // The floor keeps squares clear of denormals, and rounds to zero anyway.
    for (int v = 0; v < kVectors; ++v) line.part[v] = larger(splat(-30), (scores[at].part[v] - top.part[v]) * scale);
    exponentiate(line.part);
    for (int v = 0; v < kVectors; ++v) sum.part[v] += line.part[v];
    scores[at] = line;
  }
  for (Vec& part : sum.part) part = 1 / part;
  return sum;
}

class Pass {
 public:
  Pass(const Block& block, const float* input, float* output)
      : block_(block),
        input_(input),
        output_(output),
        width_(block.width),
        head_(block.width / block.heads),
        padded_(round_up(block.tokens, 32)),
        panels_(padded_ / kTokens),
        longest_(std::max({3 * width_, block.hidden, padded_})) {}

  Index workspace_floats() const { return lay_out(nullptr, block_.threads).end; }

  void run(float* workspace) const {
    const Team all = Team::everyone();
    const Space space = lay_out(workspace, all.member);
    round_rows(block_.qkv.weight, all.share(3 * width_), space.qkv);
    round_rows(block_.projection.weight, all.share(width_), space.projection);
    round_rows(block_.expand.weight, all.share(block_.hidden), space.expand);
    round_rows(block_.contract.weight, all.share(width_), space.contract);
    all.wait();
    const Index panels = block_.sequences * panels_;
    for (Index panel; (panel = started_++) < panels;) start(panel, space);
    all.wait();
    round_rows(space.values, all.share(block_.sequences * width_), space.rounded_values);
    all.wait();
    for (Index panel; (panel = finished_++) < panels;) finish(panel, space);
  }

 private:
  struct Space {
    Rows qkv, projection, expand, contract, rounded_values;
    float* values;                            // sequences × features × tokens
    Line* heads;                              // the rounded queries, then keys, of each panel
    Line *residual, *mixed, *lines, *rounded;  // one thread's own
    Index end;
  };

  Space lay_out(float* workspace, Index thread) const {
    Space space{};
    const auto floats = [&](Index count) {
      const Index first = std::exchange(space.end, space.end + round_up(count, 16));
      return workspace ? workspace + first : nullptr;
    };
    const auto rows = [&](Index count, Index depth) {
      return Rows{reinterpret_cast<std::int32_t*>(floats(count * depth / 2)), floats(count), depth / 2, 1};
    };
    const auto lines = [&](Index count) { return reinterpret_cast<Line*>(floats(count * kTokens)); };
    space.qkv = rows(3 * width_, width_);
    space.projection = rows(width_, width_);
    space.expand = rows(block_.hidden, width_);
    space.contract = rows(width_, block_.hidden);
    space.rounded_values = rows(block_.sequences * width_, padded_);
    space.values = floats(block_.sequences * width_ * padded_);
    space.heads = lines(head_at(block_.sequences * panels_, 0));
    for (Index earlier = 0; earlier <= std::min(thread, block_.threads - 1); ++earlier) {
      space.residual = lines(width_), space.mixed = lines(width_);
      space.lines = lines(longest_), space.rounded = lines(longest_ / 2 + 1);
    }
    return space;
  }

  Index head_at(Index panel, Index head) const { return (2 * panel * block_.heads + head) * (head_ / 2 + 1); }

  // Calls visit(offset in the sequences, tokens, first feature, part of a line) for blocks of 4 features.
  template <class Visit>
  SEG_INLINE void each_quad(Index panel, Visit visit) const {
    for (int v = 0; v < kVectors; ++v) {
      const Index token = std::min(panel % panels_ * kTokens + v * kLanes, block_.tokens);
      const Index offset = (panel / panels_ * block_.tokens + token) * width_;
      for (Index feature = 0; feature < width_; feature += 4) {
        visit(offset + feature, std::min<Index>(kLanes, block_.tokens - token), feature, v);
      }
    }
  }

  void read(Index panel, Line* to) const {
    each_quad(panel, [&](Index offset, Index tokens, Index feature, int v) CONV_LAMBDA {
      Vec quad[4];
      read_runs(input_ + offset, width_, tokens, 4, quad);
      for (int at = 0; at < 4; ++at) to[feature + at].part[v] = quad[at];
    });
  }

  void multiply(const Rows a, Index rows, Index depth, const Line* b, const float* bias, Line* result) const {
    if (!block_.vnni) return multiply_rows<false, 4>(a, rows, depth, b, bias, result);
    // Each sum now waits for a product, so more must be under way. Only AVX-512 has the registers.
    if (kLanes == 16 && rows % 8 == 0) return multiply_rows<true, kLanes / 2>(a, rows, depth, b, bias, result);
    multiply_rows<true, 4>(a, rows, depth, b, bias, result);
  }

  void linear(const Line* from, Index depth, Rows weights, const Affine& layer, Index count, const Space& space) const {
    round_tokens(from, depth, space.rounded);
    multiply(weights, count, depth, space.rounded, layer.bias, space.lines);
  }

  void start(Index panel, const Space& space) const {
    read(panel, space.residual);
    layer_norm(space.residual, width_, block_.norm1, block_.epsilon, space.mixed);
    linear(space.mixed, width_, space.qkv, block_.qkv, 3 * width_, space);
    for (Index head = 0; head < 2 * block_.heads; ++head) {
      round_tokens(space.lines + head * head_, head_, space.heads + head_at(panel, head));
    }
    float* values = space.values + panel / panels_ * width_ * padded_ + panel % panels_ * kTokens;
    for (Index feature = 0; feature < width_; ++feature) {
      std::memcpy(values + feature * padded_, space.lines + 2 * width_ + feature, sizeof(Line));
    }
  }

  void attend(Index panel, Index head, const Space& space) const {
    const Index sequence = panel / panels_;
    for (Index other = 0; other < panels_; ++other) {
      Line* keys = space.heads + head_at(sequence * panels_ + other, block_.heads + head);
      const Rows rows{reinterpret_cast<std::int32_t*>(keys), reinterpret_cast<float*>(keys + head_ / 2), 1, kTokens};
      multiply(rows, kTokens, head_, space.heads + head_at(panel, head), nullptr, space.lines + other * kTokens);
    }
    const Line factor = softmax(space.lines, block_.tokens, 1 / std::sqrt(float(head_)));
    std::fill(space.lines + block_.tokens, space.lines + padded_, Line{});
    round_tokens(space.lines, padded_, space.rounded);
    for (int v = 0; v < kVectors; ++v) space.rounded[padded_ / 2].part[v] *= factor.part[v];
    multiply(space.rounded_values.from(sequence * width_ + head * head_), head_, padded_, space.rounded, nullptr,
             space.mixed + head * head_);
  }

  void finish(Index panel, const Space& space) const {
    const auto add = [&](const float* gain) {
      for (Index at = 0; at < width_; ++at) {
        for (int v = 0; v < kVectors; ++v) space.residual[at].part[v] += gain[at] * space.lines[at].part[v];
      }
    };
    for (Index head = 0; head < block_.heads; ++head) attend(panel, head, space);
    read(panel, space.residual);
    linear(space.mixed, width_, space.projection, block_.projection, width_, space);
    add(block_.gain1);
    layer_norm(space.residual, width_, block_.norm2, block_.epsilon, space.mixed);
    linear(space.mixed, width_, space.expand, block_.expand, block_.hidden, space);
    gelu(space.lines, block_.hidden);
    linear(space.lines, block_.hidden, space.contract, block_.contract, width_, space);
    add(block_.gain2);
    each_quad(panel, [&](Index offset, Index tokens, Index feature, int v) CONV_LAMBDA {
      Vec quad[4];
      for (int at = 0; at < 4; ++at) quad[at] = space.residual[feature + at].part[v];
      write_runs(quad, width_, tokens, 4, output_ + offset);
    });
  }

  const Block block_;
  const float* input_;
  float* output_;
  const Index width_, head_, padded_, panels_, longest_;
  mutable std::atomic<Index> started_{0}, finished_{0};  // Threads take the panels as they come free.
};

}  // namespace

SEG_EXPORT Index segcli_transformer_block(const Block* block, const float* input, float* output, float* workspace) {
  return launch(Pass(*block, input, output), block->threads, workspace);
}

}  // namespace seg::conv

#endif
