// GELU: y = x * gate(x), where the gate is the normal distribution function or its tanh form.
//
// Both gates have gate(x) = 1 - gate(-x). So everything comes from the lower tail at a = |x|, which
// keeps its digits however small it is. `1 + erf(x / sqrt(2))` would lose them all below x = -6.
#pragma once

#include "common_src/base.h"

namespace po::gelu {

enum class Form { kExact, kTanh };

// In these, V is the float type T or a vector of it.
template <class V>
struct Tail {
  V gate;    // gate(-a)
  V growth;  // a * gate'(a)
};

// The highest power's coefficient comes first.
template <class T, class V, class... Rest>
inline V polynomial(V t, double first, Rest... rest) {
  V sum = V{} + T(first);
  ((sum = sum * t + T(rest)), ...);
  return sum;
}

// gate(-a) * exp(a**2 / 2) * (a + 4), in t = (a - 4) / (a + 4). These are Chebyshev fits up to the
// a at which the tail underflows: 14 for float, with a relative error of 1e-8, and 40 for double,
// with 2e-16.
template <class T, class V>
inline V scaled_normal_tail(V t) {
  // clang-format off
  if constexpr (sizeof(T) == 4) {
    return polynomial<T>(t,
        -0.000120184401, 0.00020126173, 0.00157231788, -0.0035261837, -0.0075292507, 0.0604066887,
        -0.186522685, 0.387136684, -0.607896618, 0.755285138);
  } else {
    return polynomial<T>(t,
        2.1373040012816807e-9, 1.1627945885955582e-8, 7.3518990040142761e-9, -7.5038215381793959e-8,
        -1.4340795532318193e-7, 2.6488374333670939e-7, 1.0106593524647589e-6,
        -6.2737157875147046e-7, -5.9141532077690857e-6, 7.1646936023436911e-7,
        3.5142622827763733e-5, -1.9083833918911289e-6, -0.00023109449502025509,
        0.00013334435888957091, 0.0016308184012054895, -0.003479692374093425,
        -0.0075401889627454121, 0.060396574891366597, -0.18652185795978692, 0.38713740074220451,
        -0.60789664197189085, 0.75528513041575153);
  }
  // clang-format on
}

// `exp` is only given numbers that are not positive.
template <Form form, class T, class V, class Exp>
inline Tail<V> tail(V a, const Exp& exp) {
  if constexpr (form == Form::kExact) {
    constexpr T kDensityAtZero = 0.398942280401432678;
    const V bell = exp(T(-0.5) * a * a), inverse = 1 / (a + 4);
    return {bell * (scaled_normal_tail<T>((a - 4) * inverse) * inverse), kDensityAtZero * a * bell};
  } else {
    // (1 + tanh(u)) / 2 is the logistic function of 2u.
    constexpr T kLinear = 1.595769121605730712, kCubic = 1.595769121605730712 * 0.044715;
    const V odds = exp(-a * (kLinear + kCubic * a * a)), upper = 1 / (1 + odds);
    return {odds * upper, a * (kLinear + 3 * kCubic * a * a) * (odds * upper) * upper};
  }
}

// |x|, but no more than where both tails are 0, so that infinity never multiplies 0. NaN passes.
template <class T, class V>
inline V distance(V x) {
  const V a = x < 0 ? -x : x;
  return a > 40 ? V{} + T(40) : a;
}

template <Form form, class T, class V, class Exp>
inline V value(V x, const Exp& exp) {
  const V a = distance<T>(x), gate = tail<form, T>(a, exp).gate;
  return x < 0 ? -a * gate : x * (1 - gate);
}

template <Form form, class T, class V, class Exp>
inline V slope(V x, const Exp& exp) {
  const Tail<V> lower = tail<form, T>(distance<T>(x), exp);
  return x < 0 ? lower.gate - lower.growth : 1 - (lower.gate - lower.growth);
}

}  // namespace po::gelu

#ifndef __CUDACC_RTC__
#include "common_src/operation.h"

namespace po::gelu {

inline constexpr const char* kFormNames[] = {"none", "tanh"};

struct Params {
  explicit Params(const Options& options) : form(options.choice<Form>("approximate", kFormNames)) {}

  Form form;
};

// Inputs: x, and for the gradient dy.
inline void infer(const po_call& call) {
  const po_tensor& x = call.inputs[0];
  const Shape shape = call.n_inputs > 1 ? require_like(call.inputs[1], kUpstream, x.dtype, x) : x;
  set_output(call, 0, x.dtype, shape);
}

PO_VALIDATION("gelu", infer);
PO_VALIDATION("gelu_grad", infer);

}  // namespace po::gelu
#endif
