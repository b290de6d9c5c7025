// The arrays of a checked build, which find an index out of range and an output left unwritten.
// Only the CPU has one.
#pragma once

#include <stdio.h>
#include <string.h>

#include "common_src/ops/user/language.h"

namespace po_user {

inline constexpr int kRuntimeError = 4, kIndexError = 6;  // As in po_status.

// An index, with the line of the user's text that it is on.
struct Index {
  template <class Integer>
  Index(Integer value, const char* part = __builtin_FILE(), int line = __builtin_LINE())
      : value(value), part(part), line(line) {
    static_assert(Integer(0.5) == 0 || Integer(2) == 1, "an index must be an integer");
  }

  int64_t value;
  const char* part;
  int line;
};

// Thrown, since a loop that went on with a made-up value might never end.
struct OutOfRange {
  const char* name;
  int axis;
  int64_t size;
  Index index;

  // `describe` gives where a line of the user's text is, and what it says.
  void report(po::user::Failure* failure, const char* (*describe)(const char*, int)) const {
    failure->status = kIndexError;
    snprintf(failure->text, sizeof failure->text,
             "the checked build found index %ld on axis %d of %s, whose size is %ld, at %s",
             index.value, axis, name, size, describe(index.part, index.line));
  }
};

// `Indices` is one Index for each axis.
template <class Element, class... Indices>
struct CheckedArray {
  Element& operator()(Indices... indices) const {
    [[maybe_unused]] int d = 0;
    int64_t offset = 0;
    ((offset = offset * shape[d] + checked(d, indices), ++d), ...);
    return data[offset];
  }

  int64_t checked(int axis, Index index) const {
    if (index.value < 0 || index.value >= shape[axis])
      throw OutOfRange{name, axis, shape[axis], index};
    return index.value;
  }

  int64_t size() const {
    int64_t product = 1;
    for (size_t d = 0; d < sizeof...(Indices); ++d) product *= shape[d];
    return product;
  }

  // As a float, a NaN that arithmetic passes on, so that reading it shows too. No computation makes
  // it by itself. Types under 4 bytes have no value to spare, and go unchecked.
  static constexpr uint64_t kUnwritten = sizeof(Element) == 4 ? 0x7fe5a5a5 : 0x7ffcb4b4a0000000;

  void mark_unwritten() const {
    for (int64_t i = 0; sizeof(Element) >= 4 && i < size(); ++i) {
      memcpy(data + i, &kUnwritten, sizeof(Element));
    }
  }

  void require_written(po::user::Failure* failure) const {
    for (int64_t i = 0; sizeof(Element) >= 4 && !failure->status && i < size(); ++i) {
      if (memcmp(data + i, &kUnwritten, sizeof(Element)) != 0) continue;
      failure->status = kRuntimeError;
      snprintf(failure->text, sizeof failure->text,
               "the checked build found that element %ld of %s was never written, or was computed "
               "from an element that had not been. Outputs and scratch do not start at zero.",
               i, name);
    }
  }

  Element* data;
  int64_t shape[sizeof...(Indices) + 1];
  const char* name;
};

}  // namespace po_user
