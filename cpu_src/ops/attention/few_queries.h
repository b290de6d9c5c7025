// A tile's two products when it has few queries, as in generating text a token at a time. Most of
// their lanes would be idle, so vectors run along the rows of k and v instead.
#pragma once

#include "common_src/ops/attention.h"
#include "cpu_src/simd/vector.h"

namespace po::attention {

// result[key] = the sum over columns of x[key][column] * row[column]. `row` is padded with zeros.
template <class T>
void dots_of_one(T* result, i64 pitch, Matrix<const T> x, i64 keys, const T* row, i64 columns) {
  for (i64 key = 0; key < keys; ++key) {
    const T* const own = x.from(key).data;
    Vec<T> sum{};
    for_each_vector<T>(columns,
                       [&](i64 j, auto count) { sum += load(own + j, count) * load(row + j); });
    result[key * pitch] = across_lanes<T>(sum, [](Vec<T> a, Vec<T> b) { return a + b; })[0];
  }
}

// result[column] += the sum over keys of x[key][column] * weights[key].
template <class T>
void weigh_for_one(T* result, i64 pitch, Matrix<const T> x, i64 keys, const T* weights,
                   i64 columns) {
  for_each_strip<T>(columns, [&](i64 first, auto vectors, auto count) {
    constexpr int N = vectors;
    Vec<T> sums[N] = {};
    for (i64 key = 0; key < keys; ++key) {
      PO_EACH(v) sums[v] += weights[key * pitch] * load_strip<N>(&x(key, first), v, count);
    }
    T flat[N * kLanes<T>];
    PO_EACH(v) store(flat + v * kLanes<T>, sums[v]);
    for (i64 j = 0; j < std::min<i64>(N * kLanes<T>, columns - first); ++j) {
      result[(first + j) * pitch] += flat[j];
    }
  });
}

}  // namespace po::attention
