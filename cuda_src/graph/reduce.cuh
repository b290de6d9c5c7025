// A reduction over any axes. A team of threads shares each output, and joins its states in a tree.
//
// A long reduction with few outputs is split among blocks, which leave states for a second launch.
// One load takes Rule::kAlong elements of one output, or one element of Rule::kAcross outputs, and
// the walks and the teams count in such loads.
#pragma once

#include "cuda_src/graph/teams.cuh"

namespace po::cuda {

template <class Rule>
struct ReduceArguments {
  const char* from;
  void* to;
  i64 from_states;
  i64 tail;  // The elements of a line that follow its last whole load.
  Teams teams;
  typename Rule::Kept kept;
  typename Rule::Reduced reduced;
};

template <class T, class I>
struct Found {
  T value;
  I index;
};

template <class T>
PO_DEVICE T from_later_lane(T value, int distance) {
  return T(__shfl_down_sync(kAllLanes, +value, distance));
}

template <class T, class I>
PO_DEVICE Found<T, I> from_later_lane(Found<T, I> found, int distance) {
  return {from_later_lane(found.value, distance), from_later_lane(found.index, distance)};
}

// An array that is not aligned gives the same packs, so that its sums have the same order.
template <class Rule, int kWidth, class T>
PO_DEVICE Pack<T, kWidth> load_neighbours(const T* from) {
  if constexpr (Rule::kAligned) return load_pack<kWidth>(from);
  Pack<T, kWidth> pack;
#pragma unroll
  for (int j = 0; j < kWidth; ++j) pack.at[j] = from[j];
  return pack;
}

// Adds one thread's share of the loads [begin, end) of the line that starts at `line`.
template <class Rule, class I, class State>
PO_DEVICE void add_elements(const ReduceArguments<Rule>& a, const char* line, I begin, I end,
                            State (&states)[Rule::kAcross]) {
  using In = typename Rule::In;
  constexpr int kAlong = Rule::kAlong, kWidth = kAlong * Rule::kAcross;
  const auto address = [&](I i) {
    return reinterpret_cast<const In*>(line + a.reduced.offsets(i).of[0]);
  };
  const auto add = [&](const Pack<In, kWidth>& pack, I i) {
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      State& state = states[j / kAlong];
      state = Rule::add(state, pack.at[j], i * kAlong + j % kAlong);
    }
  };
  const int team = a.teams.size();
  I i = begin + a.teams.member();
  if constexpr (Rule::kInFlight > 1) {
#pragma unroll 1
    for (; i + (Rule::kInFlight - 1) * team < end; i += Rule::kInFlight * team) {
      Pack<In, kWidth> packs[Rule::kInFlight];
#pragma unroll
      for (int u = 0; u < Rule::kInFlight; ++u) {
        packs[u] = load_neighbours<Rule, kWidth>(address(i + u * team));
      }
#pragma unroll
      for (int u = 0; u < Rule::kInFlight; ++u) add(packs[u], i + u * team);
    }
  }
#pragma unroll 1
  for (; i < end; i += team) add(load_neighbours<Rule, kWidth>(address(i)), i);
  if (kAlong > 1 && i == I(a.teams.length) && i == end) {
#pragma unroll 1
    for (int j = 0; j < int(a.tail); ++j) {
      states[0] = Rule::add(states[0], address(i)[j], i * kAlong + j);
    }
  }
}

// Leaves a team's states with its first member. Every thread of the block must call this.
template <class Rule, class State, int kStates>
PO_DEVICE void join_team(const Teams& teams, State (&states)[kStates],
                         State (&of_thread)[kStates][kThreads]) {
  const int span = teams.span(), step = greater(teams.apart(), kWarp);
#pragma unroll 1
  for (int distance = teams.apart(); distance < lesser(span, kWarp); distance *= 2) {
#pragma unroll
    for (State& state : states) state = Rule::join(state, from_later_lane(state, distance));
  }
  if (span <= step) return;
  if (int(threadIdx.x) % kWarp < teams.apart()) {
#pragma unroll
    for (int s = 0; s < kStates; ++s) of_thread[s][threadIdx.x] = states[s];
  }
  __syncthreads();
#pragma unroll 1
  for (int distance = step; distance < span && teams.member() == 0; distance += step) {
#pragma unroll
    for (int s = 0; s < kStates; ++s) {
      states[s] = Rule::join(states[s], of_thread[s][threadIdx.x + distance]);
    }
  }
  __syncthreads();
}

template <class Rule>
__global__ void __launch_bounds__(kThreads)
    reduce(const __grid_constant__ ReduceArguments<Rule> a) {
  using I = typename Rule::Index;
  using State = typename Rule::State;
  constexpr int kAcross = Rule::kAcross;
  __shared__ State of_thread[kAcross][kThreads];
  const Teams& teams = a.teams;
  teams.for_each_task<I>([&](I line, I part, I begin, I end) {
    State states[kAcross];
#pragma unroll
    for (State& state : states) state = Rule::start();
    const bool real = line < I(teams.lines);
    const char* const from = a.from + a.kept.offsets(real ? line : 0).of[0];
    // The second launch is small, and shares the kernel of small arrays.
    if (real && Rule::kInFlight == 1 && a.from_states) {
#pragma unroll 1
      for (I i = begin + teams.member(); i < end; i += teams.size()) {
        const char* const at = from + a.reduced.offsets(i).of[0];
        states[0] = Rule::join(states[0], *reinterpret_cast<const State*>(at));
      }
    } else if (real) {
      add_elements(a, from, begin, end, states);
    }
    join_team<Rule>(teams, states, of_thread);
    if (!real || teams.member() > 0) return;
    const i64 first = (part * teams.lines + line) * kAcross;
#pragma unroll
    for (int s = 0; s < kAcross; ++s) {
      if (teams.parts > 1) {
        static_cast<State*>(a.to)[first + s] = states[s];
      } else {
        static_cast<typename Rule::Out*>(a.to)[first + s] = Rule::finish(states[s]);
      }
    }
  });
}

// As in NumPy, the first NaN wins, or else the first of the greatest.
// A Rule starts from T's least value at index 0, which is right if no element is greater.
template <class T, class I>
struct FirstGreatest {
  using In = T;
  using Out = i64;
  using State = Found<T, I>;

  static PO_DEVICE i64 finish(State state) { return state.index; }
  static PO_DEVICE bool beats(T a, T b) { return (b == b) & !(a <= b); }
  // A thread meets its elements in order.
  static PO_DEVICE State add(State state, T value, I index) {
    return beats(value, state.value) ? State{value, index} : state;
  }
  static PO_DEVICE State join(State a, State b) {
    return beats(b.value, a.value) | (!beats(a.value, b.value) & (b.index < a.index)) ? b : a;
  }
};

}  // namespace po::cuda
