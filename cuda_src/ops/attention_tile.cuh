// What a block does with one tile of attention's scores.
#pragma once

#include "common_src/ops/attention.h"
#include "cuda_src/device/common.cuh"
#include "cuda_src/ops/attention_tile.h"

namespace po::cuda::attention_tile {

using attention::Matrix;

inline constexpr int kSteps = 32;

// Rows are read a pack at a time. The spare pack keeps a warp's accesses in different banks.
template <class T>
struct __align__(16) Shared {
  T left[kRows][kSteps + kPack<T>], weights[kRows][kColumns + kPack<T>];
  union {
    T right[kColumns][kSteps + kPack<T>];  // For `dots`.
    T factors[kSteps][kColumns];           // For `weigh`.
  };
};

PO_DEVICE int row_of(int i) { return threadIdx.x / kAcross + i * kDown; }
PO_DEVICE int column_of(int j) { return threadIdx.x % kAcross + j * kAcross; }
// A thread's columns of the result are neighbours instead.
PO_DEVICE int result_column_of(int j) { return threadIdx.x % kAcross * kOwn + j; }
PO_DEVICE i64 pieces(i64 size, int piece) { return (size + piece - 1) / piece; }

template <class Body>
PO_DEVICE void each_own(const Body& body) {
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
#pragma unroll
    for (int j = 0; j < kOwn; ++j) body(i, j);
  }
}

// Calls body(s) for each Nth step below `end`, and perhaps for some of the zeros beyond it.
template <int N, class Body>
PO_DEVICE void for_each_step(int end, const Body& body) {
  constexpr int kUnrolled = N;
  PO_ROLLED for (int s = 0; s < end; s += kUnrolled * N) {
#pragma unroll
    for (int k = 0; k < kUnrolled; ++k) body(s + k * N);
  }
}

// For each of a thread's rows, combines the values of all the threads that share it.
template <class T, class Combine>
PO_DEVICE void across_rows(T (&values)[kOwn], const Combine& combine) {
#pragma unroll
  for (int apart = kAcross / 2; apart > 0; apart /= 2) {
    for (T& value : values) value = combine(value, __shfl_xor_sync(kAllLanes, value, apart));
  }
}

template <class T>
PO_DEVICE bool has_packs(const Matrix<const T>& x, i64 columns) {
  const auto address = reinterpret_cast<unsigned long>(x.data);
  return x.column == 1 && (x.row | columns | address / sizeof(T)) % kPack<T> == 0;
}

// The block copies the first kHeight x kWidth elements of x, with zeros beyond its size.
template <int kWidth, class T, int kHeight, int kPitch>
PO_DEVICE void copy_corner(T (&to)[kHeight][kPitch], const Matrix<const T>& x, i64 all_rows,
                           i64 all_columns) {
  constexpr int N = kPack<T>, kLanes = kWidth / N, kApart = kTeam / kLanes;
  const int rows = lesser<i64>(all_rows, kHeight), columns = lesser<i64>(all_columns, kWidth);
  if (!has_packs(x, columns)) {
    PO_ROLLED for (unsigned at = threadIdx.x; at < kHeight * kWidth; at += kTeam) {
      const int row = at / kWidth, column = at % kWidth;
      to[row][column] = row < rows && column < columns ? x(row, column) : 0;
    }
    return;
  }
  const int top = threadIdx.x / kLanes, column = threadIdx.x % kLanes * N;
  const int rows_left = column < columns ? rows - top : 0;
  const T* const from = x.data + top * x.row + column;
  Pack<T, N> packs[kHeight / kApart] = {};
#pragma unroll
  for (int k = 0; k < kHeight / kApart; ++k) {
    if (k * kApart < rows_left) packs[k] = load_pack<N>(from + k * kApart * x.row);
  }
#pragma unroll
  for (int k = 0; k < kHeight / kApart; ++k) store_pack(&to[top + k * kApart][column], packs[k]);
}

// Calls visit(find), where find(stack, matrix) moves a matrix of that stack along one leading axis
// towards a head. The stacks thus share the divisions.
template <class Visit>
PO_DEVICE void towards_head(const attention::Heads& heads, i64 head, const Visit& visit) {
  PO_ROLLED for (int d = 0; d < heads.rank; ++d) {
    const i64 at = d + 1 < heads.rank ? peel(head, heads.sizes[d]) : head;
    visit([&](const auto& stack, auto& matrix) { matrix.data += at * stack.leading[d]; });
  }
}

// One head's matrices.
template <class T>
struct Head {
  PO_DEVICE Head(const attention::Problem<T>& p, i64 index)
      : index(index),
        q(p.q.first),
        k(p.k.first),
        v(p.v.first),
        dy(p.dy.first),
        statistics(p.statistics.first),
        added(p.added.first),
        allowed(p.allowed.first) {
    towards_head(p.heads, index, [&](const auto& find) {
      find(p.q, q), find(p.k, k), find(p.v, v), find(p.dy, dy), find(p.statistics, statistics);
      find(p.added, added), find(p.allowed, allowed);
    });
  }

  i64 index;
  Matrix<const T> q, k, v, dy, statistics, added;
  Matrix<const unsigned char> allowed;
};

// The scores of some rows of one head with some columns, and what follows from them.
template <class T>
struct Tile {
  const attention::Problem<T>& p;
  Shared<T>& shared;
  const Head<T>& head;
  i64 top, left;
  bool by_keys;  // Whether the rows are keys, and the columns queries.

  PO_DEVICE i64 query(int i, int j) const {
    return by_keys ? left + column_of(j) : top + row_of(i);
  }
  PO_DEVICE i64 key(int i, int j) const { return by_keys ? top + row_of(i) : left + column_of(j); }
  PO_DEVICE i64 rows() const { return by_keys ? p.keys : p.queries; }
  PO_DEVICE i64 columns() const { return by_keys ? p.queries : p.keys; }
  PO_DEVICE bool is_all_later() const {
    return p.causal && (by_keys ? top >= left + kColumns : left >= top + kRows);
  }

  // Gives each element value(its query). A query past the end stands for the last one.
  template <class Value>
  PO_DEVICE void spread(T (&values)[kOwn][kOwn], const Value& value) const {
    T own[kOwn];
    for (int n = 0; n < kOwn; ++n) own[n] = value(lesser(query(n, n), p.queries - 1));
    each_own([&](int i, int j) { values[i][j] = by_keys ? own[j] : own[i]; });
  }

  // Each query's row of one matrix times each key's row of the other.
  PO_DEVICE void dots(T (&sums)[kOwn][kOwn], Matrix<const T> of_queries, Matrix<const T> of_keys,
                      i64 steps) const {
    constexpr int N = kPack<T>;
    const Matrix<const T> a = by_keys ? of_keys : of_queries, b = by_keys ? of_queries : of_keys;
    each_own([&](int i, int j) { sums[i][j] = 0; });
    PO_ROLLED for (i64 first = 0; first < steps; first += kSteps) {
      copy_corner<kSteps>(shared.left, a.from(top, first), rows() - top, steps - first);
      copy_corner<kSteps>(shared.right, b.from(left, first), columns() - left, steps - first);
      __syncthreads();
      const int end = lesser<i64>(steps - first, kSteps);
      for_each_step<N>(end, [&](int s) {
        Pack<T, N> down[kOwn], across[kOwn];
        for (int n = 0; n < kOwn; ++n) {
          down[n] = load_pack<N>(&shared.left[row_of(n)][s]);
          across[n] = load_pack<N>(&shared.right[column_of(n)][s]);
        }
        for (int n = 0; n < N; ++n) {
          each_own([&](int i, int j) { sums[i][j] += down[i].at[n] * across[j].at[n]; });
        }
      });
      __syncthreads();
    }
  }

  // -inf where a key is masked, and outside the arrays.
  PO_DEVICE void scores(T (&s)[kOwn][kOwn]) const {
    dots(s, head.q, head.k, p.depth);
    const bool has_later = p.causal && (by_keys ? top + kRows > left : left + kColumns > top);
    if (!p.has_mask() && !has_later && top + kRows <= rows() && left + kColumns <= columns()) {
      return each_own([&](int i, int j) { s[i][j] *= p.scale; });
    }
    each_own([&](int i, int j) {
      const i64 q = query(i, j), k = key(i, j);
      const bool takes_part = q < p.queries && k < p.keys && (!p.causal || k <= q) &&
                              (!p.allowed.first.data || head.allowed(q, k));
      const T mask = !takes_part ? -infinity<T>() : p.added.first.data ? head.added(q, k) : 0;
      s[i][j] = mask == -infinity<T>() ? mask : s[i][j] * p.scale + mask;
    });
  }

  // From scores, in place.
  PO_DEVICE void to_weights(T (&w)[kOwn][kOwn]) const {
    T highest[kOwn][kOwn], inverse[kOwn][kOwn];
    spread(highest, [&](i64 q) { return head.statistics(0, q); });
    spread(inverse, [&](i64 q) { return head.statistics(1, q); });
    each_own([&](int i, int j) {
      const T weight = exp(w[i][j] - highest[i][j]) * inverse[i][j];
      w[i][j] = w[i][j] == -infinity<T>() ? 0 : weight;
    });
  }

  // From weights to ds, in place.
  PO_DEVICE void to_gradients(T (&w)[kOwn][kOwn], const T* means) const {
    T dw[kOwn][kOwn], mean[kOwn][kOwn];
    dots(dw, head.dy, head.v, p.width);
    spread(mean, [&](i64 q) { return means[head.index * p.queries + q]; });
    each_own([&](int i, int j) {
      if (w[i][j] != 0) w[i][j] *= dw[i][j] - mean[i][j];
    });
  }

  // sums += w times x's columns from `first`. A weight of 0 hides a NaN.
  PO_DEVICE void weigh(T (&sums)[kOwn][kOwn], const T (&w)[kOwn][kOwn], Matrix<const T> x,
                       i64 first, i64 width) const {
    constexpr int N = kPack<T>;
    each_own([&](int i, int j) { shared.weights[row_of(i)][column_of(j)] = w[i][j]; });
    PO_ROLLED for (int base = 0; base < kColumns && left + base < columns(); base += kSteps) {
      const i64 rest = columns() - left - base;
      copy_corner<kColumns>(shared.factors, x.from(left + base, first), rest, width - first);
      __syncthreads();
      for_each_step<N>(lesser<i64>(rest, kSteps), [&](int s) {
        Pack<T, N> down[kOwn], across[kOwn / N];
        for (int i = 0; i < kOwn; ++i) down[i] = load_pack<N>(&shared.weights[row_of(i)][base + s]);
#pragma unroll
        for (int n = 0; n < N; ++n) {
          for (int j = 0; j < kOwn; j += N) {
            across[j / N] = load_pack<N>(&shared.factors[s + n][result_column_of(j)]);
          }
          each_own([&](int i, int j) {
            if (down[i].at[n] != 0) sums[i][j] += down[i].at[n] * across[j / N].at[j % N];
          });
        }
      });
      __syncthreads();
    }
  }
};

// The softmax of a thread's queries so far. `totals` cover only its own columns until `finish`.
template <class T>
struct Softmax {
  T highest[kOwn], totals[kOwn] = {};

  // A finite start, so that a masked score less the highest is never NaN.
  PO_DEVICE Softmax() {
    for (T& value : highest) value = sizeof(T) == 4 ? -0x1.fffffep127 : -0x1.fffffffffffffp1023;
  }

  // Turns scores into weights, and shrinks the earlier sums to match.
  PO_DEVICE void take(T (&s)[kOwn][kOwn], T (&sums)[kOwn][kOwn]) {
    T factors[kOwn];
    for (int i = 0; i < kOwn; ++i) factors[i] = highest[i];
    each_own([&](int i, int j) { highest[i] = greater(highest[i], s[i][j]); });
    across_rows(highest, [](T a, T b) { return greater(a, b); });
    for (int i = 0; i < kOwn; ++i) totals[i] *= factors[i] = exp(factors[i] - highest[i]);
    each_own([&](int i, int j) {
      totals[i] += s[i][j] = exp(s[i][j] - highest[i]);
      sums[i][j] *= factors[i];
    });
  }

  PO_DEVICE void finish() {
    across_rows(totals, [](T a, T b) { return a + b; });
  }

  PO_DEVICE T inverse(int i) const { return totals[i] == 0 ? 0 : 1 / totals[i]; }
};

// Writes a thread's part of a row of a contiguous result, from `column` on.
template <class T>
PO_DEVICE void store_own(T* to, i64 columns, i64 column, const T (&sums)[kOwn], T factor) {
  constexpr int N = kPack<T>;
#pragma unroll
  for (int j = 0; j < kOwn; j += N) {
    Pack<T, N> values;
    for (int n = 0; n < N; ++n) values.at[n] = sums[j + n] * factor;
    if (columns % N == 0) {
      if (column + j < columns) store_pack(to + j, values);
      continue;
    }
    for (int n = 0; n < N; ++n) {
      if (column + j + n < columns) to[j + n] = values.at[n];
    }
  }
}

}  // namespace po::cuda::attention_tile
