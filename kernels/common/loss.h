// Focal loss as a function of log_p, the label's log-probability. Gamma 0 gives NLL.
// Callers multiply both results by alpha and the class weight.
#pragma once

#include "scalar.h"

namespace seg {

// The target position, along one axis, whose label an output position takes.
SEG_INLINE Index label_position(Index output, Index start, Index step, Index per) {
  return start + (per == 1 ? output * step : output * step / per);
}

// miss ^ gamma, for miss = 1 - p and gamma > 0.
template <class Real> SEG_INLINE Real focal_factor(Real miss, float gamma) {
  if (gamma == 2.0f) return miss * miss;
  return miss <= 0.0f ? Real{} : exp_of(gamma * log_of(miss));
}

template <class Real> SEG_INLINE Real focal_loss(Real log_p, Real p, float gamma) {
  if (gamma == 0.0f) return -log_p;
  return -focal_factor<Real>(1.0f - p, gamma) * log_p;
}

// dloss/dlogit[c] = focal_slope * (p[c] - [c == label])
template <class Real> SEG_INLINE Real focal_slope(Real log_p, Real p, float gamma) {
  if (gamma == 0.0f) return constant<Real>(1.0f);
  const Real miss = 1.0f - p;
  // p log p / (1 - p) is bounded, unlike (1 - p) ^ (gamma - 1). At p = 1 the factor is 0 anyway.
  const Real ratio = ((p > 0.0f) & (miss > 0.0f)) ? p * log_p / miss : Real{};
  return focal_factor(miss, gamma) * (1.0f - gamma * ratio);
}

// For a caller that does not have p.
template <class Real> SEG_INLINE Real focal_loss(Real log_p, float gamma) {
  return gamma == 0.0f ? -log_p : focal_loss(log_p, exp_of(log_p), gamma);
}

template <class Real> SEG_INLINE Real focal_slope(Real log_p, float gamma) {
  return gamma == 0.0f ? constant<Real>(1.0f) : focal_slope(log_p, exp_of(log_p), gamma);
}

}  // namespace seg
