// Merges the axes that are contiguous on both sides, then copies rows if one axis has
// unit stride on both sides, transposes squares in registers if two different axes do,
// and otherwise moves single elements.
#include "cpu_src/simd/copy.h"

#include <algorithm>
#include <cstdlib>

#include "common_src/arithmetic.h"
#include "cpu_src/runtime/memory.h"
#include "cpu_src/simd/vector.h"

namespace po {
namespace {

template <class T>
PO_INLINE void transpose_whole(T* to, i64 to_pitch, const T* from, i64 from_pitch) {
  Vec<T> square[kLanes<T>];
  PO_UNROLL for (int i = 0; i < kLanes<T>; ++i, from += from_pitch) square[i] = load(from);
  transpose_square<T>(square);
  PO_UNROLL for (int i = 0; i < kLanes<T>; ++i, to += to_pitch) store(to, square[i]);
}

template <class T, int MostRows, int MostColumns>
void transpose_corner(T* to, i64 to_pitch, const T* from, i64 from_pitch, int rows, int columns) {
  Vec<T> square[kLanes<T>] = {};
  PO_UNROLL for (int i = 0; i < MostRows; ++i) {
    if (i < rows) square[i] = load(from + i * from_pitch, columns);
  }
  transpose_square<T, MostRows == kLanes<T>>(square);
  PO_UNROLL for (int i = 0; i < MostColumns; ++i) {
    if (i < columns) store(to + i * to_pitch, square[i], rows);
  }
}

template <class T>
void transpose_part(T* to, i64 to_pitch, const T* from, i64 from_pitch, int rows, int columns) {
  // The shuffles of a square cost as much as moving this many elements one by one.
  if (rows * columns <= kLanes<T>) {
    for (int r = 0; r < rows; ++r) {
      for (int c = 0; c < columns; ++c) to[c * to_pitch + r] = from[r * from_pitch + c];
    }
    return;
  }
  constexpr int all = kLanes<T>, half = all / 2, quarter = all / 4;
  const auto corner = columns <= quarter ? transpose_corner<T, all, quarter>
                      : rows <= quarter  ? transpose_corner<T, quarter, all>
                      : columns <= half  ? transpose_corner<T, all, half>
                      : rows <= half     ? transpose_corner<T, half, all>
                                         : transpose_corner<T, all, all>;
  corner(to, to_pitch, from, from_pitch, rows, columns);
}

template <class T>
void copy_rows(T* to, const T* from, CopyAxis rows, CopyAxis row) {
  // The hardware's prefetcher does not follow short rows that are far apart.
  const i64 ahead = std::min(rows.size, ceil_div(1024, row.size * sizeof(T)));
  for (i64 r = 0; r < rows.size; ++r, to += rows.to_stride, from += rows.from_stride) {
    if constexpr (std::is_floating_point_v<T>) {
      if (row.to_stride == 1 && row.from_stride == 1) {
        const i64 next = r + ahead < rows.size ? ahead : 0;
        for_each_vector<T>(row.size, [=](i64 i, auto count) {
          __builtin_prefetch(from + next * rows.from_stride + i);
          __builtin_prefetch(to + next * rows.to_stride + i, 1);
          store(to + i, load(from + i, count), count);
        });
        continue;
      }
    }
    for (i64 i = 0; i < row.size; ++i) to[i * row.to_stride] = from[i * row.from_stride];
  }
}

}  // namespace

template <class T>
void transpose(T* to, i64 to_pitch, const T* from, i64 from_pitch, i64 rows, i64 columns) {
  constexpr i64 lanes = kLanes<T>;
  // The side with the longer pitch is the one out in memory: walk along its rows.
  const bool along_columns = std::abs(from_pitch) >= std::abs(to_pitch);
  const i64 outer = along_columns ? rows : columns, inner = along_columns ? columns : rows;
  // A square touches more rows at once than the hardware's prefetcher follows well.
  constexpr i64 kAhead = 512;
  // Short rows that adjoin are fetched a band ahead, in order. The last band's guess is that the
  // caller's next call goes on where this one ends.
  constexpr i64 kShortRow = 4 << 10;
  const i64 row_bytes = inner * sizeof(T);
  const bool adjoin = (along_columns ? from_pitch : to_pitch) == inner && row_bytes <= kShortRow;
  const bool far = !adjoin && row_bytes >= kAhead;
  for (i64 a = 0; a < outer; a += lanes) {
    for (i64 b = 0; b < inner; b += lanes) {
      const i64 r = along_columns ? a : b, c = along_columns ? b : a;
      T* square_to = to + c * to_pitch + r;
      const T* square_from = from + r * from_pitch + c;
      if (adjoin) {
        const i64 next = (a + lanes) * inner + b * lanes, size = std::min(lanes, inner - b) * lanes;
        for (i64 i = next; i < next + size; i += kCacheLine / sizeof(T)) {
          along_columns ? __builtin_prefetch(from + i, 0, 2) : __builtin_prefetch(to + i, 1, 2);
        }
      }
      if (r + lanes <= rows && c + lanes <= columns) {
        if (far && (b * sizeof(T)) % kCacheLine == 0) {
          PO_UNROLL for (i64 i = 0; i < lanes; ++i) {
            along_columns ? __builtin_prefetch(square_from + i * from_pitch + kAhead / sizeof(T))
                          : __builtin_prefetch(square_to + i * to_pitch + kAhead / sizeof(T), 1);
          }
        }
        transpose_whole(square_to, to_pitch, square_from, from_pitch);
      } else {
        transpose_part(square_to, to_pitch, square_from, from_pitch, std::min(lanes, rows - r),
                       std::min(lanes, columns - c));
      }
    }
  }
}

template <class T>
void copy_strided(T* to, const T* from, const CopyAxis* given, int given_count) {
  CopyAxis axes[kMostAxes];
  int count = 0;
  for (int d = 0; d < given_count; ++d) {
    const CopyAxis axis = given[d];
    if (axis.size <= 0) return;
    if (axis.size == 1) continue;
    if (count > 0 && axes[count - 1].to_stride == axis.size * axis.to_stride &&
        axes[count - 1].from_stride == axis.size * axis.from_stride) {
      axes[count - 1] = {axes[count - 1].size * axis.size, axis.to_stride, axis.from_stride};
    } else {
      axes[count++] = axis;
    }
  }
  const auto find_unit = [&](i64 CopyAxis::* stride) {
    int d = count - 1;
    while (d >= 0 && axes[d].*stride != 1) --d;
    return d;
  };
  const auto take = [&](int d) {
    if (d < 0) return CopyAxis{1, 0, 0};
    const CopyAxis axis = axes[d];
    for (--count; d < count; ++d) axes[d] = axes[d + 1];
    return axis;
  };
  const int written = find_unit(&CopyAxis::to_stride);
  const CopyAxis row = take(written >= 0 ? written : count - 1);
  if constexpr (std::is_floating_point_v<T>) {
    const int read = find_unit(&CopyAxis::from_stride);
    if (row.to_stride == 1 && row.from_stride != 1 && read >= 0) {
      const CopyAxis column = take(read);
      return for_each_index(to, from, axes, count, [&](T* t, const T* f) {
        transpose(t, column.to_stride, f, row.from_stride, row.size, column.size);
      });
    }
  }
  const CopyAxis rows = take(count - 1);
  for_each_index(to, from, axes, count, [&](T* t, const T* f) { copy_rows(t, f, rows, row); });
}

template void transpose(float*, i64, const float*, i64, i64, i64);
template void transpose(double*, i64, const double*, i64, i64, i64);

#define PO_COPY(T) template void copy_strided(T*, const T*, const CopyAxis*, int);
PO_FOR_EACH_TYPE(PO_COPY)

}  // namespace po
