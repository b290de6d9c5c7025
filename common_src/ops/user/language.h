// The C++ that a user's body may use: integer types, maths, and arrays that index as x(i, j).
//
// NVRTC has no standard library. So both devices get the same small one, and what compiles for the
// CPU compiles for the GPU. It is in a namespace of its own, where it hides the real one.
#pragma once

#include "common_src/ops/user/problems.h"

#ifndef __CUDACC_RTC__
#include <math.h>
#endif

namespace po_user {

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;
using size_t = unsigned long;

// What a function of reals computes in: float for a float, and double for an integer.
inline float as_real(float x) { return x; }
template <class A>
double as_real(A x) {
  return x;
}

namespace std {

using po_user::int16_t, po_user::int32_t, po_user::int64_t, po_user::int8_t, po_user::size_t;
using po_user::uint16_t, po_user::uint32_t, po_user::uint64_t, po_user::uint8_t;

#define PO_OF_ONE(name)        \
  template <class A>           \
  auto name(A a) {             \
    return ::name(as_real(a)); \
  }
#define PO_OF_TWO(name)                    \
  template <class A, class B>              \
  auto name(A a, B b) {                    \
    using Real = decltype(as_real(a + b)); \
    return ::name(Real(a), Real(b));       \
  }
// clang-format off
#define PO_FUNCTIONS(ONE, TWO)                                                                     \
  ONE(acos) ONE(acosh) ONE(asin) ONE(asinh) ONE(atan) ONE(atanh) ONE(cbrt) ONE(ceil) ONE(cos)      \
  ONE(cosh) ONE(erf) ONE(erfc) ONE(exp) ONE(exp2) ONE(expm1) ONE(fabs) ONE(floor) ONE(isfinite)    \
  ONE(isinf) ONE(isnan) ONE(lgamma) ONE(log) ONE(log10) ONE(log1p) ONE(log2) ONE(rint) ONE(round)  \
  ONE(signbit) ONE(sin) ONE(sinh) ONE(sqrt) ONE(tan) ONE(tanh) ONE(tgamma) ONE(trunc)              \
  TWO(atan2) TWO(copysign) TWO(fmax) TWO(fmin) TWO(fmod) TWO(hypot) TWO(pow)
PO_FUNCTIONS(PO_OF_ONE, PO_OF_TWO)

template <class A, class B, class C>
auto fma(A a, B b, C c) {
  using Real = decltype(as_real(a + b + c));
  return ::fma(Real(a), Real(b), Real(c));
}
// clang-format on

// Unlike the standard ones, these take operands of two types, as in max(x(i), 0).
template <class A, class B>
auto min(A a, B b) -> decltype(a + b) {
  return b < a ? b : a;
}

template <class A, class B>
auto max(A a, B b) -> decltype(a + b) {
  return a < b ? b : a;
}

template <class A>
A abs(A a) {
  return a <= 0 ? 0 - a : a;
}

template <class A>
void swap(A& a, A& b) {
  const A first = a;
  a = b, b = first;
}

#ifdef __CUDACC_RTC__
#undef INFINITY
#undef NAN
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#endif
#ifndef M_PI
#define M_PI 3.14159265358979323846
#endif

// For float and double.
template <class A>
struct numeric_limits {
  static_assert(A(0.5) > 0, "numeric_limits is only offered for float types");
  static A infinity() { return INFINITY; }
  static A quiet_NaN() { return NAN; }
  static constexpr A epsilon() { return sizeof(A) == 4 ? 0x1p-23 : 0x1p-52; }
  static constexpr A min() { return sizeof(A) == 4 ? 0x1p-126 : 0x1p-1022; }
  static constexpr A max() { return sizeof(A) == 4 ? 0x1.fffffep127 : 0x1.fffffffffffffp1023; }
  static constexpr A lowest() { return -max(); }
};

}  // namespace std

#define PO_USING(name) using std::name;
PO_FUNCTIONS(PO_USING, PO_USING)
using std::abs, std::fma, std::max, std::min, std::swap;

// A problem's number as its coordinates on the leading axes.
struct Place {
  Place(const po::user::Problems& problems, int64_t number) : problems(problems) {
    for (int d = 0; d + 1 < problems.rank; number /= problems.leading[d++]) {
      at[d] = number % problems.leading[d];
    }
    at[problems.rank - 1] = number;
  }

  char* of_operand(int index) const {
    const auto& array = problems.arrays[index];
    char* data = array.data;
    for (int d = 0; d < problems.rank; ++d) data += at[d] * array.strides[d];
    return data;
  }

  char* of_scratch(int index, int64_t worker) const {
    return problems.arrays[index].data + worker * problems.arrays[index].strides[0];
  }

  const po::user::Problems& problems;
  int64_t at[po::user::kMostLeading];
};

// An operand's core, in C order.
template <class Element, int kRank>
struct Array {
  template <class... Indices>
  Element& operator()(Indices... indices) const {
    static_assert(sizeof...(Indices) == kRank, "give one index for each axis in the signature");
    static_assert(((Indices(0.5) == 0 || Indices(2) == 1) && ...), "an index must be an integer");
    [[maybe_unused]] int d = 0;
    int64_t offset = 0;
    ((offset = offset * shape[d++] + indices), ...);
    return data[offset];
  }

  Element* data;
  int64_t shape[kRank + 1];
};

inline constexpr int kValueError = 1;  // PO_VALUE_ERROR

// Keeps the first failure.
inline void refuse(po::user::Failure* failure, const char* text) {
#ifdef __CUDACC_RTC__
  if (atomicCAS(&failure->status, 0, kValueError) != 0) return;
#else
  failure->status = kValueError;
#endif
  size_t i = 0;
  for (; text[i] && i + 1 < sizeof failure->text; ++i) failure->text[i] = text[i];
  failure->text[i] = 0;
}

// Ends the core problem, and makes the call raise a ValueError with this text.
#define require(condition, text) \
  if (condition) {               \
  } else                         \
    return ::po_user::refuse(po_failure, text)

}  // namespace po_user
