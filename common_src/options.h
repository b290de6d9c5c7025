// Reads a call's options by name. In Python, they are what an Op's `options` method returns.
#pragma once

#include <cstring>

#include "common_src/error.h"

namespace po {

// Compares names. Most differ in the first letter, and then strcmp is not called.
inline bool same_text(const char* a, const char* b) { return *a == *b && std::strcmp(a, b) == 0; }

// The values of one option.
class OptionValues {
 public:
  OptionValues() = default;
  explicit OptionValues(const po_option* first) : first_(first) {}

  int size() const { return first_->count; }
  bool is_text(int i) const { return i < size() && first_[i].kind == 's'; }
  i64 integer(int i) const { return at(i, 'i').integer; }
  double real(int i) const { return first_->kind == 'i' ? integer(i) : at(i, 'f').real; }
  const char* text(int i) const { return at(i, 's').text; }

  // An enumerator, given the names of all of them in their order.
  template <class Enum, size_t N>
  Enum choice(int i, const char* const (&names)[N]) const {
    return static_cast<Enum>(position(i, names, N));
  }

 private:
  const po_option& at(int i, i64 kind) const {
    if (i >= size() || first_[i].kind != kind) refuse(i);
    return first_[i];
  }
  PO_EXPORT int position(int i, const char* const* names, int count) const;
  [[noreturn]] PO_EXPORT void refuse(int i) const;

  const po_option* first_ = nullptr;
};

// An option that is missing, or of another type, is a RuntimeError that names it.
class Options {
 public:
  Options(const po_call& call) : call_(call) {}

  PO_EXPORT OptionValues values(const char* name) const;

  i64 integer(const char* name) const { return values(name).integer(0); }
  bool flag(const char* name) const { return integer(name) != 0; }
  double real(const char* name) const { return values(name).real(0); }
  const char* text(const char* name) const { return values(name).text(0); }
  template <class Enum, size_t N>
  Enum choice(const char* name, const char* const (&names)[N]) const {
    return values(name).choice<Enum>(0, names);
  }

 private:
  const po_call& call_;
};

}  // namespace po
