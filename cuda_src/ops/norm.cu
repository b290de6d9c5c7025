// The norms. In general one kernel sums strips of x, a second adds their sums in a fixed order, and
// a third applies the result. Where a set is a row, one kernel does all three.
#include "cuda_src/ops/activations.cuh"
#include "cuda_src/ops/approximate.cuh"
#include "cuda_src/ops/norm.h"
#include "cuda_src/ops/team_sum.cuh"

namespace po::cuda {

#define PO_EACH_VALUE(i) _Pragma("unroll") for (int i = 0; i < N; ++i)

template <class T>
struct SetScale {
  PO_DEVICE T normalized(T x) const { return ((x - mean) - remainder) * inverse; }
  T mean, remainder, inverse;
};

template <class T, class I>
PO_DEVICE SetScale<T> scale_of(const norm::Problem<T>& p, I set) {
  return {p.mean[set], p.remainder[set], p.inverse_deviation(set)};
}

// What N neighbouring values are normalised with.
template <class T, int N>
struct NormFactors {
  SetScale<T> scale[N];
  Pack<T, N> weight, bias;
};

template <class T, int N>
struct NormInputs {
  Pack<T, N> x, residual, dy;
};

template <int N, bool kBackward, class T, class I>
PO_DEVICE NormInputs<T, N> inputs_at(const norm::Problem<T>& p, I at) {
  NormInputs<T, N> in{load_pack<N>(p.x + at), {}, {}};
  if (p.residual) in.residual = load_pack<N>(p.residual + at);
  if constexpr (kBackward) in.dy = load_pack<N>(p.dy + at);
  return in;
}

template <class T>
struct NormMath : ScalarMath<T> {};

#ifdef __CUDA_ARCH__
// With the exact exp and division, SiLU would cost more than the norm's own work. The card's
// approximate ones err about as much as the rounding of z already does.
template <>
struct NormMath<float> : ScalarMath<float> {
  struct Denominator {
    friend PO_DEVICE float operator/(float numerator, Denominator d) {
      return numerator * quick_reciprocal(d.value);
    }
    float value;
  };

  static PO_DEVICE Denominator one_plus_exp(float x) {
    constexpr float kLog2OfE = 1.44269504f;
    return {1 + quick_exp2(x * kLog2OfE)};
  }
};
#endif

// Gives y, or backward dz. The activation is chosen once for all N values.
template <bool kBackward, class T, int N>
PO_DEVICE Pack<T, N> through_activation(const norm::Problem<T>& p, const NormFactors<T, N>& f,
                                        const NormInputs<T, N>& in, Pack<T, N>& normalized) {
  Pack<T, N> z;
  PO_EACH_VALUE(i) {
    normalized.at[i] = f.scale[i].normalized(in.x.at[i]);
    z.at[i] = normalized.at[i] * f.weight.at[i] + f.bias.at[i] + in.residual.at[i];
  }
  return activations::with_formula<T, T, NormMath<T>>(p.activation, [&](auto formula) {
    PO_EACH_VALUE(i) {
      z.at[i] = kBackward ? formula.gradient(z.at[i], in.dy.at[i]) : formula.value(z.at[i]);
    }
    return z;
  });
}

// The means of FinishNormSums, for N values.
template <class T, int N>
struct NormMeans {
  T plain[N], weighted[N];
};

template <bool kBackward, class T, int N, class I>
PO_DEVICE void apply_at(const norm::Problem<T>& p, const NormFactors<T, N>& f,
                        const NormMeans<T, N>& means, const NormInputs<T, N>& in, I at) {
  Pack<T, N> normalized;
  const Pack<T, N> result = through_activation<kBackward>(p, f, in, normalized);
  if constexpr (kBackward) {
    Pack<T, N> dx;
    PO_EACH_VALUE(i) {
      const T through_means = p.own ? means.plain[i] + normalized.at[i] * means.weighted[i] : 0;
      dx.at[i] = (result.at[i] * f.weight.at[i] - through_means) * f.scale[i].inverse;
    }
    store_pack(p.dx + at, dx);
    if (p.dresidual) store_pack(p.dresidual + at, result);
  } else {
    store_pack(p.y + at, result);
  }
}

// A thread's share of a strip: the offsets from `first` up to `end`, `stride` apart.
template <int N, class I>
struct StripWalk {
  using U = Unsigned<I>;

  PO_DEVICE StripWalk(const NormStrips<I>& s, I task) : part(task) {
    const int lanes = 1 << s.lane_bits, turns = kThreads >> s.lane_bits;
    turn = threadIdx.x >> s.lane_bits;
    strip = (peel(part, s.blocks_across) << s.lane_bits) + (threadIdx.x & (lanes - 1));
    I slab = lesser(strip, s.strips - 1);
    const U column = peel(slab, s.slab_strips) * N, start = slab * s.slab_size;
    stride = U(s.width) * turns;
    first = start + U(part * (turns * s.steps) + turn) * s.width + column;
    end = strip < s.strips ? lesser(start + s.slab_size, first + s.steps * stride) : 0;
  }

  // Calls use(load(offset), offset), with the next kAhead loads already under way.
  template <int kAhead, class Load, class Use>
  PO_DEVICE void for_each(const Load& load, const Use& use) const {
    decltype(load(first)) next[kAhead] = {}, loaded[kAhead];
    const auto start_loads = [&](U at) {
#pragma unroll
      for (int k = 0; k < kAhead; ++k, at += stride) {
        loaded[k] = next[k];
        if (at < end) next[k] = load(at);
      }
    };
    start_loads(first);
#pragma unroll 1
    for (U at = first; at < end;) {
      start_loads(at + kAhead * stride);
#pragma unroll
      for (int k = 0; k < kAhead; ++k, at += stride) {
        if (k == 0 || at < end) use(loaded[k], at);
      }
    }
  }

  I part, strip;
  U first, end, stride;
  int turn;
};

// For each of the N values from an offset, calls fresh(i, set, channel, the offset at which the set
// starts) or, if value i has the channel of the one before, same(i).
template <int N, class T, class I, class Fresh, class Same>
PO_DEVICE void for_each_column(const norm::Problem<T>& p, const NormStrips<I>& s, I at,
                               const Fresh& fresh, const Same& same) {
  I place = peel(at, s.inner), group = peel(at, s.channels);
  const I sample = at / s.outer;
  I channel = sample / s.samples * s.channels.value + group;
  I member = peel(group, s.group_channels), set = sample * p.view.groups + group;
  const I set_length = s.group_channels.value * s.inner.value;
  I start = sample * s.outer.value * s.channels.value * s.inner.value + group * set_length;
  fresh(0, set, channel, start);
  PO_EACH_VALUE(i) if (i > 0) same(i);
  if (s.inner.value % N == 0) return;
  PO_EACH_VALUE(i) {
    if (i == 0) continue;
    if (++place < s.inner.value) {
      same(i);
      continue;
    }
    place = 0;
    if (++member == s.group_channels.value) member = 0, ++set, start += set_length;
    fresh(i, set, ++channel, start);
  }
}

// Also gives each value's set.
template <int N, class T, class I>
PO_DEVICE NormFactors<T, N> factors_at(const norm::Problem<T>& p, const NormStrips<I>& s, I at,
                                       I (&sets)[N]) {
  NormFactors<T, N> f;
  for_each_column<N>(
      p, s, at,
      [&](int i, I set, I channel, I) {
        sets[i] = set, f.scale[i] = scale_of(p, set);
        f.weight.at[i] = p.weight[channel], f.bias.at[i] = p.bias[channel];
      },
      [&](int i) {
        sets[i] = sets[i - 1], f.scale[i] = f.scale[i - 1];
        f.weight.at[i] = f.weight.at[i - 1], f.bias.at[i] = f.bias.at[i - 1];
      });
  return f;
}

// Sums in double, and about a value of the set, lose nothing to a large mean.
template <class T, int N, class I>
PO_DEVICE void sum_moments(const SumNormStrips<T, N, I>& a, const StripWalk<N, I>& walk,
                           double (&firsts)[N], double (&seconds)[N]) {
  double pivots[N];
  for_each_column<N>(
      a.p, a.strips, I(walk.first),
      [&](int i, I, I, I start) { pivots[i] = a.p.centered ? a.p.x[start] : 0; },
      [&](int i) { pivots[i] = pivots[i - 1]; });
  walk.template for_each<4>([&](I at) { return load_pack<N>(a.p.x + at); },
                            [&](const Pack<T, N>& x, I) {
                              PO_EACH_VALUE(i) {
                                const double d = x.at[i] - pivots[i];
                                firsts[i] += d, seconds[i] += d * d;
                              }
                            });
}

// A thread has few terms, so it adds them in T.
template <class T, int N, class I>
PO_DEVICE void sum_gradients(const SumNormStrips<T, N, I>& a, const StripWalk<N, I>& walk,
                             double (&firsts)[N], double (&seconds)[N]) {
  I sets[N];
  NormFactors<T, N> f = factors_at<N>(a.p, a.strips, I(walk.first), sets);
  T plain[N] = {}, weighted[N] = {};
  walk.template for_each<1>(
      [&](I at) { return inputs_at<N, true>(a.p, at); },
      [&](const NormInputs<T, N>& in, I) {
        if (a.rows_are_samples) {
          const SetScale<T> scale = scale_of(a.p, sets[0]);
          PO_EACH_VALUE(i) f.scale[i] = scale;
          sets[0] += a.p.view.groups * (kThreads >> a.strips.lane_bits);
        }
        Pack<T, N> normalized;
        const Pack<T, N> dz = through_activation<true>(a.p, f, in, normalized);
        PO_EACH_VALUE(i) plain[i] += dz.at[i], weighted[i] += dz.at[i] * normalized.at[i];
      });
  PO_EACH_VALUE(i) firsts[i] = plain[i], seconds[i] = weighted[i];
}

// Without the second bound, the compiler spills a few registers to fit more blocks.
template <class T, int N, class I>
__global__ void __launch_bounds__(kThreads, 2)
    sum_norm_strips(const __grid_constant__ SumNormStrips<T, N, I> a) {
  __shared__ Pack<double, 2> shared[N][kThreads];
  const NormStrips<I>& s = a.strips;
  const int t = threadIdx.x, lanes = 1 << s.lane_bits;
  const StripWalk<N, I> walk(s, blockIdx.x);
  double firsts[N] = {}, seconds[N] = {};
  if (walk.first < walk.end) {
    a.p.dy ? sum_gradients(a, walk, firsts, seconds) : sum_moments(a, walk, firsts, seconds);
  }
  const bool by_columns = a.cell_bits < 0;
  const int cell_lanes = by_columns ? 1 : 1 << a.cell_bits, sums = by_columns ? N : 1;
  if (by_columns) {
    PO_EACH_VALUE(i) shared[i][t] = {firsts[i], seconds[i]};
  } else {
    PO_EACH_VALUE(i) if (i > 0) firsts[0] += firsts[i], seconds[0] += seconds[i];
    shared[0][t] = {sum_within_warp(firsts[0], cell_lanes),
                    sum_within_warp(seconds[0], cell_lanes)};
  }
  __syncthreads();
  if (walk.strip >= s.strips || (t & (cell_lanes - 1))) return;
  const I cell = by_columns ? walk.strip * N : walk.strip >> a.cell_bits;
#pragma unroll 1
  for (int i = walk.turn; i < sums; i += kThreads >> s.lane_bits) {
    Pack<double, 2> sum{};
#pragma unroll 1
    for (int other = t & (lanes - 1); other < kThreads; other += lanes) {
      sum.at[0] += shared[i][other].at[0], sum.at[1] += shared[i][other].at[1];
    }
    store_pack(a.partial + 2 * (walk.part * a.cells + cell + i), sum);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    finish_norm_sums(const __grid_constant__ FinishNormSums<T> a) {
  __shared__ double scratch[kThreads / kWarp];
  const norm::Problem<T>& p = a.p;
  const bool of_channels = blockIdx.y == 1, is_weighted = p.dy && !of_channels;
  const NormTotals& s = a.totals[blockIdx.y];
  const i64 first_total = i64(blockIdx.x) * (kThreads >> s.team_bits);
  if (first_total >= s.count) return;
  const int team = 1 << s.team_bits, member = threadIdx.x & (team - 1);
  const i64 total = first_total + (threadIdx.x >> s.team_bits);
  i64 block = total;
  const i64 across = peel(block, s.across);
  const i64 channel = block / a.samples * p.view.channels + across * a.group_channels;
  double first = 0, second = 0;
  for (i64 term = member; total < s.count && term < s.terms; term += team) {
    i64 part = term;
    const i64 along = peel(part, s.length), row = block * s.rows.value + peel(part, s.rows);
    const i64 cell = (row * s.across.value + across) * s.length.value + along;
    const Pack<double, 2> sums = load_pack<2>(a.partial + 2 * (part * a.cells + cell));
    const double weight = is_weighted ? p.weight[channel + along / a.channel_cells] : 1;
    first += weight * sums.at[0], second += weight * sums.at[1];
  }
  first = team_sum(first, team, scratch), second = team_sum(second, team, scratch);
  if (member > 0 || total >= s.count) return;
  if (of_channels) {
    p.dbias[total] = T(first), p.dweight[total] = T(second);
  } else if (p.dy) {
    a.means[2 * total] = p.centered ? T(first * a.share) : 0;
    a.means[2 * total + 1] = T(second * a.share);
  } else {
    const i64 start = block * p.view.outer * p.view.channels + across * a.group_channels;
    const T pivot = p.centered && s.terms > 0 ? p.x[start * p.view.inner] : 0;
    p.set_statistics(total, pivot, first * a.share, second * a.share);
  }
}

template <bool kBackward, class T, int N, class I>
PO_DEVICE void apply_strip(const ApplyNormStrips<T, N, I>& a, const StripWalk<N, I>& walk,
                           const NormFactors<T, N>& f, const NormMeans<T, N>& means) {
  walk.template for_each<kBackward || N == 1 ? 1 : 2>(
      [&](I at) { return inputs_at<N, kBackward>(a.p, at); },
      [&](const NormInputs<T, N>& in, I at) { apply_at<kBackward>(a.p, f, means, in, at); });
}

template <class T, int N, class I>
__global__ void __launch_bounds__(kThreads, 2)
    apply_norm_strips(const __grid_constant__ ApplyNormStrips<T, N, I> a) {
  const StripWalk<N, I> walk(a.strips, blockIdx.x);
  if (walk.first >= walk.end) return;
  I sets[N];
  const NormFactors<T, N> f = factors_at<N>(a.p, a.strips, I(walk.first), sets);
  NormMeans<T, N> means{};
  if (a.p.y) return apply_strip<false>(a, walk, f, means);
  if (a.means) {
    PO_EACH_VALUE(i) {
      const Pack<T, 2> pair = load_pack<2>(a.means + 2 * sets[i]);
      means.plain[i] = pair.at[0], means.weighted[i] = pair.at[1];
    }
  }
  apply_strip<true>(a, walk, f, means);
}

// A member's share of a row. The second pass over it finds it in the cache.
template <class T, int N, class I>
struct RowWalk {
  PO_DEVICE explicit RowWalk(const NormRows<T, N, I>& a) : p(a.p), team(1 << a.team_bits) {
    set = I(blockIdx.x) * (kThreads >> a.team_bits) + (threadIdx.x >> a.team_bits);
    first = (threadIdx.x & (team - 1)) * N;
    // A team past the last set has nothing to do but join in the sums.
    end = set < a.sets ? a.length : 0, set = lesser(set, a.sets - 1);
    I sample = set;
    const I group = peel(sample, a.groups);
    start = set * a.length, channel = sample / a.samples * p.view.channels + group * a.length;
  }

  // Calls body(factors, inputs, offset).
  template <bool kBackward, class Body>
  PO_DEVICE void for_each(const SetScale<T>& scale, const Body& body) const {
    NormFactors<T, N> f;
    PO_EACH_VALUE(i) f.scale[i] = scale;
#pragma unroll 1
    for (int j = first; j < end; j += team * N) {
      f.weight = load_pack<N>(p.weight + channel + j), f.bias = load_pack<N>(p.bias + channel + j);
      body(f, inputs_at<N, kBackward>(p, start + j), start + j);
    }
  }

  template <bool kBackward>
  PO_DEVICE void apply(const SetScale<T>& scale, T plain = 0, T weighted = 0) const {
    NormMeans<T, N> means;
    PO_EACH_VALUE(i) means.plain[i] = plain, means.weighted[i] = weighted;
    for_each<kBackward>(scale, [&](const auto& f, const auto& in, I at) {
      apply_at<kBackward>(p, f, means, in, at);
    });
  }

  const norm::Problem<T>& p;
  I set, start, channel;
  int team, first, end;
};

template <class T, int N, class I>
PO_DEVICE SetScale<T> measure_row(const NormRows<T, N, I>& a, const RowWalk<T, N, I>& row,
                                  double* scratch) {
  const T* const x = a.p.x + row.start;
  const T pivot = a.p.centered ? x[0] : 0;
  double first = 0, second = 0;
#pragma unroll 1
  for (int j = row.first; j < row.end; j += row.team * N) {
    const Pack<T, N> values = load_pack<N>(x + j);
    PO_EACH_VALUE(i) {
      const double d = double(values.at[i]) - pivot;
      first += d, second += d * d;
    }
  }
  first = team_sum(first, row.team, scratch), second = team_sum(second, row.team, scratch);
  // Every member needs the statistics, so each works them out in its own registers.
  T mean, variance, remainder;
  norm::Problem<T> own = a.p;
  own.mean = &mean, own.variance = &variance, own.remainder = &remainder;
  own.set_statistics(0, pivot, first * a.share, second * a.share);
  if (row.first == 0 && row.end > 0) {
    a.p.mean[row.set] = mean, a.p.variance[row.set] = variance, a.p.remainder[row.set] = remainder;
  }
  return scale_of(own, 0);
}

template <class T, int N, class I>
__global__ void __launch_bounds__(kThreads, 2)
    norm_rows(const __grid_constant__ NormRows<T, N, I> a) {
  __shared__ double scratch[kThreads / kWarp];
  const norm::Problem<T>& p = a.p;
  const RowWalk<T, N, I> row(a);
  const SetScale<T> scale = p.measures ? measure_row(a, row, scratch) : scale_of(p, row.set);
  if (p.y) row.template apply<false>(scale);
  if (!p.dx) return;
  double first = 0, second = 0;
  if (p.own) {
    row.template for_each<true>(scale, [&](const auto& f, const auto& in, I) {
      Pack<T, N> normalized;
      const Pack<T, N> dz = through_activation<true>(p, f, in, normalized);
      T plain = 0, weighted = 0;
      PO_EACH_VALUE(i) {
        const T term = dz.at[i] * f.weight.at[i];
        plain += term, weighted += term * normalized.at[i];
      }
      first += plain, second += weighted;
    });
    first = team_sum(first, row.team, scratch), second = team_sum(second, row.team, scratch);
  }
  row.template apply<true>(scale, p.centered ? T(first * a.share) : 0, T(second * a.share));
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    running_averages(const __grid_constant__ RunningAverages<T> a) {
  for_each_index(a.size, [&](i64 c) {
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      a.result[k][c] = T(a.old_share * a.old[k][c] + a.batch_share[k] * a.batch[k][c]);
    }
  });
}

}  // namespace po::cuda
