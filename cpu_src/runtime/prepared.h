// What a kernel makes from an operand before it can start, such as packed or transformed weights.
// If the operand is a constant of a "NATIVE" function, that is made once and kept.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "common_src/error.h"

namespace po {

// Everything that decides how the source is read and how the result is laid out.
using Recipe = std::vector<i64>;

// Whether an array that starts here is a constant, or has been prepared from one.
PO_EXPORT bool is_constant(const void* data);

PO_EXPORT std::shared_ptr<const void> prepare(const void* source, const Recipe& recipe, i64 bytes,
                                              const std::function<void(void*)>& fill);

template <class T>
class Prepared {
 public:
  Prepared() = default;
  // Calls fill(room for `count` elements), unless an earlier call's result has been kept.
  template <class Fill>
  Prepared(const T* source, const Recipe& recipe, i64 count, const Fill& fill)
      : data_(prepare(source, recipe, checked_product(count, sizeof(T)),
                      [&](void* room) { fill(static_cast<T*>(room)); })) {}

  const T* get() const { return static_cast<const T*>(data_.get()); }

 private:
  std::shared_ptr<const void> data_;
};

}  // namespace po
