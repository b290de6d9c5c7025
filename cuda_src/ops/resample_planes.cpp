#include "cuda_src/ops/resample_planes.h"

#include "common_src/ops/resample.h"
#include "cuda_src/host/aligned.h"

namespace po::cuda {
namespace {

// Fills a zeroed row for each element that the pass writes. Returns the most taps that one has, and
// stops early if that is too many.
int fill_taps(PlaneTaps* rows, const resample::Axis& axis, bool transposed) {
  std::vector<float> weights(axis.most_taps());
  int most = 0;
  for (i64 o = 0; o < axis.out; ++o) {
    const resample::Span span = axis.taps(o, weights.data());
    for (i64 i = span.begin; i < span.end; ++i) {
      const float weight = weights[i - span.begin];
      if (weight == 0) continue;
      PlaneTaps& row = rows[transposed ? i : o];
      const int source = transposed ? o : i;
      if (row.weights[0] == 0) row.first = source;
      most = std::max(most, source - row.first + 1);
      if (most > kPlaneTaps) return most;
      row.weights[source - row.first] = weight;
    }
  }
  return most;
}

PlanePass pass_of(int plane_outer, int from_length, int length, int inner, int most_taps) {
  const int inner_positions = inner % 4 ? inner : inner / 4, positions = length * inner_positions;
  return {plane_outer,
          from_length,
          length,
          inner,
          groups_for(positions),
          most_taps,
          divisor<int>(inner_positions),
          divisor<int>(positions)};
}

void launch_average(Session& session, const SpatialMap& map) {
  const int size = map.in[0] * map.in[1] * map.in[2], team_bits = team_bits_for(size);
  const StagedPlanes planes = staged_planes(map, kPlaneThreads >> team_bits);
  launch_staged(session, planes.staged_words,
                AveragePlanes{session.input<float>(0), session.output<float>(0), planes,
                              1.0f / size, team_bits});
}

}  // namespace

bool resample_in_shared_memory(Session& session, const po_call& call) {
  const resample::Params params(call);
  const SpatialMap map(call);
  if (!may_be_staged(call, map)) return false;
  if (params.method == resample::Method::kAverage && !map.transposed &&
      map.out[0] * map.out[1] * map.out[2] == 1) {
    launch_average(session, map);
    return true;
  }
  if (map.in[0] > 1 || map.out[0] > 1 || map.to(1) + map.to(2) > kMostPlaneTapRows) return false;
  ResamplePlanes a{};
  // A pass down the columns may go in packs, so it should have the larger array.
  const bool columns_first = map.to(2) < map.from(2) && map.from(2) % 4 == 0;
  i64 sizes[] = {1, map.from(1), map.from(2)}, between = 0;
  PlaneTaps* taps = a.taps;
  for (int k : {0, 1}) {
    const int d = columns_first ? 1 + k : 2 - k;
    const int most_taps = fill_taps(taps, params.axis(map.in[d], map.out[d]), map.transposed);
    if (most_taps > kPlaneTaps) return false;
    a.passes[k] = pass_of(sizes[d - 1], map.from(d), map.to(d), d == 1 ? sizes[2] : 1, most_taps);
    sizes[d] = map.to(d), taps += map.to(d);
    if (k == 0) between = sizes[1] * sizes[2];
  }
  // Planes share the loading of their taps, so a block takes two if that leaves room for others.
  const bool are_small = map.from(1) * map.from(2) + between <= kMostStagedWords / 3;
  a.planes = staged_planes(map, are_small ? 2 : 1);
  const i64 words = a.planes.staged_words + a.planes.per_block * between;
  if (words > kMostStagedWords) return false;
  a.from = session.input<float>(0), a.to = session.output<float>(0);
  if (columns_first)
    a.from = aligned_or_copied<kPack<float>>(session, a.from, map.planes * a.planes.from_size);
  launch_staged(session, words, a);
  return true;
}

}  // namespace po::cuda
