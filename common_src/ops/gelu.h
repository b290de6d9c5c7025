// GELU: y = x * gate(x), where the gate is the normal distribution function or its tanh form.
//
// Both gates have gate(x) = 1 - gate(-x). So everything comes from the lower tail at a = |x|, which
// keeps its digits however small it is. `1 + erf(x / sqrt(2))` would lose them all below x = -6.
#pragma once

#include "common_src/base.h"
#include "common_src/normal_tail.h"

namespace po::gelu {

enum class Form { kExact, kTanh };

// In these, V is the float type T or a vector of it.
template <class V>
struct Tail {
  V gate;    // gate(-a)
  V growth;  // a * gate'(a)
};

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
PO_VALIDATION("gelu", infer_like_input);
PO_VALIDATION("gelu_grad", infer_like_input);

}  // namespace po::gelu
#endif
