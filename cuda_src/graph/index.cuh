// Gathers and scatters by integer arrays. An index becomes an offset in bytes, called a key.
//
// A scatter sorts its positions by key, so that one thread makes all the changes to an element, in
// NumPy's order. Atomics would change the rounding from run to run.
#pragma once

#include "cuda_src/device/common.cuh"

namespace po::cuda {

template <class T>
PO_DEVICE T& shifted(T& element, i64 bytes) {
  return *reinterpret_cast<T*>(reinterpret_cast<char*>(&element) + bytes);
}

// One pass of a stable merge sort: joins each `ways` sorted runs of `width` positions. Place i
// finds where it goes by a binary search of each other run. A null `from` is the identity.
PO_DEVICE void merge_runs(const i64* keys, const i64* from, i64* to, i64 count, i64 width, i64 ways,
                          i64 i) {
  const auto position = [&](i64 place) { return from ? from[place] : place; };
  const i64 key = keys[position(i)], own = i / width * width;
  const i64 first = i / (width * ways) * (width * ways);
  i64 place = first + i - own;
  for (i64 run = first; run < lesser(count, first + width * ways); run += width) {
    i64 low = run, high = run == own ? run : lesser(count, run + width);
    while (low < high) {
      const i64 middle = (low + high) / 2, other = keys[position(middle)];
      if (other < key || (other == key && run < own)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    place += low - run;
  }
  to[place] = position(i);
}

// If `at` is the first place in `order` with its key, folds that key's values into the target.
template <class T, class Y, class Fold>
PO_DEVICE void scatter(T& base, Y& first_value, i64 value_stride, const i64* keys, const i64* order,
                       i64 count, const i64* at, const Fold& fold) {
  const i64 key = keys[*at];
  if (at > order && keys[at[-1]] == key) return;
  const T old = shifted(base, key);
  T total = old;
  for (; at < order + count && keys[*at] == key; ++at) {
    total = T(fold(old, total, shifted(first_value, *at * value_stride)));
  }
  shifted(base, key) = total;
}

}  // namespace po::cuda
