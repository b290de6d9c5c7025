#include "cuda_src/ops/grid_sample.h"

#include "cuda_src/host/launch.h"

namespace po::cuda {
namespace {

using grid::Pass;

template <class T>
GridProblem<T> problem_of(Session& session, const po_call& call, Pass pass) {
  const grid::Problem<T> given(call, pass);
  const auto layout = [&](i64 positions) {
    return GridLayout{given.channels * positions, given.channels_last ? 1 : positions,
                      given.channels_last ? given.channels : 1, divisor<i64>(positions)};
  };
  GridProblem<T> problem{{},
                         layout(given.pixels),
                         layout(given.points),
                         session.input<T>(1),
                         given.batch,
                         given.channels,
                         divisor<i64>(ceil_div(given.channels, kGridChannels)),
                         given.rank,
                         given.channels_last};
  grid::Axis<T> absent{};
  absent.taps = absent.size = 1, absent.weights[0].terms[0][0] = 1;
  for (int d = 0; d < grid::kMostRank; ++d)
    problem.axes[d] = d < given.rank ? given.axes[d] : absent;
  return problem;
}

template <class T>
i64 blocks_for_groups(const GridProblem<T>& problem, const GridLayout& layout) {
  return blocks_for(problem.batch * problem.groups.value * layout.positions.value);
}

// Each sample's keys, in order.
template <class T>
const i64* sorted_keys(Session& session, const GridProblem<T>& problem) {
  const i64 points = problem.y.positions.value, count = problem.batch * points;
  if (points == 0) return nullptr;
  const i64 runs = blocks_for(points);
  i64 *keys = session.workspace<i64>(count), *spare = session.workspace<i64>(runs > 1 ? count : 0);
  launch(session, problem.batch * runs, GridKeys<T>{problem, keys, runs});
  for (i64 run = kThreads; run < points; run *= kGridMergeWays) {
    launch(session, blocks_for(count), GridMerge{keys, spare, count, run, problem.y.positions});
    std::swap(keys, spare);
  }
  return keys;
}

template <class T>
void image_gradient(Session& session, const GridProblem<T>& problem) {
  const i64* const keys = sorted_keys(session, problem);
  const i64 slots = problem.x.positions.value + 1, count = problem.batch * slots;
  int* const starts = session.workspace<int>(count);
  launch(session, blocks_for(count),
         GridStarts{keys, starts, count, problem.y.positions.value, divisor<i64>(slots)});
  // Cubic taps lie up to 2 pixels from the anchor, and a reflection may put them on either side.
  const int taps = problem.axes[0].taps, after = taps / 2, before = taps == grid::kMostTaps ? 2 : 0;
  launch(session, blocks_for_groups(problem, problem.x),
         GridCollect<T>{problem, keys, starts, session.input<T>(0), session.output<T>(0), before,
                        after});
}

template <Pass pass>
void run(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const GridProblem<T> problem = problem_of<T>(session, call, pass);
    if constexpr (pass == Pass::kSample) {
      launch(session, blocks_for_groups(problem, problem.y),
             GridSample<T>{problem, session.input<T>(0), session.output<T>(0)});
    } else if constexpr (pass == Pass::kGridGrad) {
      launch(
          session, blocks_for(problem.batch * problem.y.positions.value),
          GridSlopes<T>{problem, session.input<T>(0), session.input<T>(2), session.output<T>(0)});
    } else {
      image_gradient(session, problem);
    }
  });
}

const Launcher launchers[] = {{"grid_sample", run<Pass::kSample>},
                              {"grid_sample_grad_image", run<Pass::kImageGrad>},
                              {"grid_sample_grad_grid", run<Pass::kGridGrad>}};

}  // namespace
}  // namespace po::cuda
