// Running sums and products along one axis. A team goes along each line, and each of its threads
// takes kRun neighbouring elements at a time.
//
// A line that is split among blocks takes two launches. The first gives only each part's total,
// and the second starts each part from the running totals of those before it.
#pragma once

#include "cuda_src/graph/teams.cuh"

namespace po::cuda {

inline constexpr int kRun = 4;

template <class Rule>
struct AccumulateArguments {
  const char* from;
  char* to;                      // Null in the first of two launches.
  typename Rule::State* totals;  // (lines, parts), or null if there is one part.
  i64 from_stride, to_stride;    // Along a line, in bytes.
  Teams teams;
  typename Rule::Lines lines;
};

// Gives `carried` joined with the values of the team's earlier members, and then joins the whole
// team's values to `carried`. Every thread of the block must call this.
template <class Rule, class State>
PO_DEVICE State scan_team(const Teams& teams, State value, State& carried, State* of_thread) {
  const int thread = threadIdx.x, apart = teams.apart(), span = teams.span();
  const int in_warp = lesser(span, kWarp), place = thread & (in_warp - 1);
  State earlier = Rule::start(), before = carried;
#pragma unroll 1
  for (int distance = apart; distance < in_warp; distance *= 2) {
    const State other = __shfl_up_sync(kAllLanes, value, distance);
    if (place >= distance) value = Rule::join(other, value);
  }
  if (apart < in_warp) {
    const State other = __shfl_up_sync(kAllLanes, value, apart);
    if (place >= apart) earlier = other;
  }
  const int first = thread - teams.member() * apart, step = greater(apart, in_warp);
  if (span <= kWarp) {
    carried = Rule::join(carried, __shfl_sync(kAllLanes, value, first + span - apart));
    return Rule::join(before, earlier);
  }
  // The team's last member in each warp now has the total of those in that warp.
  of_thread[thread] = value;
  __syncthreads();
#pragma unroll 1
  for (int last = first + step - apart; last < first + span; last += step) {
    carried = Rule::join(carried, of_thread[last]);
    if (last < thread) before = carried;
  }
  __syncthreads();
  return Rule::join(before, earlier);
}

// Whether a thread's run is made of whole, aligned packs.
template <class T>
PO_DEVICE bool is_packed(const char* run, i64 stride, bool whole) {
  constexpr unsigned kBytes = kRun * sizeof(T) < 16 ? kRun * sizeof(T) : 16;
  return whole && stride == sizeof(T) && reinterpret_cast<unsigned long>(run) % kBytes == 0;
}

// Unless told how few blocks will do, NVRTC 13.0 spills to save registers.
template <class Rule>
__global__ void __launch_bounds__(kThreads, 4)
    accumulate(const __grid_constant__ AccumulateArguments<Rule> a) {
  using I = typename Rule::Index;
  using T = typename Rule::Value;
  using State = typename Rule::State;
  constexpr int kWidth = kPack<T> < kRun ? kPack<T> : kRun;
  __shared__ State of_thread[kThreads];
  const Teams& teams = a.teams;
  teams.for_each_task<I>([&](I line, I part, I begin, I end) {
    const bool real = line < I(teams.lines);
    const auto offsets = a.lines.offsets(real ? line : 0);
    const i64 task = line * teams.parts + part;
    State carried = real && a.to && part > 0 ? a.totals[task - 1] : Rule::start();
    // A total needs no scan until its end. A product keeps its order, lest a share overflow.
    const bool only_adds_up = Rule::kAdds && !a.to;
    for (I start = begin; start < end; start += teams.size() * kRun) {
      const I i = start + teams.member() * kRun, count = real ? end - i : 0;
      const char* const from = a.from + offsets.of[0] + i * a.from_stride;
      State run[kRun];
      if (is_packed<T>(from, a.from_stride, count >= kRun)) {
#pragma unroll
        for (int p = 0; p < kRun; p += kWidth) {
          const auto pack = load_pack<kWidth>(reinterpret_cast<const T*>(from) + p);
#pragma unroll
          for (int j = 0; j < kWidth; ++j) run[p + j] = pack.at[j];
        }
      } else {
#pragma unroll
        for (int j = 0; j < kRun; ++j) {
          run[j] = j < count ? State(*reinterpret_cast<const T*>(from + j * a.from_stride))
                             : Rule::start();
        }
      }
      State total = run[0];
#pragma unroll
      for (int j = 1; j < kRun; ++j) total = Rule::join(total, run[j]);
      if (only_adds_up) {
        carried = Rule::join(carried, total);
        continue;
      }
      State running =
          teams.size() > 1 ? scan_team<Rule>(teams, total, carried, of_thread) : carried;
#pragma unroll
      for (State& value : run) value = running = Rule::join(running, value);
      // A thread that has a line to itself keeps NumPy's order.
      if (teams.size() == 1) carried = running;
      if (!a.to) continue;
      char* const to = a.to + offsets.of[1] + i * a.to_stride;
      if (is_packed<T>(to, a.to_stride, count >= kRun)) {
#pragma unroll
        for (int p = 0; p < kRun; p += kWidth) {
          Pack<T, kWidth> pack;
#pragma unroll
          for (int j = 0; j < kWidth; ++j) pack.at[j] = T(run[p + j]);
          store_pack(reinterpret_cast<T*>(to) + p, pack);
        }
      } else {
#pragma unroll
        for (int j = 0; j < kRun; ++j) {
          if (j < count) *reinterpret_cast<T*>(to + j * a.to_stride) = T(run[j]);
        }
      }
    }
    if (only_adds_up && teams.size() > 1) {
      const State share = carried;
      scan_team<Rule>(teams, share, carried = Rule::start(), of_thread);
    }
    if (real && !a.to && teams.member() == 0) a.totals[task] = carried;
  });
}

}  // namespace po::cuda
