// A stable sort of a scatter's keys, which are not negative. Blocks sort runs of them, and each
// further pass merges kSortWays runs. The result is the sorted keys, followed by their positions.
#pragma once

#include "cuda_src/device/bitonic.cuh"
#include "cuda_src/device/unroll.cuh"

namespace po::cuda {

inline constexpr int kSortRunBits = 11, kSortRun = 1 << kSortRunBits, kSortWays = 8;

template <class Key>
struct SortArguments {
  const Key* keys;
  Key* sorted;
  i64 count;
};

// Each thread has two keys. Their low bits hold their places in the run.
template <class Key>
__global__ void __launch_bounds__(kSortRun / 2)
    sort_runs(const __grid_constant__ SortArguments<Key> a) {
  __shared__ Key run[kSortRun];
  const int t = threadIdx.x;
  const i64 first = i64{blockIdx.x} * kSortRun;
  PO_EACH(k, 2) {
    const int i = t + k * blockDim.x;
    run[i] = first + i < a.count ? a.keys[first + i] << kSortRunBits | i : Key(~0ul >> 1);
  }
  sort_in_block(run);
  PO_EACH(k, 2) {
    const int i = t + k * blockDim.x;
    if (first + i >= a.count) break;
    a.sorted[first + i] = run[i] >> kSortRunBits;
    a.sorted[a.count + first + i] = first + (run[i] & (kSortRun - 1));
  }
}

// Moves place i of sorted runs of `width`, a power of two. It finds where it goes by a binary
// search of each other run.
template <class I>
PO_DEVICE void merge_runs(const i64* from, i64* to, I count, I width, I i) {
  const i64 key = from[i];
  const I own = i & -width, first = i & -(width * kSortWays);
  I place = first + (i - own);
#pragma unroll 1
  for (I run = first; run < lesser(first + width * kSortWays, count); run += width) {
    if (run == own) continue;
    const i64 bound = key + (run < own);  // An equal key comes first if its run does.
    I low = run, size = lesser(width, count - run);
#pragma unroll 1
    for (I half = size / 2; half > 0; size -= half, half = size / 2) {
      if (from[low + half] < bound) low += half;
    }
    place += low - run + (from[low] < bound);
  }
  to[place] = key, to[count + place] = from[count + i];
}

}  // namespace po::cuda
