// The tail of the normal distribution, for GELU and the error functions.
//
// V is the float type T or a vector of it.
#pragma once

namespace po {

// The highest power's coefficient comes first.
template <class T, class V, class... Rest>
inline V horner(V t, double first, Rest... rest) {
  V sum = V{} + T(first);
  ((sum = sum * t + T(rest)), ...);
  return sum;
}

// Phi(-a) * exp(a**2 / 2) * (a + 4), in t = (a - 4) / (a + 4). These are Chebyshev fits up to the
// a at which the tail underflows: 14 for float, with a relative error of 1e-8, and 40 for double,
// with 2e-16.
template <class T, class V>
inline V scaled_normal_tail(V t) {
  // clang-format off
  if constexpr (sizeof(T) == 4) {
    return horner<T>(t,
        -0.000120184401, 0.00020126173, 0.00157231788, -0.0035261837, -0.0075292507, 0.0604066887,
        -0.186522685, 0.387136684, -0.607896618, 0.755285138);
  } else {
    return horner<T>(t,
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

}  // namespace po
