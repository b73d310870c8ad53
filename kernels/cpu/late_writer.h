// Holds a run of output back, so that it can go out during the next run's arithmetic.
// A loop that does little but store waits for memory, while the loop before it leaves memory idle.
#pragma once

#include "parallel.h"

namespace seg {

class LateWriter {
 public:
  // `held` is the caller's scratch space.
  LateWriter(Writer write, const float* held) : write_(write), held_(held) {}

  // The scratch space now has `length` floats for `to`. The last run must be finished before they are put there.
  SEG_INLINE void hold(float* to, Index length) { to_ = to, length_ = length; }

  // Writes the whole vector at this offset, if the run has one.
  SEG_INLINE void write(Index at) const {
    if (at + kLanes <= length_) write_(to_ + at, load(held_ + at), kLanes);
  }

  // Writes the rest, after write() was offered each vector that starts before `offered`.
  SEG_INLINE void finish(Index offered = 0) {
    for (Index at = smaller(ceil_div(offered, kLanes), length_ / kLanes) * kLanes; at < length_; at += kLanes) {
      const Index count = smaller<Index>(kLanes, length_ - at);
      write_(to_ + at, load(held_ + at, count), count);
    }
    length_ = 0;
  }

 private:
  const Writer write_;
  const float* const held_;
  float* to_ = nullptr;
  Index length_ = 0;
};

}  // namespace seg
