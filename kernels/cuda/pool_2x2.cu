// Pooling with 2×2 windows, stride 2 and no padding, which is what SegNet uses.
// Launched by segcli/backends/cuda/backend.py when the innermost axis is whole 16-byte packs.
//
// pool.cu finds the windows of every pack anew, and at depth 1 moves one element at a time. Here a
// thread takes a patch: some whole windows and all their cells, so it works out one place for all.
#include "common/pool.h"
#include "cuda/device.cuh"

// `planes` maps of height × width × `depth`, as in pool.cu.
struct Halving {
  i64 planes, depth, height, width, pooled_height, pooled_width;
};

// Channels-last: one pack of channels from each of a window's four pixels.
// NCHW: one pack from each of two rows, under half as many windows.
//
// Patches cover the whole map. At an odd edge they lack cells, and in floor mode also their windows.
template <class T, bool kChannelsLast>
struct Patch {
  static constexpr int V = kLanes<T>;
  static constexpr int kWindows = kChannelsLast ? V : V / 2;
  static constexpr int kPacks = kChannelsLast ? 4 : 2;

  // `code` is a cell's place in its window, as in the argmax.
  struct Cells {
    Pack<T, V> packs[kPacks];
    DEVICE T& at(int window, int code) {
      return kChannelsLast ? packs[code].lane[window] : packs[code / 2].lane[2 * window + code % 2];
    }
  };

  // These count packs, which the launcher keeps below 2³¹, since 64-bit arithmetic is slow.
  unsigned first_cell, window_pack, right, down;
  bool has_right, has_lower, has_windows;

  static DEVICE unsigned rows(const Halving& p) { return unsigned(p.height + 1) / 2; }
  static DEVICE unsigned columns(const Halving& p) { return u64(p.width + 1) / (kChannelsLast ? 2 : V); }
  static DEVICE unsigned layers(const Halving& p) { return kChannelsLast ? u64(p.depth) / V : 1; }
  static DEVICE unsigned count(const Halving& p) { return p.planes * rows(p) * columns(p) * layers(p); }

  DEVICE Patch(const Halving& p, unsigned item) {
    const unsigned height = p.height, width = p.width, pooled_height = p.pooled_height;
    const unsigned pooled_columns = kChannelsLast ? p.pooled_width : columns(p);
    const unsigned spot = item / layers(p), line = spot / columns(p), plane = line / rows(p);
    const unsigned layer = item % layers(p), column = spot % columns(p), row = line % rows(p);
    right = layers(p);
    down = kChannelsLast ? width * right : columns(p);
    first_cell = (plane * height + 2 * row) * down + column * (kChannelsLast ? 2 * right : 1) + layer;
    window_pack = ((plane * pooled_height + row) * pooled_columns + column) * layers(p) + layer;
    has_right = !kChannelsLast || 2 * column + 1 < width;
    has_lower = 2 * row + 1 < height;
    has_windows = row < pooled_height && column < pooled_columns;
  }

  static DEVICE bool is_right(int pack) { return kChannelsLast && pack % 2; }
  static DEVICE bool is_lower(int pack) { return pack >= kPacks / 2; }
  DEVICE bool has(int pack) const { return (has_right || !is_right(pack)) && (has_lower || !is_lower(pack)); }
  DEVICE i64 offset(int pack) const {
    return i64(first_cell + is_right(pack) * right + is_lower(pack) * down) * V;
  }
  DEVICE i64 windows() const { return i64(window_pack) * kWindows; }
  DEVICE float share() const { return (has_right ? 0.5f : 1.0f) * (has_lower ? 0.5f : 1.0f); }

  // Missing cells read as `absent`.
  DEVICE Cells read(const T* x, float absent) const {
    Pack<T, V> filler;
    UNROLL for (T& lane : filler.lane) assign(lane, absent);
    Cells cells;
    UNROLL for (int pack = 0; pack < kPacks; ++pack)
      cells.packs[pack] = load_if(has(pack), x + offset(pack), filler);
    return cells;
  }

  // Gives each cell value(window, code).
  template <class Value>
  DEVICE void write(T* x, Value value) const {
    Cells cells;
    UNROLL for (int w = 0; w < kWindows; ++w)
      UNROLL for (int code = 0; code < 4; ++code) cells.at(w, code) = value(w, code);
    UNROLL for (int pack = 0; pack < kPacks; ++pack)
      if (has(pack)) store(x + offset(pack), cells.packs[pack]);
  }

  // From a tensor on the pooled side. Missing windows read as 0.
  template <class Element>
  DEVICE Pack<Element, kWindows> read_windows(const Element* y) const {
    return load_if(has_windows, y + windows(), Pack<Element, kWindows>{});
  }
};

template <class T, bool kChannelsLast>
KERNEL max_pool_2x2(const T* __restrict__ x, T* __restrict__ y, u8* __restrict__ argmax, Halving p,
                    float tolerance) {
  using P = Patch<T, kChannelsLast>;
  FOR_EACH_ITEM(item, P::count(p)) {
    const P patch(p, item);
    if (!patch.has_windows) continue;
    auto cells = patch.read(x, -infinity());  // loses even to -inf, since the first wins a tie
    float best[P::kWindows];
    Pack<u8, P::kWindows> winner;
    UNROLL for (int w = 0; w < P::kWindows; ++w) {
      const auto cell = [&](int code) { return widen(cells.at(w, code)); };
      best[w] = seg::maximum(seg::maximum(cell(0), cell(1)), seg::maximum(cell(2), cell(3)));
      const auto ties = [&](int code) { return seg::ties(cell(code), best[w] - tolerance); };
      const bool first = ties(0), second = ties(1), third = ties(2);  // all at once, to need no branch
      winner.lane[w] = first ? 0 : second ? 1 : third ? 2 : 3;
    }
    store_floats(y + patch.windows(), best);
    store(argmax + patch.windows(), winner);
  }
}

// This and gather_2x2 only move elements, so they convert none to float.
template <class T, bool kChannelsLast>
KERNEL unpool_2x2(const T* __restrict__ y, const u8* __restrict__ argmax, T* __restrict__ x, Halving p) {
  using P = Patch<T, kChannelsLast>;
  FOR_EACH_ITEM(item, P::count(p)) {
    const P patch(p, item);
    const auto value = patch.read_windows(y);
    const auto winner = patch.read_windows(argmax);
    patch.write(x, [&](int w, int code) { return winner.lane[w] == code ? value.lane[w] : T{}; });
  }
}

template <class T, bool kChannelsLast>
KERNEL gather_2x2(const T* __restrict__ x, const u8* __restrict__ argmax, T* __restrict__ y, Halving p) {
  using P = Patch<T, kChannelsLast>;
  FOR_EACH_ITEM(item, P::count(p)) {
    const P patch(p, item);
    if (!patch.has_windows) continue;
    auto cells = patch.read(x, 0.0f);
    const auto winner = patch.read_windows(argmax);
    Pack<T, P::kWindows> picked{};
    UNROLL for (int w = 0; w < P::kWindows; ++w)
      UNROLL for (int code = 0; code < 4; ++code) {
        const T value = cells.at(w, code);  // read first, or `cells` leaves registers
        if (winner.lane[w] == code) picked.lane[w] = value;
      }
    store(y + patch.windows(), picked);
  }
}

template <class T, bool kChannelsLast>
KERNEL avg_pool_2x2(const T* __restrict__ x, T* __restrict__ y, Halving p) {
  using P = Patch<T, kChannelsLast>;
  FOR_EACH_ITEM(item, P::count(p)) {
    const P patch(p, item);
    if (!patch.has_windows) continue;
    auto cells = patch.read(x, 0.0f);
    float mean[P::kWindows];
    UNROLL for (int w = 0; w < P::kWindows; ++w) {
      const auto cell = [&](int code) { return widen(cells.at(w, code)); };
      mean[w] = (cell(0) + cell(1) + cell(2) + cell(3)) * patch.share();
    }
    store_floats(y + patch.windows(), mean);
  }
}

template <class T, bool kChannelsLast>
KERNEL avg_pool_backward_2x2(const T* __restrict__ grad_y, T* __restrict__ grad_x, Halving p) {
  using P = Patch<T, kChannelsLast>;
  FOR_EACH_ITEM(item, P::count(p)) {
    const P patch(p, item);
    auto value = patch.read_windows(grad_y);
    UNROLL for (T& lane : value.lane) assign(lane, widen(lane) * patch.share());
    patch.write(grad_x, [&](int w, int) { return value.lane[w]; });
  }
}
