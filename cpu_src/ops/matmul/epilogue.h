// What a product does to its sums on their way out, while they are still in the cache.
#pragma once

#include "common_src/ops/activations.h"
#include "cpu_src/ops/matmul/fetcher.h"

namespace po::gemm {

// result = activation(sum + bias + added). With `slope_at`, the activation's slope there multiplies
// that total instead. Any part may be missing. The arrays are dense, and all but the bias are
// alike.
template <class T>
struct Epilogue {
  T* result;
  i64 row;  // Its length.
  const T *bias = nullptr, *added = nullptr, *slope_at = nullptr;
  T* total = nullptr;  // Gets what the activation is applied to.
  activations::Function activation{};

  // Writes the block of the result that starts at `to`. `sums` may be that very block.
  void finish(T* to, const T* sums, i64 sums_row, i64 rows, i64 columns) const;
  // The same for whole rows that hold their sums, on several threads.
  void finish_rows(T* first, i64 rows) const;

  // Asks for the other arrays that `finish` will need for a block.
  void fetch(Fetcher& fetcher, const T* to, i64 rows, i64 columns) const {
    for (const T* array : {added, slope_at, static_cast<const T*>(total)}) {
      if (array) fetcher.add(array + (to - result), rows, columns, row);
    }
  }
};

}  // namespace po::gemm
