// Attention and its gradients, a tile of scores at a time.
//
// A block owns kRows rows and kColumns columns of one head's result. Its rows are queries, or keys
// for dk and dv. It goes through the other side kColumns at a time: it makes their tile of weights
// or of ds in registers, and multiplies that by their rows of v, k, q or dy. So no sum is shared
// between blocks.
#include "common_src/ops/attention.h"
#include "cuda_src/operation.h"

namespace po::cuda {

// A thread has kOwn x kOwn elements of a tile, which are kDown rows and kAcross columns apart.
namespace attention_tile {
inline constexpr int kOwn = 4, kDown = 8, kAcross = 16;
inline constexpr int kRows = kOwn * kDown, kColumns = kOwn * kAcross, kTeam = kDown * kAcross;
}  // namespace attention_tile

// sum(dy * y) for each query of each head, which the gradients subtract from dy v^T.
template <class T>
struct AttentionMeans {
  PO_KERNEL("attention.cu", attention_means);
  attention::Problem<T> p;
  T* means;
};

enum class AttentionResult { kY, kDq, kDk, kDv };

template <class T>
struct Attend {
  PO_KERNEL("attention.cu", attend);
  attention::Problem<T> p;
  attention::Stack<T> result, statistics;  // Only the forward pass writes statistics.
  const T* means;
  i64 rows, columns;
  AttentionResult kind;
};

template <class T>
struct AttendMask {
  PO_KERNEL("attention.cu", attend_mask);
  attention::Problem<T> p;
  T* result;
  const T* means;
  attention::Summed summed;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
namespace po::cuda {
namespace attention_tile {

using attention::Matrix;

inline constexpr int kSteps = 16;

// The spare columns keep a warp's accesses in different banks.
template <class T>
struct Shared {
  T left[kSteps][kRows + 1], right[kSteps][kColumns + 1], weights[kRows][kColumns + 1];
};

PO_DEVICE int row_of(int i) { return threadIdx.x / kAcross + i * kDown; }
PO_DEVICE int column_of(int j) { return threadIdx.x % kAcross + j * kAcross; }
PO_DEVICE i64 pieces(i64 size, int piece) { return (size + piece - 1) / piece; }

template <class Body>
PO_DEVICE void each_own(const Body& body) {
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
#pragma unroll
    for (int j = 0; j < kOwn; ++j) body(i, j);
  }
}

// For each of a thread's rows, combines the values of all the threads that share it.
template <class T, class Combine>
PO_DEVICE void across_rows(T (&values)[kOwn], Shared<T>& shared, const Combine& combine) {
  for (int i = 0; i < kOwn; ++i) shared.weights[row_of(i)][column_of(0)] = values[i];
  __syncthreads();
  for (int i = 0; i < kOwn; ++i) {
    const T* const row = shared.weights[row_of(i)];
    values[i] = row[0];
    for (int n = 1; n < kAcross; ++n) values[i] = combine(values[i], row[n]);
  }
  __syncthreads();
}

// The scores of some rows of one head with some columns, and what follows from them.
template <class T>
struct Tile {
  const attention::Problem<T>& p;
  Shared<T>& shared;
  i64 head, top, left;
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

  // Each query's row of one stack times each key's row of the other.
  PO_DEVICE void dots(T (&sums)[kOwn][kOwn], const attention::Stack<const T>& of_queries,
                      const attention::Stack<const T>& of_keys, i64 steps) const {
    const Matrix<const T> a = p.heads.of(by_keys ? of_keys : of_queries, head);
    const Matrix<const T> b = p.heads.of(by_keys ? of_queries : of_keys, head);
    each_own([&](int i, int j) { sums[i][j] = 0; });
    for (i64 first = 0; first < steps; first += kSteps) {
      const int step = threadIdx.x % kSteps;
      const bool is_real = first + step < steps;
      for (int n = threadIdx.x / kSteps; n < kColumns; n += kTeam / kSteps) {
        shared.right[step][n] = is_real && left + n < columns() ? b(left + n, first + step) : 0;
        if (n < kRows) {
          shared.left[step][n] = is_real && top + n < rows() ? a(top + n, first + step) : 0;
        }
      }
      __syncthreads();
#pragma unroll 4
      for (int s = 0; s < kSteps; ++s) {
        each_own([&](int i, int j) {
          sums[i][j] += shared.left[s][row_of(i)] * shared.right[s][column_of(j)];
        });
      }
      __syncthreads();
    }
  }

  // -inf where a key is masked, and outside the arrays.
  PO_DEVICE void scores(T (&s)[kOwn][kOwn]) const {
    dots(s, p.q, p.k, p.depth);
    const Matrix<const T> added = p.heads.of(p.added, head);
    const Matrix<const unsigned char> allowed = p.heads.of(p.allowed, head);
    each_own([&](int i, int j) {
      const i64 q = query(i, j), k = key(i, j);
      const bool takes_part =
          q < p.queries && k < p.keys && (!p.causal || k <= q) && (!allowed.data || allowed(q, k));
      const T mask = !takes_part ? -infinity<T>() : added.data ? added(q, k) : 0;
      s[i][j] = mask == -infinity<T>() ? mask : s[i][j] * p.scale + mask;
    });
  }

  // From scores, in place.
  PO_DEVICE void to_weights(T (&w)[kOwn][kOwn]) const {
    const Matrix<const T> statistics = p.heads.of(p.statistics, head);
    each_own([&](int i, int j) {
      const i64 q = query(i, j);
      w[i][j] = w[i][j] == -infinity<T>() ? 0 : exp(w[i][j] - statistics(0, q)) * statistics(1, q);
    });
  }

  // From weights to ds, in place.
  PO_DEVICE void to_gradients(T (&w)[kOwn][kOwn], const T* means) const {
    T dw[kOwn][kOwn];
    dots(dw, p.dy, p.v, p.width);
    each_own([&](int i, int j) {
      if (w[i][j] != 0) w[i][j] *= dw[i][j] - means[head * p.queries + query(i, j)];
    });
  }

  // sums += w times x's columns from `first`. A weight of 0 hides a NaN.
  PO_DEVICE void weigh(T (&sums)[kOwn][kOwn], const T (&w)[kOwn][kOwn], Matrix<const T> x,
                       i64 first, i64 width) const {
    each_own([&](int i, int j) { shared.weights[row_of(i)][column_of(j)] = w[i][j]; });
    PO_ROLLED for (int base = 0; base < kColumns && left + base < columns(); base += kSteps) {
      const int n = threadIdx.x % kColumns;
      for (int s = threadIdx.x / kColumns; s < kSteps; s += kTeam / kColumns) {
        const i64 row = left + base + s;
        shared.right[s][n] = row < columns() && first + n < width ? x(row, first + n) : 0;
      }
      __syncthreads();
#pragma unroll 4
      for (int s = 0; s < kSteps; ++s) {
        each_own([&](int i, int j) {
          const T weight = shared.weights[row_of(i)][base + s];
          if (weight != 0) sums[i][j] += weight * shared.right[s][column_of(j)];
        });
      }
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
  PO_DEVICE void take(T (&s)[kOwn][kOwn], T (&sums)[kOwn][kOwn], Shared<T>& shared) {
    T factors[kOwn];
    for (int i = 0; i < kOwn; ++i) factors[i] = highest[i];
    each_own([&](int i, int j) { highest[i] = greater(highest[i], s[i][j]); });
    across_rows(highest, shared, [](T a, T b) { return greater(a, b); });
    for (int i = 0; i < kOwn; ++i) totals[i] *= factors[i] = exp(factors[i] - highest[i]);
    each_own([&](int i, int j) {
      totals[i] += s[i][j] = exp(s[i][j] - highest[i]);
      sums[i][j] *= factors[i];
    });
  }

  PO_DEVICE void finish(Shared<T>& shared) {
    across_rows(totals, shared, [](T a, T b) { return a + b; });
  }

  PO_DEVICE T inverse(int i) const { return totals[i] == 0 ? 0 : 1 / totals[i]; }
};

}  // namespace attention_tile

template <class T>
__global__ void __launch_bounds__(kThreads)
    attention_means(const __grid_constant__ AttentionMeans<T> a) {
  using namespace attention_tile;
  const auto& p = a.p;
  const i64 rows = p.heads.count() * p.queries, together = kThreads / kAcross;
  for (i64 first = blockIdx.x * together; first < rows; first += gridDim.x * together) {
    const i64 row = first + threadIdx.x / kAcross, head = row / p.queries, query = row % p.queries;
    T sum = 0;
    if (row < rows) {
      const Matrix<const T> y = p.heads.of(p.y, head), dy = p.heads.of(p.dy, head);
      for (i64 j = threadIdx.x % kAcross; j < p.width; j += kAcross)
        sum += y(query, j) * dy(query, j);
    }
    for (int apart = kAcross / 2; apart > 0; apart /= 2)
      sum += __shfl_down_sync(kAllLanes, sum, apart);
    if (row < rows && threadIdx.x % kAcross == 0) a.means[row] = sum;
  }
}

template <class T>
__global__ void __launch_bounds__(attention_tile::kTeam, 1)
    attend(const __grid_constant__ Attend<T> a) {
  using namespace attention_tile;
  using Kind = AttentionResult;
  __shared__ Shared<T> shared;
  const auto& p = a.p;
  const auto& factors = a.kind == Kind::kY    ? p.v
                        : a.kind == Kind::kDq ? p.k
                        : a.kind == Kind::kDk ? p.q
                                              : p.dy;
  const i64 down = pieces(a.rows, kRows), across = greater<i64>(pieces(a.columns, kColumns), 1);
  for (i64 task = blockIdx.x; task < p.heads.count() * down * across; task += gridDim.x) {
    const i64 head = task / (down * across), first = task % across * kColumns;
    Tile<T> tile{p, shared, head, task / across % down * kRows, 0, a.kind >= Kind::kDk};
    T sums[kOwn][kOwn] = {}, w[kOwn][kOwn];
    Softmax<T> softmax;
    for (; tile.left < tile.columns(); tile.left += kColumns) {
      if (tile.is_all_later()) continue;
      tile.scores(w);
      a.kind == Kind::kY ? softmax.take(w, sums, shared) : tile.to_weights(w);
      if (a.kind == Kind::kDq || a.kind == Kind::kDk) tile.to_gradients(w, a.means);
      tile.weigh(sums, w, p.heads.of(factors, head), first, a.columns);
    }
    if (a.kind == Kind::kY) softmax.finish(shared);
    const Matrix<T> result = p.heads.of(a.result, head),
                    statistics = p.heads.of(a.statistics, head);
    each_own([&](int i, int j) {
      const i64 row = tile.top + row_of(i), column = first + column_of(j);
      if (row >= a.rows) return;
      const T factor = a.kind == Kind::kY ? softmax.inverse(i) : a.kind == Kind::kDv ? 1 : p.scale;
      if (column < a.columns) result(row, column) = sums[i][j] * factor;
      if (a.kind == Kind::kY && column < 2) {
        statistics(column, row) = column ? factor : softmax.highest[i];
      }
    });
  }
}

// A block owns a tile of the result, and visits every head, query and key that is summed into it.
template <class T>
__global__ void __launch_bounds__(attention_tile::kTeam, 1)
    attend_mask(const __grid_constant__ AttendMask<T> a) {
  using namespace attention_tile;
  __shared__ Shared<T> shared;
  const auto& p = a.p;
  const attention::Summed summed = a.summed;
  const i64 rows = summed.queries ? 1 : p.queries, columns = summed.keys ? 1 : p.keys;
  const i64 down = pieces(rows, kRows), across = pieces(columns, kColumns);
  for (i64 task = blockIdx.x; task < p.heads.count(~summed.heads) * down * across;
       task += gridDim.x) {
    const i64 matrix = task / (down * across);
    const i64 top = task / across % down * kRows, left = task % across * kColumns;
    T ds[kOwn][kOwn];
    each_own([&](int i, int j) { shared.weights[row_of(i)][column_of(j)] = 0; });
    for (i64 term = 0; term < p.heads.count(summed.heads); ++term) {
      const i64 head = p.heads.joined(summed.heads, term, matrix);
      for (i64 q = top; q < (summed.queries ? p.queries : top + 1); q += kRows) {
        for (i64 k = left; k < (summed.keys ? p.keys : left + 1); k += kColumns) {
          const Tile<T> tile{p, shared, head, q, k, false};
          tile.scores(ds), tile.to_weights(ds), tile.to_gradients(ds, a.means);
          each_own([&](int i, int j) { shared.weights[row_of(i)][column_of(j)] += ds[i][j]; });
        }
      }
    }
    __syncthreads();
    PO_ROLLED for (int at = threadIdx.x; at < kRows * kColumns; at += kTeam) {
      const int row = at / kColumns, column = at % kColumns;
      if (top + row >= rows || left + column >= columns) continue;
      T total = 0;
      for (int m = 0; m < (summed.queries ? kRows : 1); ++m) {
        for (int n = 0; n < (summed.keys ? kColumns : 1); ++n) {
          total += shared.weights[row + m][column + n];
        }
      }
      a.result[(matrix * rows + top + row) * columns + left + column] = total;
    }
    __syncthreads();
  }
}

}  // namespace po::cuda

#else
namespace po::cuda {
namespace {

using namespace attention_tile;
using attention::Problem;

template <class T>
Problem<T> problem_on_device(Session& session, const po_call& call) {
  return attention::problem_of<T>(call, [&](int i, auto zero) {
    const auto input = session.strided_input<decltype(zero)>(i);
    return attention::stack_of(input.data, call.inputs[i], [&](int d) { return input.strides[d]; });
  });
}

template <class T>
attention::Stack<T> output_stack(Session& session, const po_call& call, int index) {
  return attention::dense_stack(session.output<T>(index), call.outputs[index]);
}

template <class T>
void launch_attend(Session& session, const Attend<T>& a) {
  const i64 across = std::max<i64>(ceil_div(a.columns, kColumns), 1);
  const i64 blocks = a.p.heads.count() * ceil_div(a.rows, kRows) * across;
  if (blocks > 0) launch(session, session.looping(blocks, kTeam), a);
}

template <class T>
const T* means_of(Session& session, const Problem<T>& p) {
  const i64 rows = p.heads.count() * p.queries;
  if (rows == 0) return nullptr;
  T* const means = session.workspace<T>(rows);
  launch(session, blocks_for(rows * kAcross), AttentionMeans<T>{p, means});
  return means;
}

void launch_forward(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const Problem<T> p = problem_on_device<T>(session, call);
    launch_attend<T>(
        session, {p, output_stack<T>(session, call, 0), output_stack<T>(session, call, 1), nullptr,
                  p.queries, p.width, AttentionResult::kY});
  });
}

void launch_gradients(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const Problem<T> p = problem_on_device<T>(session, call);
    const T* const means = means_of(session, p);
    const auto start = [&](int index, i64 rows, i64 columns, AttentionResult kind) {
      launch_attend<T>(session,
                       {p, output_stack<T>(session, call, index), {}, means, rows, columns, kind});
    };
    start(0, p.queries, p.depth, AttentionResult::kDq);
    start(1, p.keys, p.depth, AttentionResult::kDk);
    start(2, p.keys, p.width, AttentionResult::kDv);
  });
}

void launch_mask_gradient(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const Problem<T> p = problem_on_device<T>(session, call);
    const attention::Summed summed = attention::summed_axes(call);
    const i64 blocks = p.heads.count(~summed.heads) *
                       (summed.queries ? 1 : ceil_div(p.queries, kRows)) *
                       (summed.keys ? 1 : ceil_div(p.keys, kColumns));
    launch(session, session.looping(blocks, kTeam),
           AttendMask<T>{p, session.output<T>(0), means_of(session, p), summed});
  });
}

const Launcher launchers[] = {{"attention", launch_forward},
                              {"attention_grad", launch_gradients},
                              {"attention_grad_mask", launch_mask_gradient}};

}  // namespace
}  // namespace po::cuda
#endif
