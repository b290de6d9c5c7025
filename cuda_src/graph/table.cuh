// One launch for many arrays. A table has a row for each, and a block takes a stretch of one.
#pragma once

#include "cuda_src/device/common.cuh"

namespace po::cuda {

// As in pytensor_ops/cuda/_tables.py.
inline constexpr int kStretchBytes = 16384;

template <class Row>
struct TableEntry {
  i64 first_stretch, bytes;  // An empty array has one stretch too.
  Row row;
};

template <class Row>
struct TableArguments {
  const TableEntry<Row>* table;
  i64 rows, stretches;
  const i64* status;  // May be null. Once a check has failed, nothing must change.
};

// Every thread of a block calls `apply` with the stretch's first byte and its length.
template <class Row>
__global__ void __launch_bounds__(kThreads)
    for_each_stretch(const __grid_constant__ TableArguments<Row> a) {
  __shared__ typename Row::Shared shared;
  if (a.status && *a.status) return;
  for (i64 stretch = blockIdx.x; stretch < a.stretches; stretch += gridDim.x) {
    int low = 0;
    for (int high = a.rows; high - low > 1;) {
      const int middle = (low + high) / 2;
      const bool is_before = stretch < a.table[middle].first_stretch;
      low = is_before ? low : middle, high = is_before ? middle : high;
    }
    const TableEntry<Row> entry = a.table[low];
    const i64 start = (stretch - entry.first_stretch) * kStretchBytes;
    entry.row.apply(start, int(lesser<i64>(entry.bytes - start, kStretchBytes)), shared);
  }
}

struct CopyRows {
  using Shared = char;
  char* to;
  const char* from;

  PO_DEVICE void apply(i64 start, int bytes, Shared&) const {
    const bool is_aligned = (reinterpret_cast<i64>(to) | reinterpret_cast<i64>(from)) % 16 == 0;
    const int packs = is_aligned ? bytes / 16 : 0;
    for (int i = threadIdx.x; i < packs; i += kThreads) {
      store_pack(reinterpret_cast<int*>(to + start) + 4 * i,
                 load_pack<4>(reinterpret_cast<const int*>(from + start) + 4 * i));
    }
    for (int i = 16 * packs + threadIdx.x; i < bytes; i += kThreads)
      to[start + i] = from[start + i];
  }
};

}  // namespace po::cuda
