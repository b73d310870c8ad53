// Local response normalisation:
//   y[c]  = x[c] * factor(base(sum of x[j]^2 for j in [c - before, c + after]))
//   dx[c] = gradient(g[c] * factor[c], x[c], sum of cross[j] for j in [c - after, c + before])
// Sum each window afresh: a sliding sum cancels badly after one huge channel.
#pragma once

#include "scalar.h"

namespace seg {

struct Lrn {
  int size;
  float alpha, beta, k;

  SEG_INLINE int before() const { return size / 2; }
  SEG_INLINE int after() const { return (size - 1) / 2; }

  template <class Real> SEG_INLINE Real base(Real sum_of_squares) const {
    return k + alpha / size * sum_of_squares;
  }

  // base ^ -beta
  template <class Real> SEG_INLINE Real factor(Real base) const {
    return beta == 0.75f ? to_minus_three_quarters(base) : exp_of(-beta * log_of(base));
  }

  // What a channel passes back to each channel of its window. `direct` is g * factor.
  template <class Real> SEG_INLINE Real cross(Real direct, Real x, Real base) const {
    return direct * x / base;
  }

  template <class Real> SEG_INLINE Real gradient(Real direct, Real x, Real cross_sum) const {
    return direct - 2.0f * alpha * beta / size * x * cross_sum;
  }
};

}  // namespace seg
