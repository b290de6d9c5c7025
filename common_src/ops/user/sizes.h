// The sizes that a KernelOp's signature names, and the formulas that give the others.
#pragma once

#include <optional>

#include "common_src/operation.h"
#include "common_src/ops/user/problems.h"

namespace po::user {

// Empty while a graph is built, if it depends on a size that is not known yet.
using Size = std::optional<i64>;

inline Size apply(char operation, Size left, Size right) {
  if (!left || !right) return {};
  const i64 a = *left, b = *right;
  i64 result = 0;
  bool overflows = false;
  if (operation == '+') overflows = __builtin_add_overflow(a, b, &result);
  if (operation == '-') overflows = __builtin_sub_overflow(a, b, &result);
  if (operation == '*') overflows = __builtin_mul_overflow(a, b, &result);
  if (operation == '/') require(b > 0, "a size's formula divides by ", b), result = floor_div(a, b);
  if (operation == '<') result = std::min(a, b);
  if (operation == '>') result = std::max(a, b);
  require(!overflows, "a size's formula overflows 64 bits");
  return result;
}

// Reads formulas in postfix order, each ended by "=". A token is a number, one of + - * / and < >
// for the least and the greatest, or a name, whose value `lookup` gives.
class Formulas {
 public:
  explicit Formulas(OptionValues tokens) : tokens_(tokens) {}

  template <class Lookup>
  Size next(const Lookup& lookup) {
    Size stack[kLongest];
    for (int depth = 0;; ++position_) {
      if (depth == kLongest) fail(PO_VALUE_ERROR, "a size's formula is nested too deeply");
      const char* const text = tokens_.is_text(position_) ? tokens_.text(position_) : nullptr;
      if (text && *text == '=') return ++position_, stack[0];
      if (text && std::strchr("+-*/<>", *text)) {
        --depth, stack[depth - 1] = apply(*text, stack[depth - 1], stack[depth]);
      } else {
        stack[depth++] = text ? lookup(text) : tokens_.integer(position_);
      }
    }
  }

 private:
  static constexpr int kLongest = 16;

  const OptionValues tokens_;
  int position_ = 0;
};

}  // namespace po::user
