// Sampling an image at the points of a grid, and the gradients of that.
//
// On each axis a point has 1, 2 or 4 taps, whose weights are polynomials in its distance from the
// pixel before it. A derivative by a coordinate is the same sampling with that axis's polynomials
// differentiated, so every order runs on the same kernels.
#pragma once

#include "common_src/base.h"

namespace po::grid {

inline constexpr int kMostRank = 3, kMostTaps = 4;

enum class Padding { kZeros, kBorder, kReflection };

// The weights of an axis's taps, or a derivative of them.
template <class T>
struct Polynomials {
  T terms[kMostTaps][kMostTaps];  // [tap][power]
  int order;
};

template <class T>
struct Axis {
  Padding padding;
  int taps, size;
  T last;                     // The last pixel, rounded down if T cannot hold it.
  T low, high;                // A point beyond these reads what one on them does.
  T half, shift;              // A coordinate g lies at the pixel (g + 1) * half - shift.
  T period, frequency;        // Of the reflected image.
  Polynomials<T> weights[2];  // Those to apply, and their derivative.
};

// In these, V is the float type T or a vector of it. Math has each device's `floor` and `clip` of a
// V, which let NaN pass.
template <class V>
struct Place {
  V pixel, fraction;
  V direction;  // In which the place moves as the coordinate grows: 1, -1, or 0 if it is held.
};

// Mirrors x into the image, and multiplies `direction` by -1 for each bounce.
template <class Math, class T, class V>
inline V reflected(const Axis<T>& axis, V x, V& direction) {
  x += axis.shift;
  direction = x < 0 ? -direction : direction;
  x = x < 0 ? -x : x;
  x -= Math::floor(x * axis.frequency) * axis.period;
  const V back = axis.period - x;
  direction = back < x ? -direction : direction;
  return (back < x ? back : x) - axis.shift;
}

// A coordinate that has no place gives NaN, and so taps outside the image whose weights are NaN.
template <class Math, class T, class V>
inline Place<V> locate(const Axis<T>& axis, V coordinate) {
  constexpr T kFar = 1e18;  // Outside any image, and cannot overflow.
  V x = (Math::clip(coordinate, -kFar, kFar) + 1) * axis.half - axis.shift, direction = V{} + T(1);
  if (axis.padding == Padding::kReflection) {
    x = reflected<Math>(axis, x + 0 * coordinate, direction);  // 0 * infinity is NaN.
  }
  direction = x > axis.low ? direction : V{};
  direction = x < axis.high ? direction : V{};
  x = Math::clip(x, axis.low, axis.high);
  V pixel = Math::floor(x);
  const V fraction = x - pixel;
  if (axis.taps == 1) {  // A tie goes to the even pixel.
    const V odd = pixel - 2 * Math::floor(pixel / 2);
    pixel += fraction > T(0.5) ? V{} + T(1) : fraction == T(0.5) ? odd : V{};
  }
  return {pixel, fraction, direction};
}

// The pixel that a tap reads. It counts as zero unless 0 <= pixel <= axis.last.
template <class Math, class T, class V>
inline V tap_pixel(const Axis<T>& axis, const Place<V>& place, int tap) {
  if (axis.taps < kMostTaps) return tap ? place.pixel + 1 : place.pixel;
  V pixel = place.pixel + T(tap - 1), unused{};
  if (axis.padding == Padding::kReflection) pixel = reflected<Math>(axis, pixel, unused);
  return axis.padding == Padding::kZeros ? pixel : Math::clip(pixel, T(0), axis.last);
}

template <class T, class V>
inline V tap_weight(const Polynomials<T>& weights, const Place<V>& place, int tap, int taps) {
  const T* const terms = weights.terms[tap];
  const V t = place.fraction;
  const V weight = taps < kMostTaps ? terms[1] * t + terms[0]
                                    : ((terms[3] * t + terms[2]) * t + terms[1]) * t + terms[0];
  if (weights.order == 0) return weight;
  return weight * (weights.order % 2 ? place.direction : place.direction * place.direction);
}

}  // namespace po::grid

#ifndef __CUDACC_RTC__
#include "common_src/operation.h"

namespace po::grid {

enum class Method { kNearest, kLinear, kCubic };
enum class Pass { kSample, kImageGrad, kGridGrad };

inline constexpr const char* kMethodNames[] = {"nearest", "linear", "cubic"};
inline constexpr const char* kPaddingNames[] = {"zeros", "border", "reflection"};
// The kernels number one image's pixels, and one grid's points, in 32 bits.
inline constexpr i64 kMostPositions = i64{1} << 30;

inline constexpr double kKeys = -0.75;  // The parameter of Keys's cubic.
// [method][tap][power]
inline constexpr double kTerms[][kMostTaps][kMostTaps] = {{{1}},
                                                          {{1, -1}, {0, 1}},
                                                          {{0, kKeys, -2 * kKeys, kKeys},
                                                           {1, 0, -kKeys - 3, kKeys + 2},
                                                           {0, -kKeys, 2 * kKeys + 3, -kKeys - 2},
                                                           {0, 0, kKeys, -kKeys}}};

struct Params {
  explicit Params(const Options& options)
      : method(options.choice<Method>("method", kMethodNames)),
        padding(options.choice<Padding>("padding_mode", kPaddingNames)),
        align_corners(options.flag("align_corners")),
        channels_last(options.flag("channels_last")),
        orders(options.values("orders")),
        rank(std::min(orders.size(), kMostRank)),
        first_axis(channels_last ? 1 : 2) {}

  Method method;
  Padding padding;
  bool align_corners, channels_last;
  OptionValues orders;  // How often each of the grid's components is differentiated.
  int rank, first_axis;
};

// A validated call's sizes and axes. The axes are in the grid's order, so the image's last is
// first.
template <class T>
struct Problem : Params {
  Problem(const po_call& call, Pass pass) : Params(call) {
    const Shape x = pass == Pass::kImageGrad ? call.outputs[0] : call.inputs[0];
    batch = x[0], channels = x[channels_last ? rank + 1 : 1];
    pixels = x.product(first_axis, first_axis + rank);
    points = Shape(call.inputs[1]).product(1, rank + 1);
    for (int d = 0; d < rank; ++d) axes[d] = axis(x[first_axis + rank - 1 - d], orders.integer(d));
  }

  i64 batch, channels, pixels, points;
  Axis<T> axes[kMostRank] = {};

 private:
  Axis<T> axis(int size, int order) const {
    const double span = size - align_corners, period = 2 * std::max(span, 1.0);
    // As in PyTorch, cubic sampling pads each tap, and the others move the point into the image.
    const int margin = method == Method::kCubic || padding == Padding::kZeros ? kMostTaps : 0;
    const T near = size - 1, last = i64(near) < size ? near : std::nextafter(near, T(0));
    return {padding,
            1 << int(method),
            size,
            last,
            T(-margin),
            T(last + margin * (1 + (size >> 20))),  // Rounding must not lose the margin.
            T(span / 2),
            T(align_corners ? 0 : 0.5),
            T(period),
            T(1 / period),
            {derivative(order, span / 2), derivative(order + 1, span / 2)}};
  }

  // `speed` is in pixels for each unit of the coordinate.
  Polynomials<T> derivative(int order, double speed) const {
    Polynomials<T> result{{}, order};
    for (int tap = 0; tap < kMostTaps; ++tap) {
      for (int power = order; power < kMostTaps; ++power) {
        double term = kTerms[int(method)][tap][power];
        for (int i = 0; i < order; ++i) term *= (power - i) * speed;
        result.terms[tap][power - order] = term;
      }
    }
    return result;
  }
};

// The product of `rank` sizes, or less if some are unknown.
inline double positions(const Shape& shape, int first, int rank) {
  double count = 1;
  for (int d = first; d < first + rank; ++d) count *= std::abs(shape[d]);
  return count;
}

// Inputs: x (dy for the image's gradient), the grid, and for the gradients x's shape or dy.
template <Pass pass>
void infer(const po_call& call) {
  const Params params(call);
  const int rank = params.rank, channels = params.channels_last ? rank + 1 : 1;
  const po_tensor& first = call.inputs[0];
  require_type(first, "x", first.dtype, rank + 2);
  Shape x = pass == Pass::kImageGrad ? shape_of_gradient(call.inputs[2], first) : Shape(first);

  require_type(call.inputs[1], "grid", first.dtype, rank + 2);
  Shape grid = call.inputs[1];
  grid[0] = x[0], grid[rank + 1] = rank;
  grid = require_shape(call.inputs[1], "grid", grid);
  x[0] = grid[0];

  const double pixels = positions(x, params.first_axis, rank);
  require(pixels > 0, "x must not have an empty spatial axis, got shape ", x);
  require(pixels <= kMostPositions, "x must have at most 2**30 pixels in an image, got shape ", x);
  require(positions(grid, 1, rank) <= kMostPositions,
          "grid must have at most 2**30 points for an image, got shape ", grid);

  Shape y = x;
  for (int d = 0; d < rank; ++d) y[params.first_axis + d] = grid[1 + d];
  if (pass != Pass::kSample) {
    const po_tensor& dy = pass == Pass::kImageGrad ? first : call.inputs[2];
    x[channels] = require_like(dy, kUpstream, first.dtype, y)[channels];
  }
  set_output(call, 0, first.dtype, pass == Pass::kSample ? y : pass == Pass::kImageGrad ? x : grid);
}

PO_VALIDATION("grid_sample", infer<Pass::kSample>);
PO_VALIDATION("grid_sample_grad_image", infer<Pass::kImageGrad>);
PO_VALIDATION("grid_sample_grad_grid", infer<Pass::kGridGrad>);

}  // namespace po::grid
#endif
