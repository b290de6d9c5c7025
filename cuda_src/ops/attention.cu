// Attention and its gradients, a tile of scores at a time.
//
// A block owns kRows rows and kColumns columns of one head's result. Its rows are queries, or keys
// for dk and dv. It goes through the other side kColumns at a time: it makes their tile of weights
// or of ds in registers, and multiplies that by their rows of v, k, q or dy. So no sum is shared
// between blocks.
#include "common_src/ops/attention.h"
#include "cuda_src/operation.h"
#include "cuda_src/ops/attention_tile.h"

namespace po::cuda {

inline constexpr int kMeanTeam = 4;  // Threads for each of the sums below.

// sum(dy * y) for each query of each head, which the gradients subtract from dy v^T.
template <class T>
struct AttentionMeans {
  PO_KERNEL("attention.cu", attention_means);
  attention::Problem<T> p;
  T* means;
  i64 rows;
  Divisor<i64> queries;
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
#include "cuda_src/ops/attention_tile.cuh"
#include "cuda_src/ops/team_sum.cuh"

namespace po::cuda {

template <class T>
__global__ void __launch_bounds__(kThreads)
    attention_means(const __grid_constant__ AttentionMeans<T> a) {
  using namespace attention_tile;
  const auto& p = a.p;
  constexpr int N = kPack<T>;
  const int member = threadIdx.x % kMeanTeam;
  for_each_index((a.rows * kMeanTeam + kWarp - 1) & -i64(kWarp), [&](i64 thread) {
    const i64 row = thread / kMeanTeam;
    i64 head = lesser(row, a.rows - 1);
    const i64 query = peel(head, a.queries);
    Matrix<const T> y = p.y.first.from(query), dy = p.dy.first.from(query);
    towards_head(p.heads, head, [&](const auto& find) { find(p.y, y), find(p.dy, dy); });
    // The terms are in the same order in packs as without.
    T sum = 0;
    if (has_packs(y, p.width) && has_packs(dy, p.width)) {
      for (i64 j = member * N; j < p.width; j += kMeanTeam * N) {
        const Pack<T, N> left = load_pack<N>(y.data + j), right = load_pack<N>(dy.data + j);
        for (int n = 0; n < N; ++n) sum += left.at[n] * right.at[n];
      }
    } else {
      PO_ROLLED for (i64 j = member * N; j < p.width; j += kMeanTeam * N) {
        for (int n = 0; n < N; ++n) {
          if (j + n < p.width) sum += y(0, j + n) * dy(0, j + n);
        }
      }
    }
    sum = sum_within_warp(sum, kMeanTeam);
    if (row < a.rows && member == 0) a.means[row] = sum;
  });
}

template <class T>
__global__ void __launch_bounds__(attention_tile::kTeam, sizeof(T) == 4 ? 3 : 1)
    attend(const __grid_constant__ Attend<T> a) {
  using namespace attention_tile;
  using Kind = AttentionResult;
  __shared__ Shared<T> shared;
  const auto& p = a.p;
  const i64 down = pieces(a.rows, kRows), across = greater<i64>(pieces(a.columns, kColumns), 1);
  for (i64 task = blockIdx.x; task < p.heads.count() * down * across; task += gridDim.x) {
    i64 rest = task;
    const i64 first = peel(rest, across) * kColumns, top = peel(rest, down) * kRows;
    const Head<T> head(p, rest);
    const Matrix<const T> factors = a.kind == Kind::kY    ? head.v.from(0)
                                    : a.kind == Kind::kDq ? head.k.from(0)
                                    : a.kind == Kind::kDk ? head.q.from(0)
                                                          : head.dy.from(0);
    Tile<T> tile{p, shared, head, top, 0, a.kind >= Kind::kDk};
    T sums[kOwn][kOwn] = {}, w[kOwn][kOwn];
    Softmax<T> softmax;
    for (; tile.left < tile.columns(); tile.left += kColumns) {
      if (tile.is_all_later()) continue;
      tile.scores(w);
      a.kind == Kind::kY ? softmax.take(w, sums) : tile.to_weights(w);
      if (a.kind == Kind::kDq || a.kind == Kind::kDk) tile.to_gradients(w, a.means);
      tile.weigh(sums, w, factors, first, a.columns);
    }
    if (a.kind == Kind::kY) softmax.finish();
    Matrix<T> result = a.result.first, statistics = a.statistics.first;
    towards_head(p.heads, head.index,
                 [&](const auto& find) { find(a.result, result), find(a.statistics, statistics); });
    const i64 column = first + result_column_of(0);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const i64 row = top + row_of(i);
      if (row >= a.rows) break;
      const T factor = a.kind == Kind::kY ? softmax.inverse(i) : a.kind == Kind::kDv ? 1 : p.scale;
      store_own(result.from(row, column).data, a.columns, column, sums[i], factor);
      if (a.kind == Kind::kY && column == 0) {
        statistics(0, row) = softmax.highest[i], statistics(1, row) = factor;
      }
    }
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
      const Head<T> head(p, p.heads.joined(summed.heads, term, matrix));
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
  launch(session, blocks_for(rows * kMeanTeam),
         AttentionMeans<T>{p, means, rows, divisor<i64>(p.queries)});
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
