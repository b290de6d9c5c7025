#include "cuda_src/ops/grid_sample.h"

#include "cuda_src/ops/grid_bilinear.h"
#include "cuda_src/ops/team_sum.h"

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

// Starts the bilinear kernel if it suits the problem, and otherwise the general one.
template <class Bilinear, class General, class T, class... Arrays>
void launch_either(Session& session, i64 blocks, const GridProblem<T>& problem, Arrays... arrays) {
  if constexpr (kSame<T, float>) {
    if (BilinearProblem bilinear; to_bilinear(session, problem, bilinear)) {
      return launch(session, blocks, Bilinear{bilinear, arrays...});
    }
  }
  launch(session, blocks, General{problem, arrays...});
}

// Each sample's keys, in order.
template <class T>
const i64* sorted_keys(Session& session, const GridProblem<T>& problem) {
  const i64 points = problem.y.positions.value, count = problem.batch * points;
  if (points == 0) return nullptr;
  const i64 runs = ceil_div(points, kGridRun);
  i64 *keys = session.workspace<i64>(count), *spare = session.workspace<i64>(runs > 1 ? count : 0);
  Launch how = one_block_each(session, problem.batch * runs);
  how.block.x = 1 << bits_for(ceil_div(points, 2), kGridRun / 2);
  how.shared_bytes = 2 * how.block.x * sizeof(i64);
  launch(session, how, GridKeys<T>{problem, keys, divisor<i64>(runs)});
  for (i64 run = kGridRun; run < points; run *= kGridMergeWays) {
    launch(session, blocks_for(count), GridMerge{keys, spare, count, run, problem.y.positions});
    std::swap(keys, spare);
  }
  return keys;
}

template <class T>
void image_gradient(Session& session, const GridProblem<T>& problem) {
  const i64* const keys = sorted_keys(session, problem);
  const i64 slots = problem.x.positions.value + 1;
  int* const starts = session.workspace<int>(problem.batch * slots);
  const i64 warps = ceil_div(slots, kGridStartsEach * kWarp),
            threads = problem.batch * warps * kWarp;
  launch(session, blocks_for(threads),
         GridStarts{keys, starts, threads, int(problem.y.positions.value), int(slots),
                    divisor<i64>(warps)});
  launch_either<BilinearCollect, GridCollect<T>>(session, blocks_for_groups(problem, problem.x),
                                                 problem, keys, starts, session.input<T>(0),
                                                 session.output<T>(0));
}

template <Pass pass>
void run(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const GridProblem<T> problem = problem_of<T>(session, call, pass);
    if constexpr (pass == Pass::kSample) {
      launch_either<BilinearSample, GridSample<T>>(session, blocks_for_groups(problem, problem.y),
                                                   problem, session.input<T>(0),
                                                   session.output<T>(0));
    } else if constexpr (pass == Pass::kGridGrad) {
      launch_either<BilinearSlopes, GridSlopes<T>>(
          session, blocks_for(problem.batch * problem.y.positions.value), problem,
          session.input<T>(0), session.input<T>(2), session.output<T>(0));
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
