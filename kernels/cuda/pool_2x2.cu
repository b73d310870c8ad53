// Pooling of NCHW tensors with 2×2 windows, stride 2 and no padding, which is what SegNet uses.
// Launched by segcli/backends/cuda/backend.py when rows are whole 16-byte packs.
//
// At depth 1, pool.cu could only move one element at a time. Here a thread takes a strip: 16 bytes
// from each of two rows, and the half as many windows that cover them.
#include "common/pool.h"
#include "cuda/device.cuh"

// An odd height leaves one row over. It has windows in ceil mode only.
struct Halving {
  i64 planes, height, width, pooled_height;
};

struct Strip {
  i64 upper, lower, windows;  // offsets
  bool has_lower;
  DEVICE float share() const { return has_lower ? 0.25f : 0.5f; }
};

template <int V>
DEVICE i64 strip_count(const Halving& p) {
  return p.planes * p.pooled_height * (p.width / V);
}

template <int V>
DEVICE Strip strip_at(const Halving& p, i64 item) {
  const i64 line = item / (p.width / V), plane = line / p.pooled_height;
  const i64 row = 2 * (line - plane * p.pooled_height), column = item * V - line * p.width;
  const i64 upper = (plane * p.height + row) * p.width + column;
  return {upper, upper + p.width, item * (V / 2), row + 1 < p.height};
}

// cells[row][2 * w + column] belongs to window w. A missing lower row reads as `absent`.
template <class T, int V>
DEVICE void load_strip(float (&cells)[2][V], const T* x, const Strip& strip, float absent) {
  load_floats(cells[0], x + strip.upper);
  UNROLL for (int v = 0; v < V; ++v) cells[1][v] = absent;
  if (strip.has_lower) load_floats(cells[1], x + strip.lower);
}

// Writes value(window, code) to each cell of the strip, and 0 to the row left over below it, if any.
template <class T, class Value>
DEVICE void store_strip(T* x, const Halving& p, const Strip& strip, Value value) {
  constexpr int V = kLanes<T>;
  float cells[2][V];
  UNROLL for (int v = 0; v < V; ++v) {
    cells[0][v] = value(v / 2, v % 2);
    cells[1][v] = value(v / 2, 2 + v % 2);
  }
  store_floats(x + strip.upper, cells[0]);
  if (strip.has_lower) store_floats(x + strip.lower, cells[1]);
  if (p.height > 2 * p.pooled_height && strip.upper / p.width % p.height == p.height - 3)
    store(x + strip.lower + p.width, Pack<T, V>{});
}

template <class T>
KERNEL max_pool_2x2(const T* __restrict__ x, T* __restrict__ y, u8* __restrict__ argmax, Halving p,
                    float tolerance) {
  constexpr int V = kLanes<T>;
  FOR_EACH_ITEM(item, strip_count<V>(p)) {
    const Strip strip = strip_at<V>(p, item);
    float cells[2][V], best[V / 2];
    load_strip(cells, x, strip, -infinity());  // loses even to -inf, since the first wins a tie
    Pack<u8, V / 2> winner;
    UNROLL for (int w = 0; w < V / 2; ++w) {
      const float *upper = cells[0] + 2 * w, *lower = cells[1] + 2 * w;
      best[w] = seg::maximum(seg::maximum(upper[0], upper[1]), seg::maximum(lower[0], lower[1]));
      const auto ties = [&](float value) { return seg::ties(value, best[w] - tolerance); };
      winner.lane[w] = ties(upper[0]) ? 0 : ties(upper[1]) ? 1 : ties(lower[0]) ? 2 : 3;
    }
    store_floats(y + strip.windows, best);
    store(argmax + strip.windows, winner);
  }
}

template <class T>
KERNEL unpool_2x2(const T* __restrict__ y, const u8* __restrict__ argmax, T* __restrict__ x, Halving p) {
  constexpr int V = kLanes<T>;
  FOR_EACH_ITEM(item, strip_count<V>(p)) {
    const Strip strip = strip_at<V>(p, item);
    float value[V / 2];
    load_floats(value, y + strip.windows);
    const Pack<u8, V / 2> winner = load<V / 2>(argmax + strip.windows);
    store_strip(x, p, strip, [&](int w, int code) { return winner.lane[w] == code ? value[w] : 0.0f; });
  }
}

template <class T>
KERNEL gather_2x2(const T* __restrict__ x, const u8* __restrict__ argmax, T* __restrict__ y, Halving p) {
  constexpr int V = kLanes<T>;
  FOR_EACH_ITEM(item, strip_count<V>(p)) {
    const Strip strip = strip_at<V>(p, item);
    float cells[2][V], picked[V / 2] = {};
    load_strip(cells, x, strip, 0.0f);
    const Pack<u8, V / 2> winner = load<V / 2>(argmax + strip.windows);
    UNROLL for (int w = 0; w < V / 2; ++w)
      UNROLL for (int code = 0; code < 4; ++code) {
        const float value = cells[code / 2][2 * w + code % 2];  // read first, or `cells` leaves registers
        if (winner.lane[w] == code) picked[w] = value;
      }
    store_floats(y + strip.windows, picked);
  }
}

template <class T>
KERNEL avg_pool_2x2(const T* __restrict__ x, T* __restrict__ y, Halving p) {
  constexpr int V = kLanes<T>;
  FOR_EACH_ITEM(item, strip_count<V>(p)) {
    const Strip strip = strip_at<V>(p, item);
    float cells[2][V], mean[V / 2];
    load_strip(cells, x, strip, 0.0f);
    UNROLL for (int v = 0; v < V; v += 2)
      mean[v / 2] = (cells[0][v] + cells[0][v + 1] + cells[1][v] + cells[1][v + 1]) * strip.share();
    store_floats(y + strip.windows, mean);
  }
}

template <class T>
KERNEL avg_pool_backward_2x2(const T* __restrict__ grad_y, T* __restrict__ grad_x, Halving p) {
  constexpr int V = kLanes<T>;
  FOR_EACH_ITEM(item, strip_count<V>(p)) {
    const Strip strip = strip_at<V>(p, item);
    float value[V / 2];
    load_floats(value, grad_y + strip.windows);
    store_strip(grad_x, p, strip, [&](int w, int) { return value[w] * strip.share(); });
  }
}
