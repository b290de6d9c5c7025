// The activations' formulas on vectors.
#pragma once

#include "common_src/ops/activations.h"
#include "cpu_src/simd/elementary.h"

namespace po::activations {

template <class T>
struct VectorMath {
  static PO_INLINE Vec<T> exp(Vec<T> x) { return exp_of_negative<T>(x); }
  static PO_INLINE Vec<T> expm1(Vec<T> x) { return elementary::expm1<T>(x); }
};

template <class T, class Body>
void with_vector_formula(const Function& function, const Body& body) {
  with_formula<T, Vec<T>, VectorMath<T>>(function, body);
}

// For an element, with its load and its store.
inline double cycles_of(const Function& function) {
  const Kind kind = function.kind;
  const bool has_exp =
      kind == Kind::kSilu || kind == Kind::kGelu || kind == Kind::kGeluTanh || kind == Kind::kElu;
  return has_exp ? 2 : 0.5;
}

}  // namespace po::activations
