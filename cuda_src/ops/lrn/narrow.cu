// LRN in float32 with the window in registers, for windows that reach at most four channels.
//
// The channels must come in whole fours. A window then lies within one four and its two neighbours,
// and a four beyond either end counts as zeros. lrn.cu has the formulas.
#include "cuda_src/operation.h"
#include "cuda_src/ops/lrn/layer.h"

namespace po::cuda {

// A thread walks along `run` channels of N neighbouring columns.
template <int N, bool Gradient>
struct LrnWalk {
  PO_KERNEL("lrn/narrow.cu", lrn_walk);
  Lrn<float> lrn;
  Divisor<int> columns, runs;  // In threads.
  int run, threads;
};

// For channels that are neighbours in memory: a thread takes one four.
template <bool Gradient>
struct LrnPacked {
  PO_KERNEL("lrn/narrow.cu", lrn_packed);
  Lrn<float> lrn;
  Divisor<int> per_sample;
  int fours;
};

// In the gradient, a warp's first and last lanes only supply shares to their neighbours.
template <bool Gradient>
inline constexpr int kLrnWriters = Gradient ? kWarp - 2 : kWarp;

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
#include "cuda_src/device/unroll.cuh"
#include "cuda_src/ops/approximate.cuh"

namespace po::cuda {

using Four = Pack<float, 4>;

struct Twelve {
  PO_DEVICE float operator[](int c) const {
    return c < 0 ? before.at[c + 4] : c < 4 ? own.at[c] : after.at[c - 4];
  }
  PO_DEVICE void advance(const Four& next) { before = own, own = after, after = next; }

  Four before, own, after;
};

// For each of the middle four, the sum from `back` channels before it to `ahead` after it.
template <bool Squares>
PO_DEVICE Four sum_windows(const Twelve& values, int back, int ahead) {
  Four sums;
  const auto term = [&](int c) { return Squares ? values[c] * values[c] : values[c]; };
  const auto plus = [&](float sum, int c) {
    return fma(values[c], Squares ? values[c] : 1.f, sum);
  };
  const auto add = [&](int j) { PO_EACH(c, 4) sums.at[c] = plus(sums.at[c], c + j); };
  const auto add_pair = [&](int j) {
    if (j <= back) add(-j);
    if (j <= ahead) add(j);
  };
  if (lesser(back, ahead) > 2) {
    // Every window holds the middle four, so they share that sum and those that lead up to it.
    sums.at[3] = plus(plus(plus(term(0), 1), 2), 3);
    PO_EACH(j, 3) sums.at[2 - j] = plus(sums.at[3 - j], -1 - j);
    float after = 0;
    PO_EACH(j, 3) after = j ? plus(after, 4 + j) : term(4), sums.at[1 + j] += after;
    add_pair(4);
    return sums;
  }
  PO_EACH(c, 4) sums.at[c] = term(c);
  add_pair(1), add_pair(2);
  if (greater(back, ahead) > 2) add_pair(3), add_pair(4);
  return sums;
}

// base**-beta, for 0 < beta <= 1 and a base that is not below the normal numbers. The whole part
// of the power of two is kept apart, since rounding it with the rest would cost seven bits.
PO_DEVICE float power_of(const Lrn<float>& lrn, float base) {
  constexpr int kRootOfHalf = 0x3f3504f3;
  const int bits = reinterpret_cast<const int&>(base), exponent = (bits - kRootOfHalf) >> 23;
  const float near_one = __int_as_float(bits - exponent * (1 << 23)), e = exponent;
  const float whole = rint(-lrn.beta * e);
  const float rest = fma(-lrn.beta_rest, e, fma(-lrn.beta, e, -whole));
  return quick_exp2(fma(-lrn.beta, quick_log2(near_one), rest)) *
         exp2(base < infinity<float>() ? whole : -base);
}

struct Scaled {
  Four values, shares;
};

// The middle four's `values` times s**-beta. If those are dy, the shares are the gradient's.
PO_DEVICE Scaled scale(const Lrn<float>& lrn, const Twelve& x, const Four& values) {
  const Four sums = sum_windows<true>(x, lrn.below, lrn.above);
  Four bases, roots, factors;
  PO_EACH(c, 4) bases.at[c] = lrn.k + lrn.gain * sums.at[c], roots.at[c] = quick_rsqrt(bases.at[c]);
  if (lrn.beta == 0.75f && lrn.beta_rest == 0) {
    PO_EACH(c, 4) factors.at[c] = roots.at[c] * quick_sqrt(roots.at[c]);
  } else {
    PO_EACH(c, 4) factors.at[c] = power_of(lrn, bases.at[c]);
  }
  Scaled scaled;
  PO_EACH(c, 4) {
    scaled.values.at[c] = values.at[c] * factors.at[c];
    scaled.shares.at[c] = scaled.values.at[c] * (x[c] * roots.at[c] * roots.at[c]);
  }
  return scaled;
}

PO_DEVICE Four gradient_of(const Lrn<float>& lrn, const Four& x, Four direct,
                           const Twelve& shares) {
  const Four sums = sum_windows<false>(shares, lrn.above, lrn.below);
  PO_EACH(c, 4) direct.at[c] -= 2 * lrn.gain * lrn.beta * x.at[c] * sums.at[c];
  return direct;
}

template <int N, bool Gradient>
__global__ void __launch_bounds__(kThreads)
    lrn_walk(const __grid_constant__ LrnWalk<N, Gradient> a) {
  const Lrn<float>& lrn = a.lrn;
  const int channels = lrn.channels.value, inner = lrn.inner;
  for_each_index(a.threads, [&](int sample) {
    const int column = peel(sample, a.columns) * N, first = peel(sample, a.runs) * a.run;
    const int end = lesser(first + a.run, channels), origin = sample * channels * inner + column;
    const auto load = [&](const float* from, int c, Four(&fours)[N]) {
      PO_EACH(j, 4) {
        const Pack<float, N> row = load_pack<N>(from + (origin + c * inner) + i64{j} * inner);
        PO_EACH(n, N) fours[n].at[j] = row.at[n];
      }
    };
    const auto store = [&](int c, const Four(&fours)[N]) {
      PO_EACH(j, 4) {
        Pack<float, N> row;
        PO_EACH(n, N) row.at[n] = fours[n].at[j];
        store_pack(lrn.result + (origin + c * inner) + i64{j} * inner, row);
      }
    };
    Twelve x[N] = {}, shares[N] = {};
    const auto advance_to = [&](int c) {
      Four next[N] = {};
      if (is_below(c, channels)) load(lrn.x, c, next);
      PO_EACH(n, N) x[n].advance(next[n]);
    };

    // The gradient needs the shares of a four on each side of the run, and is written a step late.
    constexpr int kLag = Gradient ? 4 : 0;
    Four direct[N] = {};
    int c = greater(first - kLag, 0);
    advance_to(c - 4), advance_to(c);
#pragma unroll 1
    for (; c < end + kLag; c += 4) {
      Four results[N];
      advance_to(c + 4);
      if constexpr (Gradient) {
        Scaled scaled[N] = {};
        if (c < channels) {
          Four dy[N];
          load(lrn.dy, c, dy);
          PO_EACH(n, N) scaled[n] = scale(lrn, x[n], dy[n]);
        }
        PO_EACH(n, N) shares[n].advance(scaled[n].shares);
        if (c > first) {
          PO_EACH(n, N) results[n] = gradient_of(lrn, x[n].before, direct[n], shares[n]);
          store(c - kLag, results);
        }
        PO_EACH(n, N) direct[n] = scaled[n].values;
      } else {
        PO_EACH(n, N) results[n] = scale(lrn, x[n], x[n].own).values;
        store(c, results);
      }
    }
  });
}

template <bool Gradient>
__global__ void __launch_bounds__(kThreads)
    lrn_packed(const __grid_constant__ LrnPacked<Gradient> a) {
  const Lrn<float>& lrn = a.lrn;
  constexpr int kWriters = kLrnWriters<Gradient>;
  for_each_index((a.fours + kWriters - 1) / kWriters * kWarp, [&](int thread) {
    const int place = thread % kWarp - Gradient, wanted = thread / kWarp * kWriters + place;
    const int four = lesser(greater(wanted, 0), a.fours - 1), at = 4 * four;
    int sample = four;
    const int within = peel(sample, a.per_sample);
    const bool has_before = within > 0, has_after = within + 1 < a.per_sample.value;
    const Twelve x{has_before ? load_pack<4>(lrn.x + at - 4) : Four{}, load_pack<4>(lrn.x + at),
                   has_after ? load_pack<4>(lrn.x + at + 4) : Four{}};
    const Scaled scaled = scale(lrn, x, Gradient ? load_pack<4>(lrn.dy + at) : x.own);
    Four result = scaled.values;
    if constexpr (Gradient) {
      Twelve shares{{}, scaled.shares, {}};
      PO_EACH(c, 4) {
        const float before = __shfl_up_sync(kAllLanes, scaled.shares.at[c], 1);
        const float after = __shfl_down_sync(kAllLanes, scaled.shares.at[c], 1);
        shares.before.at[c] = has_before ? before : 0, shares.after.at[c] = has_after ? after : 0;
      }
      result = gradient_of(lrn, x.own, result, shares);
    }
    if (is_below(place, kWriters) && wanted == four) store_pack(lrn.result + at, result);
  });
}

}  // namespace po::cuda

#else
#include <limits>

#include "cuda_src/host/aligned.h"

namespace po::cuda {
namespace {

// A long run repeats less of its neighbours' work. A short one gives a small layer more threads.
constexpr int kLongRun = 48, kShortRun = 16, kEnoughThreads = 1 << 16;

template <int N, bool Gradient>
void walk(Session& session, const Lrn<float>& lrn) {
  const i64 channels = lrn.channels.value, columns = lrn.inner / N;
  const int run = lrn.rows * columns / kLongRun >= kEnoughThreads ? kLongRun : kShortRun;
  const i64 runs = ceil_div(channels, run), threads = lrn.rows / channels * runs * columns;
  launch(session, blocks_for(threads),
         LrnWalk<N, Gradient>{lrn, divisor<int>(columns), divisor<int>(runs), run, int(threads)});
}

template <bool Gradient>
void start(Session& session, const Lrn<float>& lrn) {
  if (lrn.inner > 1)
    return lrn.inner % 4 ? walk<1, Gradient>(session, lrn) : walk<4, Gradient>(session, lrn);
  const int fours = lrn.rows / 4;
  launch(session, blocks_for(ceil_div(fours, kLrnWriters<Gradient>) * kWarp),
         LrnPacked<Gradient>{lrn, divisor<int>(lrn.channels.value / 4), fours});
}

}  // namespace

bool launch_narrow_lrn(Session& session, Lrn<float> lrn) {
  const i64 size = lrn.rows * lrn.inner;
  // With only a few columns, a warp's accesses would be scattered.
  const bool coalesced = lrn.inner == 1 || lrn.inner >= kWarp / 2;
  const bool quick_power =
      lrn.beta > 0 && lrn.beta <= 1 && lrn.k >= std::numeric_limits<float>::min();
  if (!coalesced || !quick_power || std::max(lrn.below, lrn.above) > 4) return false;
  if (lrn.channels.value % 4 || size > kMostIntElements || overrides.wide) return false;
  if (lrn.inner == 1 || lrn.inner % 4 == 0) {
    lrn.x = aligned_or_copied<4>(session, lrn.x, size);
    lrn.dy = aligned_or_copied<4>(session, lrn.dy, size);
  }
  lrn.dy ? start<true>(session, lrn) : start<false>(session, lrn);
  return true;
}

}  // namespace po::cuda
#endif
