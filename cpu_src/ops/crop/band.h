// The cropper's weights along one axis of one sample, as a banded matrix.
#pragma once

#include <vector>

#include "common_src/arithmetic.h"
#include "common_src/ops/crop.h"
#include "cpu_src/simd/math.h"

namespace po::crop {

// With m = min(scale, 1) and u = (i - centre) / sigma, a weight is m * g(u), where g is twice
// the normal density; g' = -u * g and g'' = (u**2 - 1) * g.
template <class T>
class Band {
 public:
  // Finds the pixels that each of the `patch` rows reaches, within `window`.
  void place(double location, double scale, i64 patch, Range window) {
    location_ = location, scale_ = scale;
    rows_.resize(patch);
    // Clamped as doubles, since a tiny scale puts the ends beyond any integer. They are then
    // not negative, so truncation rounds down.
    const double first = window.begin, last = window.end;
    const auto above = [&](double i) {
      return static_cast<i64>(greater_of(i + 1 < last ? i + 1 : last, first));
    };
    const double step = 1 / greater_of(scale, std::numeric_limits<double>::min());
    // kSigmas in patch pixels when zoomed out, where it could overflow in the image's.
    const double inner = scale <= 1 ? kSigmas / 2 : 0, outer = kSigmas / 2 - inner;
    i64 widest = 0;
    for (i64 j = 0; j < patch; ++j) {
      rows_[j] = {above(location + ((offset(j) - inner) * step - outer)),
                  above(location + ((offset(j) + inner) * step + outer))};
      widest = std::max(widest, rows_[j].size());
    }
    reach_ = {rows_.front().begin, rows_.back().end};
    pitch_ = round_up(widest, kLanes<T>);
  }

  i64 patch() const { return rows_.size(); }
  Range reach() const { return reach_; }
  // Counted from the start of the reach.
  Range row(i64 j) const { return {rows_[j].begin - reach_.begin, rows_[j].end - reach_.begin}; }
  // Row j's weights start at j * pitch.
  i64 pitch() const { return pitch_; }
  // Elements of memory that `fill` needs for each order.
  i64 size() const { return checked_product(round_up(patch(), kStrip), pitch_); }

  // Writes the weights for each of the orders, `size()` apart.
  template <bool kNormalize>
  void fill(T* weights, const Orders& orders) const {
    constexpr int N = kStrip;
    const double m = std::min(scale_, 1.0), zoom = 1 / std::max(scale_, 1.0);
    const i64 apart = size();
    for (i64 j = 0; j < patch(); j += N) {
      // Only a step from the middle of a row is left to T, which keeps float64's precision.
      Row rows[N];
      PO_EACH(v) {
        const i64 own = std::min(j + v, patch() - 1), middle = rows_[own].size() / 2;
        const double distance = rows_[own].begin + middle - location_, shift = offset(own) * zoom;
        rows[v] = {T(middle), T(distance), T(2 * (m * distance - shift)), T(2 * shift * zoom)};
      }
      for (i64 i = 0; i < pitch_; i += kLanes<T>) {
        Vec<T> steps[N], u[N], g[N];
        PO_EACH(v) {
          steps[v] = lane_numbers<T>() + (T(i) - rows[v].middle);
          // Lanes past a row's end are never read, but must stay in gaussian's range.
          u[v] = -greater_of(-greater_of(T(2 * m) * steps[v] + rows[v].u, splat(-kLimit)),
                             splat(-kLimit));
        }
        gaussian<N, T>(u, g);
        for (int o = 0; o < orders.count; ++o) {
          PO_EACH(v) {
            const Order order = orders.of[o];
            const Vec<T> value =
                kNormalize
                    ? bell_derivative(order, u[v], g[v], T(scale_), steps[v] + rows[v].distance,
                                      rows[v].pull)
                    : weight(order, rows[v], steps[v], u[v], g[v] * T(0.79788456080286535588));
            store(weights + o * apart + (j + v) * pitch_ + i, value);
          }
        }
      }
    }
    for (i64 j = 0; kNormalize && j < patch(); ++j) {
      normalize(weights + j * pitch_, rows_[j].size(), orders.count, apart);
    }
  }

 private:
  // Beyond this, a weight and its first two derivatives vanish beside the largest in T.
  static constexpr double kSigmas = sizeof(T) == 4 ? 6.5 : 9.5;
  static constexpr T kLimit = 12;

  struct Row {
    T middle, distance, u;  // The middle pixel, its distance from `location`, and its u.
    T pull;
  };

  // One row's ladder of `count` orders.
  static void normalize(T* row, i64 length, int count, i64 apart) {
    Vec<T> sums[kMostOrders] = {};
    PO_UNROLL for (int o = 0; o < kMostOrders; ++o) {
      if (o >= count) break;
      for_each_vector<T>(length,
                         [&](i64 i, auto lanes) { sums[o] += load(row + o * apart + i, lanes); });
      sums[o] = across_lanes<T>(sums[o], [](Vec<T> a, Vec<T> b) { return a + b; });
    }
    for (i64 i = 0; i < length; i += kLanes<T>) {
      Vec<T> ladder[kMostOrders];
      PO_UNROLL for (int o = 0; o < kMostOrders; ++o) ladder[o] =
          o < count ? load(row + o * apart + i) : Vec<T>{};
      divide_ladder(ladder, sums);
      PO_UNROLL for (int o = 0; o < kMostOrders; ++o) {
        if (o < count) store(row + o * apart + i, ladder[o]);
      }
    }
  }

  double offset(i64 j) const { return j - (patch() - 1) / 2.0; }

  PO_INLINE Vec<T> weight(Order order, const Row& row, Vec<T> steps, Vec<T> u, Vec<T> g) const {
    const bool zoomed_out = scale_ <= 1;
    const T m = zoomed_out ? scale_ : 1, m_by_scale = zoomed_out, u_by_location = -2 * m;
    if (order.location + order.scale == 0) return m * g;
    const Vec<T> g1 = -u * g, g2 = (u * u - 1) * g;
    if (order.scale == 0)
      return (m * u_by_location) * (order.location == 1 ? g1 : u_by_location * g2);
    // m * du/dscale, in a form that cannot overflow.
    const Vec<T> pull = zoomed_out ? u + row.pull : splat(row.pull);
    if (order.location == 1) return u_by_location * (2 * m_by_scale * g1 + g2 * pull);
    if (order.scale == 1) return m_by_scale * g + g1 * pull;
    if (zoomed_out) return (steps + row.distance) * (4 * g1 + 2 * g2 * pull);
    return pull * (g2 * pull - T(2 / scale_) * g1);
  }

  double location_, scale_;
  std::vector<Range> rows_;
  Range reach_;
  i64 pitch_;
};

}  // namespace po::crop
