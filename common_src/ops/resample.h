// Resizing and adaptive averaging, and their gradients. Along each axis in turn, an output is a
// weighted sum of neighbouring inputs, its taps.
#pragma once

#include "common_src/base.h"

namespace po::resample {

enum class Method { kNearest, kLinear, kCubic, kAverage };

struct Span {
  i64 begin, end;
};

// The inputs that adaptive pooling gives to an output.
inline Span adaptive_window(i64 o, i64 in, i64 out) {
  return {o * in / out, ((o + 1) * in + out - 1) / out};
}

struct Axis {
  // Writes the weights of an output's taps, and returns where those are. Neither end of the span
  // goes back as `o` grows.
  template <class T>
  Span taps(i64 o, T* weights) const {
    if (method == Method::kNearest) {
      const i64 nearest = (2 * o + 1) * in / (2 * out);
      weights[0] = 1;
      return {nearest, nearest + 1};
    }
    if (method == Method::kAverage) {
      const Span span = adaptive_window(o, in, out);
      for (i64 k = 0; k < span.end - span.begin; ++k) weights[k] = T(1) / (span.end - span.begin);
      return span;
    }
    return antialias ? filtered(o, weights) : interpolated(o, weights);
  }

  // No output has more taps.
  i64 most_taps() const {
    if (method == Method::kNearest) return 1;
    if (method == Method::kAverage) return in / out + 2;
    return antialias ? i64(2 * radius() * widening()) + 2 : 2 * radius();
  }

  Method method;
  bool align_corners, antialias;
  i64 in, out;

 private:
  int radius() const { return method == Method::kLinear ? 1 : 2; }
  double step() const {
    return !align_corners ? double(in) / out : out > 1 ? double(in - 1) / (out - 1) : 0;
  }
  double widening() const { return step() > 1 ? step() : 1; }
  i64 clamped(i64 i) const { return i < 0 ? 0 : i < in ? i : in - 1; }

  // A triangle, or Keys's cubic.
  double filter(double distance) const {
    const double d = fabs(distance), a = antialias ? -0.5 : -0.75;
    if (d >= radius()) return 0;
    if (method == Method::kLinear) return 1 - d;
    return d < 1 ? ((a + 2) * d - (a + 3)) * d * d + 1 : (((d - 5) * d + 8) * d - 4) * a;
  }

  // Taps beyond an end fall on the element at that end.
  template <class T>
  Span interpolated(i64 o, T* weights) const {
    // In integers, so that an output which lies on an input is exactly that input.
    const i64 numerator = align_corners ? o * (in - 1) : (2 * o + 1) * in - out;
    const i64 denominator = !align_corners ? 2 * out : out > 1 ? out - 1 : 1;
    const i64 left = numerator < 0 ? -1 : numerator / denominator;
    const double fraction = double(numerator - left * denominator) / denominator;
    const Span span{clamped(left + 1 - radius()), clamped(left + radius()) + 1};
    for (i64 k = 0; k < span.end - span.begin; ++k) weights[k] = 0;
    for (int k = 1 - radius(); k <= radius(); ++k) {
      weights[clamped(left + k) - span.begin] += filter(k - fraction);
    }
    if (span.end - span.begin == 1) weights[0] = 1;
    return span;
  }

  // The filter widens with the step. Taps beyond an end are dropped, and the rest sum to 1.
  template <class T>
  Span filtered(i64 o, T* weights) const {
    const double centre = step() * (o + 0.5), reach = radius() * widening(), scale = 1 / widening();
    const Span span{clamped(i64(centre - reach + 0.5)), clamped(i64(centre + reach + 0.5) - 1) + 1};
    double total = 0;
    for (i64 i = span.begin; i < span.end; ++i) {
      total += weights[i - span.begin] = filter((i + 0.5 - centre) * scale);
    }
    for (i64 k = 0; k < span.end - span.begin; ++k) weights[k] /= total;
    return span;
  }
};

}  // namespace po::resample

#ifndef __CUDACC_RTC__
#include "common_src/ops/spatial_map.h"

namespace po::resample {

inline constexpr const char* kMethodNames[] = {"nearest", "linear", "cubic", "average"};

struct Params {
  explicit Params(const Options& options)
      : method(options.choice<Method>("method", kMethodNames)),
        align_corners(options.flag("align_corners")),
        antialias(options.flag("antialias")) {}

  // An axis that keeps its size is copied.
  Axis axis(i64 in, i64 out) const {
    return {in == out ? Method::kNearest : method, align_corners, antialias, in, out};
  }

  Method method;
  bool align_corners, antialias;
};

inline void infer(const po_call& call) { infer_spatial_map(call, require_stretchable); }

// For the formulas of JAX and PyTorch. Input 0 holds an axis's old and new size. The outputs are
// each new element's first tap, and a row of its weights.
inline void infer_taps(const po_call& call) {
  const Shape sizes = read_shape(call.inputs[0], 2);
  const Axis axis = Params(call).axis(sizes[0], sizes[1]);
  set_output(call, 0, kDtype<i64>, {axis.out});
  set_output(call, 1, kDtype<double>, {axis.out, axis.most_taps()});
}

PO_VALIDATION("resample", infer);
PO_VALIDATION("resample_taps", infer_taps);

}  // namespace po::resample
#endif
