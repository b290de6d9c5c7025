// From a validated window to the form that kernels take.
#pragma once

#include "common_src/window.h"
#include "cuda_src/device/window.h"
#include "cuda_src/host/launch.h"

namespace po::cuda {

// These leave kernels room to round a count up, and to add a few coordinates.
inline constexpr i64 kMostIntElements = i64{1} << 30, kMostIntLength = i64{1} << 28;

// Whether int serves to index `planes` planes on either side of a window.
inline bool fits_int(const Window& window, i64 planes) {
  double elements = std::max<i64>(planes, 1);
  for (const WindowAxis& axis : window) {
    const double length = double(axis.out) * axis.stride + axis.in + axis.before +
                          std::abs(axis.after) + axis.span() + axis.dilation;
    if (length > kMostIntLength) return false;
    elements *= std::max(axis.in, axis.out);
  }
  return elements <= kMostIntElements && !overrides.wide;
}

template <class I>
Slide<I> slide_of(const Window& window, i64 inner) {
  Slide<I> slide{{},
                 divisor<I>(inner),
                 I(inner * volume(window, &WindowAxis::in)),
                 I(inner * volume(window, &WindowAxis::out))};
  for (int d = 0; d < kSpatialAxes; ++d) {
    const WindowAxis& w = window[d];
    slide.axes[d] = {divisor<I>(w.in),
                     divisor<I>(w.out),
                     divisor<I>(w.stride),
                     divisor<I>(w.dilation),
                     I(w.kernel),
                     I(w.before),
                     I(w.after)};
  }
  return slide;
}

}  // namespace po::cuda
