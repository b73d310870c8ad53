// Pooling over any window. Launched by segcli/backends/cuda/backend.py.
//
// A tensor is `planes` maps of rows × columns × `depth`: N maps of depth C when channels-last,
// and N·C maps of depth 1 otherwise. A thread makes V neighbours along the depth, of the tensor
// that it writes. So every output has one writer, which needs no atomics and repeats exactly.
#include "common/pool.h"
#include "cuda/device.cuh"

struct Pooling {
  i64 planes, depth;
  seg::PoolAxis rows, columns;

  DEVICE i64 cell_count() const { return planes * rows.size * columns.size * depth; }
  DEVICE i64 window_count() const { return planes * rows.pooled * columns.pooled * depth; }
};

struct Place {
  i64 plane, row, column, channel;
};

DEVICE Place locate(i64 offset, i64 height, i64 width, i64 depth) {
  const i64 pixel = offset / depth, line = pixel / width, plane = line / height;
  return {plane, line - plane * height, pixel - line * width, offset - pixel * depth};
}

DEVICE Place window_at(const Pooling& p, i64 offset) {
  return locate(offset, p.rows.pooled, p.columns.pooled, p.depth);
}

DEVICE Place cell_at(const Pooling& p, i64 offset) {
  return locate(offset, p.rows.size, p.columns.size, p.depth);
}

DEVICE i64 cell_offset(const Pooling& p, const Place& at, i64 row, i64 column) {
  return ((at.plane * p.rows.size + row) * p.columns.size + column) * p.depth + at.channel;
}

// Calls visit(cell's offset, its argmax code) for a window's real cells, in row-major order.
template <class Visit>
DEVICE void for_cells_of(const Pooling& p, const Place& window, Visit visit) {
  const seg::Range rows = p.rows.cells(window.row), columns = p.columns.cells(window.column);
  const i64 top = p.rows.origin(window.row), left = p.columns.origin(window.column);
  ROLLED for (i64 row = rows.begin; row < rows.end; ++row)
    ROLLED for (i64 column = columns.begin; column < columns.end; ++column)
      visit(cell_offset(p, window, row, column), int((row - top) * p.columns.kernel + column - left));
}

// Calls visit(window's offset, the cell's code in it, its area) for the windows that hold a cell.
template <class Visit>
DEVICE void for_windows_of(const Pooling& p, const Place& cell, Visit visit) {
  const seg::Range rows = p.rows.windows(cell.row), columns = p.columns.windows(cell.column);
  ROLLED for (i64 row = rows.begin; row < rows.end; ++row)
    ROLLED for (i64 column = columns.begin; column < columns.end; ++column) {
      const i64 window = (cell.plane * p.rows.pooled + row) * p.columns.pooled + column;
      const i64 down = cell.row - p.rows.origin(row), across = cell.column - p.columns.origin(column);
      visit(window * p.depth + cell.channel, int(down * p.columns.kernel + across),
            float(p.rows.extent(row) * p.columns.extent(column)));
    }
}

// Ties are judged against the final maximum, so the window is read twice, the second time from cache.
template <class T, int V>
KERNEL max_pool(const T* __restrict__ x, T* __restrict__ y, u8* __restrict__ argmax, Pooling p,
                float tolerance) {
  FOR_EACH_ITEM(item, p.window_count() / V) {
    const Place window = window_at(p, item * V);
    float best[V], value[V];
    int first_tie[V];
    UNROLL for (int v = 0; v < V; ++v) best[v] = -infinity(), first_tie[v] = 255;
    for_cells_of(p, window, [&](i64 cell, int) {
      load_floats(value, x + cell);
      UNROLL for (int v = 0; v < V; ++v) best[v] = seg::maximum(best[v], value[v]);
    });
    for_cells_of(p, window, [&](i64 cell, int code) {
      load_floats(value, x + cell);
      UNROLL for (int v = 0; v < V; ++v)
        if (seg::ties(value[v], best[v] - tolerance)) first_tie[v] = seg::smaller(first_tie[v], code);
    });
    Pack<u8, V> winner;
    UNROLL for (int v = 0; v < V; ++v) winner.lane[v] = first_tie[v];
    store_floats(y + item * V, best);
    store(argmax + item * V, winner);
  }
}

// Each cell asks its windows whether they chose it, so the zeros are written in the same pass.
template <class T, int V>
KERNEL unpool(const T* __restrict__ y, const u8* __restrict__ argmax, T* __restrict__ x, Pooling p) {
  FOR_EACH_ITEM(item, p.cell_count() / V) {
    float sum[V] = {};
    for_windows_of(p, cell_at(p, item * V), [&](i64 window, int code, float) {
      float value[V];
      load_floats(value, y + window);
      const Pack<u8, V> winner = load<V>(argmax + window);
      UNROLL for (int v = 0; v < V; ++v) sum[v] += winner.lane[v] == code ? value[v] : 0.0f;
    });
    store_floats(x + item * V, sum);
  }
}

// Lanes name different cells, so whole packs are read and sifted. No byte becomes an address.
template <class T, int V>
KERNEL gather(const T* __restrict__ x, const u8* __restrict__ argmax, T* __restrict__ y, Pooling p) {
  FOR_EACH_ITEM(item, p.window_count() / V) {
    const Pack<u8, V> winner = load<V>(argmax + item * V);
    float picked[V] = {};
    for_cells_of(p, window_at(p, item * V), [&](i64 cell, int code) {
      float value[V];
      load_floats(value, x + cell);
      UNROLL for (int v = 0; v < V; ++v) picked[v] = winner.lane[v] == code ? value[v] : picked[v];
    });
    store_floats(y + item * V, picked);
  }
}

template <class T, int V>
KERNEL avg_pool(const T* __restrict__ x, T* __restrict__ y, Pooling p) {
  FOR_EACH_ITEM(item, p.window_count() / V) {
    const Place window = window_at(p, item * V);
    float sum[V] = {};
    for_cells_of(p, window, [&](i64 cell, int) {
      float value[V];
      load_floats(value, x + cell);
      UNROLL for (int v = 0; v < V; ++v) sum[v] += value[v];
    });
    const float share = 1.0f / float(p.rows.extent(window.row) * p.columns.extent(window.column));
    UNROLL for (int v = 0; v < V; ++v) sum[v] *= share;
    store_floats(y + item * V, sum);
  }
}

template <class T, int V>
KERNEL avg_pool_backward(const T* __restrict__ grad_y, T* __restrict__ grad_x, Pooling p) {
  FOR_EACH_ITEM(item, p.cell_count() / V) {
    float sum[V] = {};
    for_windows_of(p, cell_at(p, item * V), [&](i64 window, int, float area) {
      float value[V];
      load_floats(value, grad_y + window);
      const float share = 1.0f / area;
      UNROLL for (int v = 0; v < V; ++v) sum[v] += value[v] * share;
    });
    store_floats(grad_x + item * V, sum);
  }
}
