// A pooling layer, as the kernels for any window take it.
#pragma once

#include "cuda_src/operation.h"

namespace po::cuda {

template <class T, class I>
struct Pool {
  const T* from;
  T* to;
  // Where each maximum is: its tap's number, or its offset in the plane. At most one is set.
  unsigned char* taps;
  i64* indices;
  Slide<I> slide;
  I outer;
  I threads;  // That the grid would have without its loop.
  bool count_padding, summed;
};

enum class Pooling { kMax, kAverage };

#ifdef __CUDACC_RTC__
template <class T, class I>
PO_DEVICE T divisor_of(const Pool<T, I>& p, const I (&o)[3]) {
  T count = 1;
  if (p.summed) return count;
#pragma unroll
  for (int d = 0; d < 3; ++d) {
    const Axis<I>& axis = p.slide.axes[d];
    const I before = p.count_padding ? axis.before : 0, after = p.count_padding ? axis.after : 0;
    count *= T(taps_within(axis, o[d], -before, axis.in.value + after).size());
  }
  return count;
}
#else
// The same window with longer rows: a last axis that it covers whole joins the axis before.
inline Window with_rows_joined(Window window) {
  for (int turn = 1; turn < kSpatialAxes; ++turn) {
    auto [z, y, x] = window;
    const bool whole = x.kernel == x.in && x.out == 1 && x.before == 0 && x.after == 0;
    const i64 longest = std::max({y.kernel, y.stride, y.before, std::abs(y.after)});
    if (!whole || x.dilation != 1 || y.dilation != 1 || longest > y.in) break;
    for (i64* size : {&y.in, &y.kernel, &y.stride, &y.before, &y.after}) *size *= x.in;
    window = {WindowAxis{}, z, y};
  }
  return window;
}

// large.cu: the forward pass for a window of `taps` real taps, at most.
template <class T, Pooling Kind>
void pool_large_windows(Session& session, Pool<T, i64> pool, i64 taps);

// disjoint.cu. They return false, having done nothing, if their kernels do not suit the window.
bool launch_disjoint_forward(Session&, Pool<float, int>, const Window&, Pooling);
bool launch_disjoint_backward(Session&, Pool<float, int>, const Window&, Pooling);
#endif

}  // namespace po::cuda
