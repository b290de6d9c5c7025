// The cropper's weights along one axis of one sample, as a banded matrix.
#pragma once

#include <vector>

#include "common/arithmetic.h"
#include "common/vector_math.h"
#include "core/memory.h"

namespace po::crop {

// How often the weights are differentiated; at most twice in all.
struct Order {
  i64 location, scale;
};

template <class T>
class Band {
 public:
  // Finds the pixels that each of the `patch` rows reaches, within `window`.
  void place(double location, double scale, i64 patch, Range window) {
    location_ = location, scale_ = scale;
    rows_.resize(patch);
    reach_ = {window.end, window.begin};
    i64 widest = 0;
    // Clamped as doubles, since a tiny scale puts the ends beyond any integer.
    const auto clamp = [&](double i) {
      return static_cast<i64>(std::clamp<double>(i, window.begin, window.end));
    };
    for (i64 j = 0; j < patch; ++j) {
      const double q = offset(j);
      const double low = scale <= 1 ? (q - kSigmas / 2) / scale : q / scale - kSigmas / 2;
      const double high = scale <= 1 ? (q + kSigmas / 2) / scale : q / scale + kSigmas / 2;
      const Range row =
          rows_[j] = {clamp(std::ceil(location + low)), clamp(std::floor(location + high) + 1)};
      if (row.size() == 0) continue;
      reach_ = {std::min(reach_.begin, row.begin), std::max(reach_.end, row.end)};
      widest = std::max(widest, row.size());
    }
    pitch_ = round_up(widest, kLanes<T>);
  }

  i64 patch() const { return rows_.size(); }
  Range reach() const { return reach_; }
  // Counted from the start of the reach.
  Range row(i64 j) const { return {rows_[j].begin - reach_.begin, rows_[j].end - reach_.begin}; }
  // Row j's weights start at j * pitch.
  i64 pitch() const { return pitch_; }

  // With m = min(scale, 1) and u = (i - centre) / sigma, a weight is m * g(u), where g is
  // twice the normal density; g' = -u * g and g'' = (u**2 - 1) * g.
  void fill(T* weights, Order order) const {
    using Doubles = typename VectorOf<double, kLanes<T>>::type;
    const bool zoomed_out = scale_ <= 1;
    const double m = zoomed_out ? scale_ : 1;
    const T gain = m, gain_s = zoomed_out, u_l = -2 * m;
    for (i64 j = 0; j < patch(); ++j) {
      const double q = offset(j), shift = zoomed_out ? q : q / scale_;
      for (i64 i = 0; i < rows_[j].size(); i += kLanes<T>) {
        const Doubles distance =
            lane_numbers<double, kLanes<T>>() + (rows_[j].begin + i - location_);
        Vec<T> u = __builtin_convertvector(2 * (m * distance - shift), Vec<T>);
        // Lanes past the row's end are never read, but must stay in gaussian's range.
        u = u < kLimit ? u : kLimit;
        u = u > -kLimit ? u : -kLimit;
        const Vec<T> g = gaussian<T>(u) * T(0.79788456080286535588);
        Vec<T> weight;
        if (order.scale == 0) {
          weight = order.location == 0   ? gain * g
                   : order.location == 1 ? (-gain * u_l) * (u * g)
                                         : (gain * u_l * u_l) * ((u * u - 1) * g);
        } else {
          // m * du/dscale, in a form that cannot overflow.
          const Vec<T> pull = zoomed_out ? u + T(2 * q) : splat(T(2 * shift / scale_));
          const Vec<T> g1 = -u * g, g2 = (u * u - 1) * g;
          if (order.location == 1) {
            weight = u_l * (2 * gain_s * g1 + g2 * pull);
          } else if (order.scale == 1) {
            weight = gain_s * g + g1 * pull;
          } else if (zoomed_out) {
            weight = __builtin_convertvector(distance, Vec<T>) * (4 * g1 + 2 * g2 * pull);
          } else {
            weight = pull * (g2 * pull - T(2 / scale_) * g1);
          }
        }
        store(weights + j * pitch_ + i, weight);
      }
    }
  }

 private:
  // Beyond this, a weight and its first two derivatives vanish beside the largest in T.
  static constexpr double kSigmas = sizeof(T) == 4 ? 6.5 : 9.5;
  static constexpr T kLimit = 12;

  double offset(i64 j) const { return j - (patch() - 1) / 2.0; }

  double location_, scale_;
  std::vector<Range> rows_;
  Range reach_;
  i64 pitch_;
};

}  // namespace po::crop
