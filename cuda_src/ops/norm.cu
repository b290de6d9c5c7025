// The norms: sums in double, which a second kernel finishes, and then a thread for each element.
#include "common_src/ops/norm.h"
#include "cuda_src/operation.h"

namespace po::cuda {

enum class NormSum {
  kMoments,     // For each set: x less the set's first value, and its square.
  kParameters,  // For each channel: dz, and dz times the normalised x.
  kStatistics   // For each set: the same two, times the weight.
};

// A problem, with what it takes to find an element's set and channel.
template <class T>
struct NormIndex {
  norm::Problem<T> p;
  Divisor<i64> inner, channels, outer, samples, group_channels;
};

// x is seen as (blocks, rows, across, length). Each pair of sums is over the rows and the length.
struct NormSums {
  NormSum what;
  i64 count, rows, across, length;  // count = blocks * across
  // A block's threads are (row, pair, lane), so that they follow the memory. All are powers of two.
  int lanes, pairs;
  i64 row_parts, length_parts;
  double* partial;  // (parts, count, 2)
};

template <class T>
struct SumForNorm {
  PO_KERNEL("norm.cu", sum_for_norm);
  NormIndex<T> index;
  NormSums sums;
};

// `means` is (sets, 2), or null: those of NormSum::kStatistics. Where each channel is one set, as
// in a batch norm, they follow from the parameters' sums.
template <class T>
struct FinishNormSums {
  PO_KERNEL("norm.cu", finish_norm_sums);
  norm::Problem<T> p;
  NormSums sums;
  T* means;
};

// Gives y, or else dx and any dresidual.
template <class T>
struct ApplyNorm {
  PO_KERNEL("norm.cu", apply_norm);
  NormIndex<T> index;
  const T* means;
};

template <class T>
struct RunningAverage {
  PO_KERNEL("norm.cu", running_average);
  const T *old, *batch;
  T* result;
  i64 size;
  double old_share, batch_share;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
#include "cuda_src/ops/activations.cuh"

namespace po::cuda {

template <class T>
struct NormElement {
  PO_DEVICE NormElement(const NormIndex<T>& a, i64 at) {
    const norm::Problem<T>& p = a.p;
    i64 rest = at / a.inner;
    const i64 c = peel(rest, a.channels), sample = rest / a.outer;
    const i64 channel = sample / a.samples * p.view.channels + c;
    set = sample * p.view.groups + c / a.group_channels;
    weight = p.weight[channel], inverse = p.inverse_deviation(set);
    normalized = ((p.x[at] - p.mean[set]) - p.remainder[set]) * inverse;
    z = normalized * weight + p.bias[channel] + (p.residual ? p.residual[at] : 0);
    dz = p.dy ? activation_gradient(p.activation, z, p.dy[at]) : 0;
  }

  i64 set;
  T weight, inverse, normalized, z, dz;
};

PO_DEVICE i64 first_of_pair(const NormSums& s, i64 pair) {
  return (pair / s.across * s.rows * s.across + pair % s.across) * s.length;
}

// Sums about a value of the set lose nothing to a large mean.
template <class T>
PO_DEVICE T pivot_of(const norm::Problem<T>& p, const NormSums& s, i64 set) {
  return p.centered && s.rows * s.length > 0 ? p.x[first_of_pair(s, set)] : 0;
}

// Without the second bound, the compiler spills a few registers to fit more blocks.
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    sum_for_norm(const __grid_constant__ SumForNorm<T> a) {
  __shared__ double firsts[kThreads], seconds[kThreads];
  const NormSums& s = a.sums;
  const norm::Problem<T>& p = a.index.p;
  const int t = threadIdx.x, lane = t % s.lanes, row = t / (s.lanes * s.pairs);
  const int block_rows = kThreads / (s.lanes * s.pairs);
  const i64 columns = (s.count + s.pairs - 1) / s.pairs;
  for (i64 task = blockIdx.x; task < columns * s.row_parts * s.length_parts; task += gridDim.x) {
    const i64 part = task / columns, pair = task % columns * s.pairs + t / s.lanes % s.pairs;
    double first = 0, second = 0;
    if (pair < s.count) {
      const i64 origin = first_of_pair(s, pair);
      const double pivot = s.what == NormSum::kMoments ? pivot_of(p, s, pair) : 0;
      for (i64 r = row + part / s.length_parts * block_rows; r < s.rows;
           r += block_rows * s.row_parts) {
        for (i64 j = lane + part % s.length_parts * s.lanes; j < s.length;
             j += s.lanes * s.length_parts) {
          const i64 at = origin + r * s.across * s.length + j;
          if (s.what == NormSum::kMoments) {
            const double d = p.x[at] - pivot;
            first += d, second += d * d;
          } else {
            const NormElement<T> e(a.index, at);
            const T term = s.what == NormSum::kStatistics ? e.dz * e.weight : e.dz;
            first += term, second += term * e.normalized;
          }
        }
      }
    }
    firsts[t] = first, seconds[t] = second;
    for (int apart = kThreads / 2; apart > 0; apart /= 2) {
      if (apart >= s.lanes && apart < s.lanes * s.pairs) continue;
      __syncthreads();
      if (!(t & apart)) firsts[t] += firsts[t + apart], seconds[t] += seconds[t + apart];
    }
    if (lane == 0 && row == 0 && pair < s.count) {
      double* const result = s.partial + 2 * (part * s.count + pair);
      result[0] = firsts[t], result[1] = seconds[t];
    }
    __syncthreads();
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    finish_norm_sums(const __grid_constant__ FinishNormSums<T> a) {
  const NormSums& s = a.sums;
  for_each_index(s.count, [&](i64 pair) {
    double first = 0, second = 0;
    for (i64 part = 0; part < s.row_parts * s.length_parts; ++part) {
      first += s.partial[2 * (part * s.count + pair)];
      second += s.partial[2 * (part * s.count + pair) + 1];
    }
    const double size = greater<i64>(s.rows * s.length, 1);
    if (s.what == NormSum::kMoments) {
      a.p.set_statistics(pair, pivot_of(a.p, s, pair), first / size, second / size);
      return;
    }
    if (s.what == NormSum::kParameters) {
      a.p.dbias[pair] = T(first), a.p.dweight[pair] = T(second);
      first *= a.p.weight[pair], second *= a.p.weight[pair];
    }
    if (a.means) {
      a.means[2 * pair] = a.p.centered ? T(first / size) : 0;
      a.means[2 * pair + 1] = T(second / size);
    }
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads) apply_norm(const __grid_constant__ ApplyNorm<T> a) {
  const norm::Problem<T>& p = a.index.p;
  for_each_index(p.view.elements(), [&](i64 at) {
    const NormElement<T> e(a.index, at);
    if (p.y) {
      p.y[at] = activated(p.activation, e.z);
      return;
    }
    const T through_statistics =
        p.own ? a.means[2 * e.set] + e.normalized * a.means[2 * e.set + 1] : 0;
    p.dx[at] = (e.dz * e.weight - through_statistics) * e.inverse;
    if (p.dresidual) p.dresidual[at] = e.dz;
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    running_average(const __grid_constant__ RunningAverage<T> a) {
  for_each_index(
      a.size, [&](i64 c) { a.result[c] = T(a.old_share * a.old[c] + a.batch_share * a.batch[c]); });
}

}  // namespace po::cuda

#else
namespace po::cuda {
namespace {

int power_of_two_for(i64 size, int most) {
  int power = 1;
  while (power < size && power < most) power *= 2;
  return power;
}

template <class T>
void sum(Session& session, const NormIndex<T>& index, NormSum what, T* means = nullptr) {
  // Fewer would not pay for the block's own reduction.
  constexpr i64 kLeastTermsPerThread = 16;
  const norm::View& v = index.p.view;
  NormSums s{};
  s.what = what;
  if (what == NormSum::kParameters) {
    s.count = v.stacks * v.channels, s.across = v.channels;
    s.rows = v.samples * v.outer, s.length = v.inner;
  } else {
    s.count = v.sets(), s.across = v.groups;
    s.rows = v.outer, s.length = index.group_channels.value * v.inner;
  }
  if (s.count == 0) return;
  s.lanes = power_of_two_for(s.length, s.length < kLeastTermsPerThread * kWarp ? kWarp : kThreads);
  // Neighbouring pairs fill up a warp, and then take the threads that the rows cannot use.
  const int rest = kThreads / s.lanes, least_pairs = power_of_two_for(s.across, kWarp / s.lanes);
  s.pairs = std::max(least_pairs, rest / power_of_two_for(s.rows, rest));
  const i64 columns = ceil_div(s.count, s.pairs), block_rows = rest / s.pairs;
  const i64 row_steps = ceil_div(s.rows, block_rows), length_steps = ceil_div(s.length, s.lanes);
  const i64 parts = std::clamp<i64>(row_steps * length_steps / kLeastTermsPerThread, 1,
                                    ceil_div(kEnoughBlocks, columns));
  s.row_parts = std::clamp<i64>(row_steps, 1, parts), s.length_parts = parts / s.row_parts;
  s.partial = session.workspace<double>(2 * parts * s.count);
  launch(session, columns * s.row_parts * s.length_parts, SumForNorm<T>{index, s});
  launch(session, blocks_for(s.count), FinishNormSums<T>{index.p, s, means});
}

template <norm::Pass kPass>
void launch_norm(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const norm::Problem<T> p = norm::problem_of<T>(kPass, call, session);
    const norm::View& v = p.view;
    const NormIndex<T> index{p,
                             divisor<i64>(v.inner),
                             divisor<i64>(v.channels),
                             divisor<i64>(v.outer),
                             divisor<i64>(v.samples),
                             divisor<i64>(v.groups ? v.group_channels() : 0)};
    if (p.measures) sum(session, index, NormSum::kMoments);
    const bool is_empty = v.elements() == 0,
               sets_are_channels = v.samples == 1 && v.groups == v.channels;
    T* const means = p.dx && p.own && !is_empty ? session.workspace<T>(2 * v.sets()) : nullptr;
    if (kPass == norm::Pass::kGradient)
      sum(session, index, NormSum::kParameters, sets_are_channels ? means : nullptr);
    if (means && !sets_are_channels) sum(session, index, NormSum::kStatistics, means);
    if (is_empty || !(p.y || p.dx)) return;
    launch(session, blocks_for(v.elements()), ApplyNorm<T>{index, means});
  });
}

void launch_running_averages(Session& session, const po_call& call) {
  const norm::RunningWeights weights = norm::running_weights(call);
  const i64 size = Shape(call.outputs[0]).elements();
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    for (int k : {0, 1}) {
      launch(session, blocks_for(size),
             RunningAverage<T>{session.input<T>(k), session.input<T>(2 + k), session.output<T>(k),
                               size, weights.old, k ? weights.variance : weights.mean});
    }
  });
}

const Launcher launchers[] = {{"moments", launch_norm<norm::Pass::kMoments>},
                              {"normalize", launch_norm<norm::Pass::kApply>},
                              {"measure_and_normalize", launch_norm<norm::Pass::kBoth>},
                              {"normalize_grad", launch_norm<norm::Pass::kGradient>},
                              {"running_averages", launch_running_averages}};

}  // namespace
}  // namespace po::cuda
#endif
