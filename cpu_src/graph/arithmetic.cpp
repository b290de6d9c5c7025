// The primitives for arithmetic, comparisons and logic, with NumPy's meaning.
//
// A truth value is 0 or 1 in the type of whatever was compared, so masks need no conversion.
#include "cpu_src/graph/primitive.h"

namespace po::graph {
namespace {

template <class T, class Mask>
PO_INLINE Vec<T> truth(Mask holds) {
  return holds ? splat<T>(1) : Vec<T>{};
}

// With the divisor's sign, even for a zero. An integer's is 0 for a divisor of 0.
template <class T>
T modulo(T a, T b) {
  T rest;
  if constexpr (std::is_floating_point_v<T>) {
    rest = std::fmod(a, b);
    if (rest == 0) return std::copysign(T(0), b);
  } else {
    rest = b == 0 || (std::is_signed_v<T> && b == T(-1)) ? 0 : a % b;
    if (std::is_unsigned_v<T>) return rest;
  }
  return rest != 0 && (rest > 0) != (b > 0) ? rest + b : rest;
}

template <class T>
T floor_divide(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    if (b == 0) return a / b;
    const T rest = std::fmod(a, b);
    const T whole = std::rint((a - rest) / b) - T(rest != 0 && (rest < 0) != (b < 0));
    return whole == 0 ? std::copysign(T(0), a / b) : whole;
  } else {
    if (b == 0) return 0;
    if (std::is_unsigned_v<T>) return a / b;
    return b == T(-1) ? 0 - a : a / b - (a % b != 0 && (a > 0) != (b > 0));
  }
}

// A negative power is 0, unless the base is 1 or -1.
template <class T>
T integer_power(T base, T exponent) {
  if (std::is_signed_v<T> && i64(exponent) < 0) {
    return base == 1 || base == T(-1) ? (exponent & 1 ? base : 1) : 0;
  }
  T result = 1;
  for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
  return result;
}

// Those that differ between int64 and uint64.
template <class T>
void add_ordered(Adder<T> add) {
  using V = Vec<T>;
  add.template vectors<2>("less", [](V a, V b) { return truth<T>(a < b); });
  add.template vectors<2>("at_most", [](V a, V b) { return truth<T>(a <= b); });
  add.template vectors<2>("maximum", [](V a, V b) { return maximum(a, b); });
  add.template vectors<2>("minimum", [](V a, V b) { return minimum(a, b); });
  add.template scalars<2>("modulo", [](T a, T b) { return modulo(a, b); });
  add.template scalars<2>("floor_divide", [](T a, T b) { return floor_divide(a, b); });
  if constexpr (std::is_integral_v<T>) {
    add.template scalars<2>("power", [](T a, T b) { return integer_power(a, b); });
  }
}

template <class T>
void add_common(Adder<T> add) {
  using V = Vec<T>;
  add_ordered(add);
  add.template vectors<1>("negate", [](V a) { return -a; });
  add.template vectors<1>("abs", [](V a) { return a <= 0 ? 0 - a : a; });
  add.template vectors<1>("sign",
                          [](V a) { return a == a ? truth<T>(a > 0) - truth<T>(a < 0) : a; });
  add.template vectors<2>("add", [](V a, V b) { return a + b; });
  add.template vectors<2>("subtract", [](V a, V b) { return a - b; });
  add.template vectors<2>("multiply", [](V a, V b) { return a * b; });
  add.template vectors<2>("equal", [](V a, V b) { return truth<T>(a == b); });
  add.template vectors<2>("unequal", [](V a, V b) { return truth<T>(a != b); });
  add.template vectors<3>("select", [](V condition, V a, V b) { return condition != 0 ? a : b; });
}

template <class T>
void add_floats(Adder<T> add) {
  using V = Vec<T>;
  add_common(add);
  add.template vectors<2>("divide", [](V a, V b) { return a / b; });
  add.template vectors<1>("sqrt", [](V a) { return square_root<T>(a); });
  add.template scalars<1>("floor", [](T a) { return std::floor(a); });
  add.template scalars<1>("ceil", [](T a) { return std::ceil(a); });
  add.template scalars<1>("trunc", [](T a) { return std::trunc(a); });
  add.template scalars<1>("rint", [](T a) { return std::nearbyint(a); });
  add.template scalars<1>("round", [](T a) { return std::round(a); });
}

}  // namespace

void add_arithmetic(Primitives& list) {
  add_floats<float>({list});
  add_floats<double>({list});
  const Adder<i64> integers{list};
  using V = Vec<i64>;
  add_common(integers);
  integers.vectors<2>("and", [](V a, V b) { return a & b; });
  integers.vectors<2>("or", [](V a, V b) { return a | b; });
  integers.vectors<2>("xor", [](V a, V b) { return a ^ b; });
  add_ordered<std::uint64_t>({list});
}

}  // namespace po::graph
