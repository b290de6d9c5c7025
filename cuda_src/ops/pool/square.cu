// Pooling over K by K windows with stride S, both known at compile time.
//
// A thread walks down the image and keeps the windows in progress in registers, so it loads each
// row once. Step t covers the S input rows from t * S - y.before, where output row t's windows
// start. Neighbouring threads take neighbouring parts of a row.
#include "cuda_src/operation.h"
#include "cuda_src/ops/pool/square.h"

namespace po::cuda {

// What a thread takes of a row: one column, a pack of channels, or a pack of the input's columns.
// The last needs (K - 1) / 2 columns of padding on the left, and S times the output's width.
enum class Lanes { kOne, kChannels, kColumns };

template <int K, int S, Lanes Own, bool Backward>
struct PoolSquare {
  PO_KERNEL("pool/square.cu", pool_square);
  SquarePool pool;
  Divisor<int> inner, columns, runs;  // In threads.
  int first, end, run;                // The steps that write: in all, and for each thread.
  int threads;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
#include "cuda_src/device/unroll.cuh"
#include "cuda_src/ops/pool/beats.cuh"

namespace po::cuda {

// One thread's part of the work.
template <int K, int S, Lanes Own>
struct Strip {
  static constexpr bool kByColumn = Own == Lanes::kColumns;
  // The values in a pack of inputs, and in one of outputs.
  static constexpr int kIn = Own == Lanes::kOne ? 1 : 4, kOut = kByColumn ? 4 / S : kIn;
  static constexpr int kLeft = (K - 1) / 2;
  static constexpr int kSteps = (K + S - 1) / S;  // That a window spans.

  // An average divides by the product of this for each axis.
  PO_DEVICE int count(const Axis<int>& axis, int o) const {
    if (p.summed) return 1;
    const int start = o * S - axis.before;
    return p.count_padding ? lesser(K, axis.in.value + axis.after - start)
                           : lesser(start + K, axis.in.value) - greater(start, 0);
  }

  PO_DEVICE int inner() const { return Own == Lanes::kChannels ? p.inner : 1; }
  PO_DEVICE int offset(int height, int width, int row, int x) const {
    return ((outer * height + row) * width + x) * inner() + channel;
  }

  // Reads a row of `width` places from place x on, where `from` points. Whatever does not exist is
  // `blank`. By column, the thread's own N come after `Before` others, and its neighbours in the
  // warp supply the rest. Otherwise each place has N channels.
  template <int N, int Before, class T, class V, int Length>
  PO_DEVICE void read(V (&line)[Length], const T* from, bool real_row, int x, int width,
                      V blank) const {
    PO_EACH(place, kByColumn ? 1 : Length / N) {
      const int at = kByColumn ? Before : place * N;
      PO_EACH(l, N) line[at + l] = blank;
      if (real_row && (kByColumn || is_below(x + place, width))) {
        const Pack<T, N> pack = load_pack<N>(from + (kByColumn ? Before : place * inner()));
        PO_EACH(l, N) line[at + l] = pack.at[l];
      }
    }
    PO_EACH(i, kByColumn ? Length : 0) {
      if (is_below(i - Before, N)) continue;
      const bool left = i < Before, real = is_below(x + i, width);
      const V given = left ? __shfl_up_sync(kAllLanes, line[i + N], 1)
                           : __shfl_down_sync(kAllLanes, line[i - N], 1);
      line[i] = real ? given : blank;
      if (real_row && real && threadIdx.x % kWarp == (left ? 0 : kWarp - 1)) line[i] = from[i];
    }
  }

  template <bool Average>
  PO_DEVICE void forward() const {
    const int out = kByColumn ? column * kOut : column, left = out * S - p.x.before;
    const int height = p.y.in.value, width = p.x.in.value;
    // Padding never wins, as a window starts with its first real tap's number, and only a larger
    // value replaces that.
    const float padding = Average ? 0 : -infinity<float>();
    const auto join = [](float& value, int& tap, float later, int later_tap) {
      if (Average) value += later;
      if (!Average && beats(later, value)) value = later, tap = later_tap;
    };
    float values[kSteps][kOut] = {};
    int taps[kSteps][kOut] = {};
    const float* from = p.from + offset(height, width, first * S - p.y.before, left);
    int to = offset(p.y.out.value, p.x.out.value, first - (kSteps - 1), out);
#pragma unroll 1
    for (int step = first; step < first + run + kSteps - 1; ++step, to += p.x.out.value * inner()) {
      const int top = step * S - p.y.before;
      float row_values[S][kOut];
      int row_taps[S][kOut];
      PO_EACH(s, S) {
        float line[kByColumn ? 4 - S + K : K * kIn];
        read<kIn, kLeft>(line, from, is_below(top + s, height), left, width, padding);
        from += width * inner();
        PO_EACH(l, kOut) {
          const auto at = [&](int t) { return line[kByColumn ? l * S + t : t * kIn + l]; };
          const int start = left + kByColumn * l * S;
          row_values[s][l] = at(0);
          row_taps[s][l] = kByColumn && l * S >= kLeft ? 0 : greater(-start, 0);
          PO_EACH(t, K - 1) join(row_values[s][l], row_taps[s][l], at(t + 1), t + 1);
        }
      }
      // Window `age` started that many steps ago.
      PO_EACH(l, kOut) PO_EACH(i, kSteps) {
        const int age = kSteps - 1 - i;
        values[age][l] = age ? values[age - 1][l] : row_values[0][l];
        taps[age][l] = age ? taps[age - 1][l] : row_taps[0][l] + K * greater(-top, 0);
        PO_EACH(s, S) {
          const int row = age * S + s;
          if (row == 0 || row >= K) continue;
          join(values[age][l], taps[age][l], row_values[s][l], row * K + row_taps[s][l]);
        }
      }
      const int done = step - (kSteps - 1);
      if (!is_below(done - first, writes)) continue;
      Pack<float, kOut> result;
      Pack<unsigned char, kOut> winners;
      PO_EACH(l, kOut) {
        result.at[l] = values[kSteps - 1][l], winners.at[l] = taps[kSteps - 1][l];
        if (Average) result.at[l] /= count(p.y, done) * count(p.x, out + kByColumn * l);
      }
      store_pack(p.to + to, result);
      if (!Average && p.taps) store_pack(p.taps + to, winners);
    }
  }

  template <bool Average>
  PO_DEVICE void backward() const {
    // The windows that hold this thread's inputs are those of kReaders columns from `out`.
    constexpr int kBefore = kByColumn ? (K - 1 - kLeft) / S : kSteps - 1;
    constexpr int kReaders = kByColumn ? kBefore + (3 + kLeft) / S + 1 : kSteps;
    const int x = kByColumn ? 4 * column : column;
    const unsigned padded = x + (kByColumn ? kLeft : p.x.before);
    const int out = (kByColumn ? column * kOut : padded / S) - kBefore;
    // The column of x within the first of those windows.
    const int place = kBefore * S + (kByColumn ? kLeft : padded % S);
    const int height = p.y.out.value, width = p.x.out.value, start = first - (kSteps - 1);
    // The input's rows that this thread writes.
    const int upper = greater(first * S - p.y.before, 0);
    const int rows = greater(lesser((first + writes) * S - p.y.before, p.y.in.value) - upper, 0);
    float weights[kReaders];
    PO_EACH(r, kReaders) weights[r] = Average ? 1.f / greater(count(p.x, out + r), 1) : 1;
    float sums[kSteps * S][kIn] = {};
    const float* from = p.from + offset(height, width, start, out);
    const unsigned char* winners = Average ? nullptr : p.taps + offset(height, width, start, out);
    float* to = p.to + offset(p.y.in.value, p.x.in.value, start * S - p.y.before, x);
#pragma unroll(Own == Lanes::kOne && !Average ? 2 : 1)
    for (int step = start; step < first + run; ++step) {
      // A window that does not exist adds a zero.
      float upstream[kByColumn ? kReaders : kReaders * kIn];
      int taps[kByColumn ? kReaders : kReaders * kIn] = {};
      read<kOut, kBefore>(upstream, from, is_below(step, height), out, width, 0.f);
      from += width * inner();
      if constexpr (!Average) {
        read<kOut, kBefore>(taps, winners, is_below(step, height), out, width, 0);
        winners += width * inner();
      }
      const float row_weight = Average ? 1.f / greater(count(p.y, step), 1) : 1;
      PO_EACH(l, kIn) {
        PO_EACH(row, kSteps * S) sums[row][l] = row + S < K ? sums[row + S][l] : 0;
        PO_EACH(r, kReaders) {
          const int t = place + kByColumn * l - r * S, i = kByColumn ? r : r * kIn + l;
          const bool holds = is_below(t, K);
          if ((kByColumn || Average) && !holds) continue;
          // The winner's row times K, if it is in this column. No byte is as large as 256.
          const int winner = taps[i] - (holds ? t : 256);
          PO_EACH(row, K) {
            if (Average) sums[row][l] += row_weight * weights[r] * upstream[i];
            if (!Average && winner == row * K) sums[row][l] += upstream[i];
          }
        }
      }
      PO_EACH(s, S) {
        Pack<float, kIn> result;
        PO_EACH(l, kIn) result.at[l] = sums[s][l];
        if (is_below(step * S - p.y.before + s - upper, rows)) store_pack(to, result);
        to += p.x.in.value * inner();
      }
    }
  }

  const SquarePool& p;
  int outer, column, channel;
  // For the shuffles' sake every thread goes through `run` steps, of which only some may write.
  int first, run, writes;
};

template <int K, int S, Lanes Own, bool Backward>
__global__ void __launch_bounds__(kThreads)
    pool_square(const __grid_constant__ PoolSquare<K, S, Own, Backward> a) {
  for_each_index((a.threads + kWarp - 1) / kWarp * kWarp, [&](int thread) {
    int outer = lesser(thread, a.threads - 1);
    const int channel = Own == Lanes::kChannels ? 4 * peel(outer, a.inner) : 0;
    const int column = peel(outer, a.columns), first = a.first + peel(outer, a.runs) * a.run;
    const int writes = thread < a.threads ? lesser(a.run, a.end - first) : 0;
    const Strip<K, S, Own> strip{a.pool, outer, column, channel, first, a.run, writes};
    if constexpr (Backward) {
      a.pool.average ? strip.template backward<true>() : strip.template backward<false>();
    } else {
      a.pool.average ? strip.template forward<true>() : strip.template forward<false>();
    }
  });
}

}  // namespace po::cuda

#else
#include "cuda_src/host/aligned.h"

namespace po::cuda {
namespace {

template <int K, int S, Lanes Own, bool Backward>
void start(Session& session, SquarePool p) {
  constexpr int kIn = Own == Lanes::kOne ? 1 : 4, kOut = Own == Lanes::kColumns ? 4 / S : kIn;
  const i64 planes = i64{p.outer} * p.inner, outputs = planes * p.y.out.value * p.x.out.value;
  if (Backward) {
    p.from = aligned_or_copied<kOut>(session, p.from, outputs);
    p.taps = const_cast<unsigned char*>(aligned_or_copied<kOut>(session, p.taps, outputs));
  } else {
    p.from = aligned_or_copied<kIn>(session, p.from, planes * p.y.in.value * p.x.in.value);
  }
  const int inner = Own == Lanes::kChannels ? p.inner / 4 : p.inner;
  const int columns =
      Own == Lanes::kColumns ? p.x.in.value / 4 : (Backward ? p.x.in : p.x.out).value;
  const int first = Backward ? p.y.before / S : 0;
  const int end = Backward ? ceil_div(p.y.in.value + p.y.before, S) : p.y.out.value;
  // Each run first repeats some steps of the one above. It is long enough to make those few.
  constexpr int kLongestRun = Own == Lanes::kOne ? 16 << Backward : std::max(8, 8 * ((K - 1) / S));
  const int run = ceil_div(end - first, ceil_div(end - first, kLongestRun));
  const int runs = ceil_div(end - first, run);
  const int threads = p.outer * runs * columns * inner;
  launch(session, blocks_for(threads),
         PoolSquare<K, S, Own, Backward>{p, divisor<int>(inner), divisor<int>(columns),
                                         divisor<int>(runs), first, end, run, threads});
}

template <int K, int S, Lanes Own>
bool try_kernel(Session& session, const SquarePool& p, bool backward) {
  for (const Axis<int>& axis : {p.y, p.x}) {
    if (axis.kernel != K || axis.stride.value != S || axis.dilation.value != 1) return false;
    // Every window must hold an input.
    if (axis.before < 0 || axis.before >= K || axis.in.value == 0) return false;
    if ((axis.out.value - 1) * S - axis.before >= axis.in.value) return false;
  }
  if (Own == Lanes::kChannels ? p.inner % 4 != 0 : p.inner > 1) return false;
  if (Own == Lanes::kColumns &&
      (p.x.in.value % 4 || p.x.before != (K - 1) / 2 || p.x.out.value * S != p.x.in.value)) {
    return false;
  }
  backward ? start<K, S, Own, true>(session, p) : start<K, S, Own, false>(session, p);
  return true;
}

// The first that suits is taken.
constexpr bool (*kKernels[])(Session&, const SquarePool&, bool) = {
    try_kernel<2, 2, Lanes::kColumns>,  try_kernel<3, 2, Lanes::kColumns>,
    try_kernel<3, 1, Lanes::kColumns>,  try_kernel<5, 1, Lanes::kColumns>,
    try_kernel<2, 2, Lanes::kChannels>, try_kernel<3, 2, Lanes::kChannels>,
    try_kernel<3, 1, Lanes::kChannels>, try_kernel<2, 2, Lanes::kOne>,
    try_kernel<3, 2, Lanes::kOne>};

}  // namespace

bool launch_square_pool(Session& session, const SquarePool& pool, bool backward) {
  return std::any_of(std::begin(kKernels), std::end(kKernels),
                     [&](auto attempt) { return attempt(session, pool, backward); });
}

}  // namespace po::cuda
#endif
