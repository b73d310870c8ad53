// Threads, scratch space and output stores for memory-bound kernels.
#pragma once

#include <vector>

#include "simd.h"
#include "threads.h"

namespace seg {

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// Gives each thread one run body(begin, end) of the items, which cover `floats` values in all.
// An item's result must not depend on the split, so that the thread count changes nothing.
template <class Body> void parallel_for(Index items, Index floats, int threads, Body body) {
  constexpr Index kWorthThreads = 1 << 15;
  in_parallel(items > 1 && floats >= kWorthThreads ? threads : 1, [&] {
    const Share own = Team::everyone().share(items);
    if (own.size() > 0) body(own.begin, own.end);
    stream_fence();
  });
}

// An output too large for the cache is written around it, which saves reading each line first.
// `pitch` is a number of floats that every run of stores starts on a multiple of.
struct Writer {
  bool streams;

  Writer(const float* output, Index floats, Index pitch)
      : streams(floats >= (4 << 20) && pitch % 16 == 0 && uintptr_t(output) % 64 == 0) {}

  SEG_INLINE void operator()(float* to, Vec v, Index count) const {
    streams && count == kLanes ? stream(to, v) : store(to, v, count);
  }
};

// Zeroed floats that start on a vector boundary.
class Scratch {
 public:
  explicit Scratch(Index floats) : vectors_(ceil_div(floats, kLanes)) {}
  float* data() { return reinterpret_cast<float*>(vectors_.data()); }

 private:
  std::vector<Vec> vectors_;
};

// Calls body(offset, count) on each vector of a run. The full ones get a constant count.
template <class Body> SEG_INLINE void for_vectors(Index length, Body body) {
  Index at = 0;
  for (; at + kLanes <= length; at += kLanes) body(at, kLanes);
  if (at < length) body(at, length - at);
}

// Asks for the line `floats` further on, which need not be inside the tensor.
SEG_INLINE void prefetch(const float* from, Index floats) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(from) + floats * sizeof(float)));
}

}  // namespace seg

#define SEG_LAMBDA __attribute__((always_inline))
