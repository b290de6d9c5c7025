// Brings what a product needs next into L2, a few lines at a time, while it computes.
#pragma once

#include "cpu_src/runtime/shares.h"
#include "cpu_src/simd/tile_product.h"

namespace po::gemm {

class Fetcher {
 public:
  struct Axis {
    i64 size, stride;
  };

  // Rows of `columns` contiguous elements, which are `pitch` apart. A null `data` adds nothing.
  template <class T>
  void add(const T* data, i64 rows, i64 columns, i64 pitch) {
    if (!data || rows <= 0 || columns <= 0 || count_ == kMost) return;
    if (pitch == columns) columns *= rows, rows = 1;
    constexpr i64 item = sizeof(T);
    areas_[count_++] = {data, columns * item, rows, pitch * item};
    lines_ += rows * ceil_div(columns * item, kCacheLine);
  }

  // The `part`th of `parts` of a matrix, if its rows or its columns are contiguous.
  template <class T>
  void add_part(const T* data, Axis first, Axis second, i64 part = 0, i64 parts = 1) {
    if (second.stride != 1) std::swap(first, second);
    if (second.stride != 1) return;
    const Range own = parts > 1 ? share_of(part, parts, first.size) : Range{0, first.size};
    add(data + own.begin * first.stride, own.size(), second.size, first.stride);
  }

  // Shares the lines among this many calls of `advance`, which fetch no more than `most` each.
  void spread_over(i64 calls, i64 most) { each_ = std::min(ceil_div(lines_, calls), most); }

  PO_INLINE void advance() {
    for (i64 i = 0; i < each_; ++i, next_ += kCacheLine) {
      if (next_ >= end_ && !start_row()) return;
      __builtin_prefetch(next_, 0, 2);
    }
  }

 private:
  static constexpr int kMost = 8;

  PO_INLINE bool start_row() {
    if (area_ == count_) return each_ = 0, false;
    const Ahead& area = areas_[area_];
    next_ = static_cast<const char*>(area.data) + row_ * area.pitch, end_ = next_ + area.bytes;
    if (++row_ == area.rows) row_ = 0, ++area_;
    return true;
  }

  Ahead areas_[kMost];
  int count_ = 0, area_ = 0;
  i64 lines_ = 0, each_ = 0, row_ = 0;
  const char *next_ = nullptr, *end_ = nullptr;
};

}  // namespace po::gemm
