// Whether a convolution's operands lie near either end of their type's range.
#pragma once

#include <cfenv>

#include "cpu_src/ops/conv/algorithm.h"

namespace po::conv {

// Whether `body` overflows. The processor notes that for free, where a search would cost a pass.
template <class Body>
bool overflows(const Body& body) {
  std::fexcept_t before;
  std::fegetexceptflag(&before, FE_OVERFLOW);
  std::feclearexcept(FE_OVERFLOW);
  body();
  const bool overflowed = std::fetestexcept(FE_OVERFLOW);
  std::fesetexceptflag(&before, FE_OVERFLOW);
  return overflowed;
}

template <class T>
class Magnitudes {
 public:
  Magnitudes(const Problem& p, Direction direction, const T* first, const T* second) {
    const i64 x = p.batch * p.groups * p.in_channels * volume(p.window, &WindowAxis::in);
    const i64 y = p.batch * p.groups * p.out_channels * volume(p.window, &WindowAxis::out);
    const i64 w = p.groups * p.in_channels * p.out_channels * volume(p.window, &WindowAxis::kernel);
    first_ = {first, direction == Direction::kInput ? y : x};
    second_ = {second, direction == Direction::kWeight ? y : w};
  }

  // On ordinary data this reads only the first few elements.
  bool are_tiny() const {
    const T a = first_.largest(1 / kRoot), b = second_.largest(1 / kRoot);
    if (a == 0 || b == 0 || std::min(a, b) >= 1 / kRoot) return false;
    return std::min({a, b, first_.largest() * second_.largest()}) < 1 / (kRoot * kRoot);
  }

  bool are_huge() const { return std::max(first_.largest(), second_.largest()) > kRoot; }

 private:
  // The product of two of these, or of their reciprocals, is still 2**46 from the range's end.
  static constexpr T kRoot = sizeof(T) == 4 ? 0x1p40 : 0x1p460;
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();

  struct Operand {
    const T* data;
    i64 size;

    // The largest finite magnitude, or any that is `enough`.
    T largest(T enough = kInfinity) const {
      constexpr i64 kStretch = 256;
      Vec<T> most{};
      for (i64 begin = 0; begin < size && most[0] < enough; begin += kStretch) {
        for_each_vector<T>(std::min(kStretch, size - begin), [&](i64 i, auto count) {
          const Vec<T> value = load(data + begin + i, count), magnitude = greater_of(value, -value);
          most = greater_of(magnitude < kInfinity ? magnitude : Vec<T>{}, most);
        });
        most = across_lanes<T>(most, [](Vec<T> a, Vec<T> b) { return greater_of(a, b); });
      }
      return most[0];
    }
  };

  Operand first_, second_;
};

}  // namespace po::conv
