// Local response normalisation: y = x * s**-beta, s = k + gain * (window sum of x**2), and
//
//   dx[c] = dy[c] * s[c]**-beta - 2 * gain * beta * x[c] * (share[j] summed over the windows j
//   that hold c), where share[j] = dy[j] * x[j] * s[j]**(-beta - 1).
//
// A block stages some rows and a halo in shared memory, so that each direction is one pass over
// the data. Rows run on from one sample into the next; with channels last a tile is therefore one
// contiguous stretch. Each window is summed afresh, as a running sum would lose small values.
//
// lrn/narrow.cu takes the usual float32 layers, and these kernels all others.
#include "cuda_src/operation.h"
#include "cuda_src/ops/lrn/layer.h"

namespace po::cuda {

// Elements of a tile for each thread. Three tiles fill 36 KB of shared memory.
template <class T>
inline constexpr int kLrnDepth = 48 / sizeof(T);

// A tile has `width` columns, and `own_rows` rows between its two halos.
template <class T, bool Gradient>
struct LrnTiled {
  PO_KERNEL("lrn.cu", lrn_tiled);
  Lrn<T> lrn;
  i64 column_tiles, tiles;
  int width, own_rows;
};

enum class LrnStep { kWindowSum, kForward, kShares, kGradient };

template <class T>
struct LrnUntiled {
  PO_KERNEL("lrn.cu", lrn_untiled);
  Lrn<T> lrn;
  T* shares;
  Divisor<i64> inner;
  LrnStep step;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
namespace po::cuda {

template <class T>
PO_DEVICE T factor_of(const Lrn<T>& lrn, T base) {
  if (lrn.beta == T(0.75) && lrn.beta_rest == 0) {
    const T root = rsqrt(base);
    return root * sqrt(root);
  }
  const T power = pow(base, -lrn.beta);
  if (lrn.beta_rest == 0) return power;
  // Clamped, so that a base of 0 or infinity keeps its power.
  return power * (1 - lrn.beta_rest * fmin(fmax(log(base), T(-1000)), T(1000)));
}

// Sums `term` of a column's values, from `back` rows before `value` to `ahead` rows after it.
template <class T, class I, class Term>
PO_DEVICE T sum_rows(const T* value, I pitch, I back, I ahead, const Term& term) {
  T sum = 0;
#pragma unroll 1
  for (I j = -back; j <= ahead; ++j) sum += term(value[j * pitch]);
  return sum;
}

// Left to itself, the compiler would spill to fit more blocks.
template <class T, bool Gradient>
__global__ void __launch_bounds__(kThreads, 3)
    lrn_tiled(const __grid_constant__ LrnTiled<T, Gradient> a) {
  constexpr int kDepth = kLrnDepth<T>, kSize = kDepth * kThreads;
  __shared__ T tiles[Gradient ? 3 : 1][kSize];
  T *const x = tiles[0], *const direct = tiles[Gradient], *const shares = tiles[2 * Gradient];
  const Lrn<T>& lrn = a.lrn;
  const int below = lrn.below, above = lrn.above, width = a.width, step = kThreads / width;
  const int first = Gradient ? below + above : below, last = first + a.own_rows;
  const int own_row = threadIdx.x / width, own_column = threadIdx.x % width;
  const int channel_step = step % int(lesser<i64>(lrn.channels.value, kThreads + 1));

  for (i64 tile = blockIdx.x; tile < a.tiles; tile += gridDim.x) {
    const i64 top = tile / a.column_tiles * a.own_rows - first;
    const i64 column = tile % a.column_tiles * width + own_column;
    const i64 corner = top * lrn.inner + column;
    // The tile's rows that exist, and none for a thread without a column.
    const int begin = greater<i64>(-top, 0);
    const int end =
        own_row < step && column < lrn.inner ? lesser<i64>(lrn.rows - top, step * kDepth) : 0;
    // Calls body(row, its place in a tile, the channels before it, and after it).
    const auto for_each_row = [&](int from, int to, const auto& body) {
      int row = greater(from, begin) + own_row;
      i64 outer = top + row, c = peel(outer, lrn.channels);
#pragma unroll 1
      for (to = lesser(to, end); row < to; row += step) {
        body(row, row * width + own_column, int(lesser<i64>(c, kSize)),
             int(lesser<i64>(lrn.channels.value - 1 - c, kSize)));
        c += channel_step;
        if (c >= lrn.channels.value) c -= lrn.channels.value;
      }
    };
    const auto base_at = [&](int at, int before, int after) {
      return lrn.k + lrn.gain * sum_rows(x + at, width, lesser(below, before), lesser(above, after),
                                         [](T v) { return v * v; });
    };

#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int row = own_row + i * step;
      if (row < begin || row >= end) continue;
      x[row * width + own_column] = lrn.x[corner + row * lrn.inner];
      if constexpr (Gradient) direct[row * width + own_column] = lrn.dy[corner + row * lrn.inner];
    }
    __syncthreads();

    if constexpr (Gradient) {
      for_each_row(first - above, last + below, [&](int, int at, int before, int after) {
        const T base = base_at(at, before, after);
        direct[at] *= factor_of(lrn, base);
        shares[at] = direct[at] * (x[at] / base);
      });
      __syncthreads();
    }
    for_each_row(first, last, [&](int row, int at, int before, int after) {
      T& result = lrn.result[corner + row * lrn.inner];
      if constexpr (Gradient) {
        const T sum = sum_rows(shares + at, width, lesser(above, before), lesser(below, after),
                               [](T v) { return v; });
        result = direct[at] - 2 * lrn.gain * lrn.beta * x[at] * sum;
      } else {
        result = x[at] * factor_of(lrn, base_at(at, before, after));
      }
    });
    __syncthreads();
  }
}

// For windows of hundreds of channels, which no tile holds, and for higher derivatives.
template <class T>
__global__ void __launch_bounds__(kThreads) lrn_untiled(const __grid_constant__ LrnUntiled<T> a) {
  const Lrn<T>& lrn = a.lrn;
  for_each_index(lrn.rows * lrn.inner, [&](i64 i) {
    i64 row = i / a.inner;
    const i64 before = peel(row, lrn.channels), after = lrn.channels.value - 1 - before;
    if (a.step == LrnStep::kGradient) {
      const T sum = sum_rows(a.shares + i, lrn.inner, lesser(lrn.above, before),
                             lesser(lrn.below, after), [](T v) { return v; });
      lrn.result[i] -= 2 * lrn.gain * lrn.beta * lrn.x[i] * sum;
      return;
    }
    const bool plain = a.step == LrnStep::kWindowSum;
    const T sum = sum_rows(lrn.x + i, lrn.inner, lesser(lrn.below, before),
                           lesser(lrn.above, after), [=](T v) { return plain ? v : v * v; });
    if (plain) {
      lrn.result[i] = sum;
      return;
    }
    const T base = lrn.k + lrn.gain * sum;
    const T result = (a.step == LrnStep::kShares ? lrn.dy[i] : lrn.x[i]) * factor_of(lrn, base);
    lrn.result[i] = result;
    if (a.step == LrnStep::kShares) a.shares[i] = result * (lrn.x[i] / base);
  });
}

}  // namespace po::cuda

#else
#include "common_src/ops/lrn.h"

namespace po::cuda {
namespace {

// Without the normalisation's own numbers, which a window sum does not have.
template <class T>
Lrn<T> describe(Session& session, const po_call& call) {
  const lrn::ChannelWindow window(call);
  Lrn<T> a{};
  a.x = session.input<T>(0), a.dy = session.input<T>(1), a.result = session.output<T>(0);
  a.rows = window.outer * window.channels, a.inner = window.inner;
  a.channels = divisor<i64>(window.channels);
  a.below = window.below, a.above = window.above;
  return a;
}

template <class T>
void launch_untiled(Session& session, const Lrn<T>& lrn, LrnStep step, T* shares = nullptr) {
  launch(session, blocks_for(lrn.rows * lrn.inner),
         LrnUntiled<T>{lrn, shares, divisor<i64>(lrn.inner), step});
}

template <bool Gradient, class T>
void launch_fused(Session& session, const Lrn<T>& lrn) {
  const i64 halo = (lrn.below + lrn.above) * (Gradient ? 2 : 1);
  // As wide as a warp, unless the halo would then be more than half of the tile.
  for (int width = std::min<i64>(lrn.inner, kWarp); width > 0; width /= 2) {
    const int own_rows = std::max<i64>(kThreads / width * kLrnDepth<T> - halo, 0);
    if (own_rows < halo) continue;
    const i64 columns = ceil_div(lrn.inner, width), tiles = columns * ceil_div(lrn.rows, own_rows);
    return launch(session, tiles, LrnTiled<T, Gradient>{lrn, columns, tiles, width, own_rows});
  }
  if (!Gradient) return launch_untiled(session, lrn, LrnStep::kForward);
  T* shares = session.workspace<T>(lrn.rows * lrn.inner);
  launch_untiled(session, lrn, LrnStep::kShares, shares);
  launch_untiled(session, lrn, LrnStep::kGradient, shares);
}

template <bool Gradient>
void normalise(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const lrn::Params params(call);
    Lrn<T> a = describe<T>(session, call);
    a.gain = params.gain, a.k = params.k;
    a.beta = params.beta, a.beta_rest = params.beta - a.beta;
    if constexpr (kSame<T, float>) {
      if (launch_narrow_lrn(session, a)) return;
    }
    launch_fused<Gradient>(session, a);
  });
}

void sum_windows(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    launch_untiled(session, describe<decltype(zero)>(session, call), LrnStep::kWindowSum);
  });
}

const Launcher launchers[] = {
    {"lrn", normalise<false>}, {"lrn_grad", normalise<true>}, {"channel_window_sum", sum_windows}};

}  // namespace
}  // namespace po::cuda
#endif
