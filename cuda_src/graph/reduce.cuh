// A reduction over any axes. A team of threads shares each output, and joins its states in a tree.
//
// A long reduction with few outputs is split among blocks, which leave states for a second launch.
#pragma once

#include "cuda_src/graph/map.cuh"

namespace po::cuda {

template <class Rule>
struct ReduceArguments {
  char* from;
  void* to;
  i64 outputs, count, splits;
  i64 team;    // A power of two.
  i64 across;  // Whether neighbouring threads take neighbouring outputs, rather than share one.
  i64 from_states;
  Walk<1, Rule::kRank> kept, reduced;
};

template <class Rule>
__global__ void __launch_bounds__(kThreads)
    reduce(const __grid_constant__ ReduceArguments<Rule> a) {
  using State = typename Rule::State;
  __shared__ State states[kThreads];
  const int thread = threadIdx.x, team = a.team, columns = kThreads / team;
  const int lane = a.across ? thread / columns : thread % team, apart = a.across ? columns : 1;
  const i64 groups = (a.outputs + columns - 1) / columns;
  const i64 share = (a.count + a.splits - 1) / a.splits;
  for (i64 block = blockIdx.x; block < groups * a.splits; block += gridDim.x) {
    const i64 part = block / groups;
    const i64 output = block % groups * columns + (a.across ? thread % columns : thread / team);
    State state = Rule::start();
    if (output < a.outputs) {
      char* first[1] = {a.from};
      a.kept.advance(first, output);
      for (i64 i = part * share + lane; i < lesser(a.count, (part + 1) * share); i += team) {
        char* at[1] = {first[0]};
        a.reduced.advance(at, i);
        state = Rule::join(state,
                           a.from_states
                               ? *reinterpret_cast<const State*>(at[0])
                               : Rule::lift(*reinterpret_cast<const typename Rule::In*>(at[0]), i));
      }
    }
    for (int half = team / 2; half > 0; half /= 2) {
      // The lanes that write here are not those that the last round reads.
      if (half <= lane && lane < 2 * half) states[thread] = state;
      __syncthreads();
      if (lane < half) state = Rule::join(state, states[thread + half * apart]);
    }
    if (team > 1) __syncthreads();
    if (lane > 0 || output >= a.outputs) continue;
    if (a.splits > 1) {
      static_cast<State*>(a.to)[part * a.outputs + output] = state;
    } else {
      static_cast<typename Rule::Out*>(a.to)[output] = Rule::finish(state);
    }
  }
}

// As in NumPy, the first NaN wins, or else the first of the greatest.
template <class T>
struct FirstGreatest {
  using In = T;
  using Out = i64;
  struct State {
    T value;
    i64 index;  // -1 before any element.
  };

  static PO_DEVICE State start() { return {T(0), -1}; }
  static PO_DEVICE State lift(T value, i64 index) { return {value, index}; }
  static PO_DEVICE i64 finish(State state) { return state.index; }
  static PO_DEVICE State join(State a, State b) {
    if (a.index < 0 || b.index < 0) return a.index < 0 ? b : a;
    const State early = a.index < b.index ? a : b, late = a.index < b.index ? b : a;
    return early.value != early.value || early.value >= late.value ? early : late;
  }
};

}  // namespace po::cuda
