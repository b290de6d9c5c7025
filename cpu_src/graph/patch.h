// Moves one array's part of a tile between that array and a dense block.
#pragma once

#include "common_src/arithmetic.h"
#include "cpu_src/graph/primitive.h"
#include "cpu_src/simd/copy.h"

namespace po::graph {

// Writes whole vectors, so up to one more than `count` needs.
template <class T>
PO_INLINE void fill(T* to, T value, i64 count) {
  // As bits, since arithmetic could change a NaN or the integer that it stands for.
  using Word = std::conditional_t<std::is_floating_point_v<T>, Int<T>, T>;
  const Vec<Word> lanes = splat(bit_cast<Word>(value));
  for (i64 i = 0; i < count; i += kLanes<Word>) store(reinterpret_cast<Word*>(to) + i, lanes);
}

struct Patch {
  char* data;
  i64 item, rows, columns, row_stride, column_stride;  // All but the counts are in bytes.

  i64 count() const { return rows * columns; }
  bool is_uniform() const { return (columns == 1 || !column_stride) && (rows == 1 || !row_stride); }
  bool is_dense() const {
    return (columns == 1 || column_stride == item) && (rows == 1 || row_stride == columns * item);
  }

  Block read_into(char* block) const {
    with_item_of_size(item, [&](auto zero) {
      using T = decltype(zero);
      T* const to = reinterpret_cast<T*>(block);
      const T* const from = reinterpret_cast<const T*>(data);
      constexpr i64 size = sizeof(T);
      if (is_uniform()) return fill(to, *from, kChunk);
      if (column_stride == 0 && columns > 1) {
        for (i64 r = 0; r < rows; ++r) fill(to + r * columns, from[r * row_stride / size], columns);
        return;
      }
      copy_strided(to, from,
                   {{rows, columns, row_stride / size}, {columns, 1, column_stride / size}});
    });
    return {block, is_uniform() ? 0 : -1};
  }

  // Whether its rows are whole cache lines.
  bool can_stream() const {
    const i64 edges = reinterpret_cast<i64>(data) | columns * item | (rows > 1 ? row_stride : 0);
    return column_stride == item && edges % kCacheLine == 0;
  }

  // Writes past the cache, and meanwhile asks for as many bytes at `ahead`.
  void stream_from(const char* block, const char* ahead) const {
    const i64 bytes = columns * item;
    for (i64 r = 0; r < rows; ++r, block += bytes, ahead += bytes) {
      char* const to = data + r * row_stride;
      for (i64 i = 0; i < bytes; i += kVectorBytes) {
        __builtin_prefetch(ahead + i);
        store_past_cache(to + i, load(block + i));
      }
    }
  }

  void write_from(const char* block) const {
    if (is_dense()) {
      if (data == block) return;
      // memcpy takes long to start on a block of this size.
      const i64 bytes = count() * item, whole = bytes / kVectorBytes * kVectorBytes;
      for (i64 i = 0; i < whole; i += kVectorBytes) store(data + i, load(block + i));
      if (whole < bytes) std::memcpy(data + whole, block + whole, bytes - whole);
      return;
    }
    with_item_of_size(item, [&](auto zero) {
      using T = decltype(zero);
      constexpr i64 size = sizeof(T);
      copy_strided(reinterpret_cast<T*>(data), reinterpret_cast<const T*>(block),
                   {{rows, row_stride / size, columns}, {columns, column_stride / size, 1}});
    });
  }
};

}  // namespace po::graph
