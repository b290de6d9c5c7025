#include "cuda_src/ops/grid_bilinear.h"

#include "cuda_src/host/aligned.h"
#include "cuda_src/host/window.h"
#include "cuda_src/ops/team_sum.h"

namespace po::cuda {

bool to_bilinear(Session& session, const GridProblem<float>& p, BilinearProblem& bilinear) {
  const i64 points = p.y.positions.value, positions = std::max(p.x.positions.value + 1, points);
  const double elements = double(p.batch) * std::max<i64>(p.channels, 2) * positions;
  if (p.rank != 2 || p.axes[0].taps != 2 || p.channels == 0 || elements > kMostIntElements ||
      p.axes[0].weights[0].order + p.axes[1].weights[0].order > 0 || overrides.wide) {
    return false;
  }
  const auto narrowed = [](const GridLayout& l) {
    return BilinearLayout{int(l.sample), int(l.channel), int(l.position),
                          divisor<int>(l.positions.value)};
  };
  bilinear = {{p.axes[0], p.axes[1]},
              narrowed(p.x),
              narrowed(p.y),
              aligned_or_copied<kPack<float>>(session, p.grid, 2 * p.batch * points),
              int(p.batch),
              int(p.channels),
              divisor<int>(p.groups.value),
              divisor<int>(p.axes[0].size),
              p.channels_last};
  return true;
}

}  // namespace po::cuda
