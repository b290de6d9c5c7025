// The cropper's weights under `normalize`, where each row is divided by its sum.
//
// A quotient's derivative needs the lower ones. So a row is computed for a ladder of orders: the
// plain weights, then up to two first derivatives p and q, and then the derivative by both.
#pragma once

namespace po::crop {

inline constexpr int kMostOrders = 4;

// How often an axis's weights are differentiated; at most twice in all.
struct Order {
  int location, scale;
};

// A derivative of the bell g = exp(-u * u / 2), where u = (pixel - centre) / sigma. The density's
// other factors cancel in the quotient. `distance` is from the location to the pixel, and `pull` is
// du/dscale when zoomed in. V is the float type T or a vector of it.
template <class T, class V>
inline V bell_derivative(Order order, V u, V g, T scale, V distance, T pull) {
  if (order.location + order.scale == 0) return g;
  const bool zoomed_out = scale <= 1;
  const V by_location = V{} - 2 * (zoomed_out ? scale : 1);
  const V by_scale = zoomed_out ? 2 * distance : V{} + pull;
  const V p = order.location ? by_location : by_scale, q = order.scale ? by_scale : by_location;
  if (order.location + order.scale == 1) return -u * g * p;
  T by_both = 0;
  if (zoomed_out && order.scale == 1) by_both = -2;
  if (!zoomed_out && order.scale == 2) by_both = -2 * pull / scale;
  return ((u * u - 1) * p * q - u * by_both) * g;
}

// Divides a ladder of weights by that of their row's sums. Unused rungs may hold zeros.
template <class V>
inline void divide_ladder(V (&w)[kMostOrders], const V (&sum)[kMostOrders]) {
  const V inverse = 1 / sum[0];
  w[0] *= inverse;
  w[1] = (w[1] - w[0] * sum[1]) * inverse;
  w[2] = (w[2] - w[0] * sum[2]) * inverse;
  w[3] = (w[3] - w[1] * sum[2] - w[2] * sum[1] - w[0] * sum[3]) * inverse;
}

}  // namespace po::crop
