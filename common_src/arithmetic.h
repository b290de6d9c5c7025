// Integer helpers for index ranges.
#pragma once

#include <algorithm>

#include "common_src/error.h"

namespace po {

// These round properly for a negative `a`; `b` is positive.
constexpr i64 floor_div(i64 a, i64 b) { return a / b - (a % b < 0); }
constexpr i64 ceil_div(i64 a, i64 b) { return a / b + (a % b > 0); }
constexpr i64 floor_mod(i64 a, i64 b) { return a - floor_div(a, b) * b; }
constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

// The size of the fewest near-equal pieces, none above `most`, that cover `total` > 0.
constexpr i64 even_piece(i64 total, i64 most) {
  return ceil_div(total, ceil_div(total, std::max<i64>(most, 1)));
}

struct Range {
  i64 begin, end;

  i64 size() const { return std::max<i64>(end - begin, 0); }
  Range operator&(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  bool operator==(Range other) const { return begin == other.begin && end == other.end; }
};

// The `index`th stretch of `size` in [0, total).
inline Range piece(i64 index, i64 size, i64 total) {
  return {index * size, std::min((index + 1) * size, total)};
}

// The m for which first + m * step lies in `range`.
inline Range steps_within(i64 first, i64 step, Range range) {
  if (step == 1) return {range.begin - first, range.end - first};
  return {ceil_div(range.begin - first, step), ceil_div(range.end - first, step)};
}

}  // namespace po
