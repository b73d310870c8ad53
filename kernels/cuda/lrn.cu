// Cross-channel LRN. Launched by segcli/backends/cuda/backend.py. Nothing is saved for the
// backward pass: recomputing a window from cache costs less than a map's round trip to memory.
#include "common/lrn.h"
#include "cuda/device.cuh"

// Channels lie `stride` elements apart: H·W in NCHW, and 1 when channels-last.
struct Channels {
  i64 elements, count, stride, window;
};

// Calls visit(distance in channels) for the real channels from `before` below to `after` above.
template <class Visit>
DEVICE void for_neighbours(int channel, int count, int before, int after, Visit visit) {
  const int last = seg::smaller(after, count - 1 - channel);
  ROLLED for (int step = -seg::smaller(before, channel); step <= last; ++step) visit(step);
}

// `x` points at V neighbouring pixels of `channel`, in global or in shared memory.
template <class T, int V>
DEVICE void window_base(float (&base)[V], const T* x, int channel, const Channels& c, const seg::Lrn& lrn) {
  float squares[V] = {};
  for_neighbours(channel, c.count, lrn.before(), lrn.after(), [&](int step) {
    float value[V];
    load_floats(value, x + step * c.stride);
    UNROLL for (int v = 0; v < V; ++v) squares[v] += value[v] * value[v];
  });
  UNROLL for (int v = 0; v < V; ++v) base[v] = lrn.base(squares[v]);
}

template <int V, class T>
DEVICE void normalize(const T* x, T* y, int channel, const Channels& c, const seg::Lrn& lrn) {
  float base[V], value[V];
  window_base(base, x, channel, c, lrn);
  load_floats(value, x);
  UNROLL for (int v = 0; v < V; ++v) value[v] *= lrn.factor(base[v]);
  store_floats(y, value);
}

// A thread makes V pixels of one channel.
template <class T, int V>
KERNEL lrn(const T* __restrict__ x, T* __restrict__ y, Channels c, float alpha, float beta, float k) {
  const seg::Lrn lrn{int(c.window), alpha, beta, k};
  FOR_EACH_ITEM(item, c.elements / V) {
    const i64 at = item * V;
    normalize<V>(x + at, y + at, at / c.stride % c.count, c, lrn);
  }
}

template <class T, int V>
KERNEL lrn_backward(const T* __restrict__ grad_y, const T* __restrict__ x, T* __restrict__ grad_x,
                    Channels c, float alpha, float beta, float k) {
  const seg::Lrn lrn{int(c.window), alpha, beta, k};
  FOR_EACH_ITEM(item, c.elements / V) {
    const i64 at = item * V;
    const int channel = at / c.stride % c.count;
    float own[V] = {}, cross[V] = {}, value[V];
    // The windows that hold this channel are those of the mirrored window's channels.
    for_neighbours(channel, c.count, lrn.after(), lrn.before(), [&](int step) {
      const i64 other = at + step * c.stride;
      float base[V], grad[V];
      window_base(base, x + other, channel + step, c, lrn);
      load_floats(value, x + other);
      load_floats(grad, grad_y + other);
      UNROLL for (int v = 0; v < V; ++v) {
        const float direct = grad[v] * lrn.factor(base[v]);
        cross[v] += lrn.cross(direct, value[v], base[v]);
        if (step == 0) own[v] = direct;
      }
    });
    load_floats(value, x + at);
    UNROLL for (int v = 0; v < V; ++v) value[v] = lrn.gradient(own[v], value[v], cross[v]);
    store_floats(grad_x + at, value);
  }
}

// Channels-last, a pixel is seldom a whole number of packs (an image has three channels). So a
// block moves `tile` elements, whole pixels, through shared memory, and works on them there.
template <class T>
KERNEL lrn_tiled(const T* __restrict__ x, T* __restrict__ y, Channels c, float alpha, float beta, float k,
                 i64 tile) {
  const seg::Lrn lrn{int(c.window), alpha, beta, k};
  T* const in = reinterpret_cast<T*>(shared_memory);
  T* const out = in + tile;
  FOR_EACH_TILE(first, c.elements, tile) {
    const int count = seg::smaller(tile, c.elements - first);
    block_copy(in, x + first, count);
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += kThreads)
      normalize<1>(in + i, out + i, i % int(c.count), c, lrn);
    __syncthreads();
    block_copy(y + first, out, count);
  }
}

template <class T>
KERNEL lrn_backward_tiled(const T* __restrict__ grad_y, const T* __restrict__ x, T* __restrict__ grad_x,
                          Channels c, float alpha, float beta, float k, i64 tile) {
  const seg::Lrn lrn{int(c.window), alpha, beta, k};
  float* const direct = reinterpret_cast<float*>(shared_memory);
  float* const cross = direct + tile;
  T* const in = reinterpret_cast<T*>(cross + tile);
  T* const grad = in + tile;
  FOR_EACH_TILE(first, c.elements, tile) {
    const int count = seg::smaller(tile, c.elements - first);
    block_copy(in, x + first, count);
    block_copy(grad, grad_y + first, count);
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += kThreads) {
      float base[1];
      window_base(base, in + i, i % int(c.count), c, lrn);
      direct[i] = widen(grad[i]) * lrn.factor(base[0]);
      cross[i] = lrn.cross(direct[i], widen(in[i]), base[0]);
    }
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += kThreads) {
      float sum = 0.0f;
      for_neighbours(i % int(c.count), c.count, lrn.after(), lrn.before(),
                     [&](int step) { sum += cross[i + step]; });
      assign(grad[i], lrn.gradient(direct[i], widen(in[i]), sum));
    }
    __syncthreads();
    block_copy(grad_x + first, grad, count);
    __syncthreads();  // the next tile overwrites `grad`
  }
}
