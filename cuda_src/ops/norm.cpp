#include "cuda_src/ops/norm.h"

#include "cuda_src/host/aligned.h"
#include "cuda_src/host/window.h"
#include "cuda_src/ops/team_sum.h"

namespace po::cuda {
namespace {

// Rows for each thread. Fewer would not pay for finding its place, and for the block's own sum.
constexpr int kLeastSteps = 16, kMostSteps = 64;
// A thread's offsets may run some strides past the end, and must not wrap in 32 bits.
constexpr i64 kMostPackedElements = kMostIntElements / 4;
// Loads for each member of a team, where the team need not be larger.
constexpr int kLoadsPerMember = 4;

bool sets_are_rows(const norm::View& v) {
  return v.outer == 1 && v.inner == 1 && v.channels > v.groups && v.channels <= kMostIntLength;
}

// A pack may straddle channels if a thread keeps it for some rows, but never a row's end.
bool fits_packs(const norm::View& v, int pack) {
  if (sets_are_rows(v)) return v.group_channels() % pack == 0;
  return v.inner % pack == 0 || (v.channels * v.inner % pack == 0 && v.outer >= pack);
}

// The strips into which to fold each channel's values, or 0 if a sample has more rows than that
// would give. Wider folds give longer runs of memory, and narrower ones more rows.
int folded_strips(const norm::View& v, int pack) {
  constexpr int kLineStrips = 8, kStepsForALine = 8, kLeastWidth = 8;
  if (v.inner % pack || v.outer >= kLeastSteps) return 0;
  const i64 packs = v.inner / pack;
  int strips = 1;
  while (strips < kWarp &&
         2 * strips * (strips < kLineStrips ? kStepsForALine : kLeastSteps) <= packs) {
    strips *= 2;
  }
  return strips * pack >= kLeastWidth && packs / strips > v.outer ? strips : 0;
}

template <class I>
NormStrips<I> strips_of(const norm::View& v, int pack, int folded) {
  NormStrips<I> s{};
  s.inner = divisor<I>(v.inner), s.channels = divisor<I>(v.channels);
  s.outer = divisor<I>(v.outer), s.samples = divisor<I>(v.samples);
  s.group_channels = divisor<I>(v.group_channels());
  s.width = folded ? folded * pack : v.channels * v.inner;
  s.slab_size = folded ? v.inner : s.width * (sets_are_rows(v) ? v.samples : v.outer);
  s.slab_strips = divisor<I>(s.width / pack);
  s.strips = v.elements() / s.slab_size * s.slab_strips.value;
  const i64 rows = ceil_div(s.slab_size, s.width);
  const i64 steps =
      std::clamp<i64>(v.elements() / (pack * kThreads * kEnoughBlocks), kLeastSteps, kMostSteps);
  // Strips fill a warp, and then take the threads that the rows cannot use.
  s.lane_bits = std::max(bits_for(s.strips, kWarp),
                         bits_for(kThreads >> bits_for(ceil_div(rows, steps), kThreads), kThreads));
  const int turns = kThreads >> s.lane_bits;
  s.blocks_across = divisor<I>(ceil_div(s.strips, 1 << s.lane_bits));
  s.parts = ceil_div(rows, turns * steps), s.steps = ceil_div(rows, turns * s.parts);
  return s;
}

// What the first kernel leaves: (parts, stacks, rows, channels, cells of a channel, 2).
struct PartialSums {
  const double* data;
  i64 parts, sample_rows, stack_rows, channel_cells;
};

template <int N, class I, class T>
PartialSums sum_strips(Session& session, const norm::Problem<T>& p) {
  const norm::View& v = p.view;
  if (v.elements() == 0) return {};
  const int folded = folded_strips(v, N);
  const auto s = strips_of<I>(v, N, folded);
  const i64 channel_strips = folded ? folded : v.inner / N;
  const int cell_bits = v.inner % N ? -1 : bits_for(channel_strips & -channel_strips, kWarp);
  const i64 cells = cell_bits < 0 ? s.strips * N : s.strips >> cell_bits;
  double* const partial = session.workspace<double>(2 * s.parts * cells);
  launch(session, one_block_each(session, s.parts * s.blocks_across.value),
         SumNormStrips<T, N, I>{p, s, cell_bits, sets_are_rows(v), cells, partial});
  const i64 sample_rows = folded ? v.outer : 1;
  return {partial, s.parts, sample_rows, sets_are_rows(v) ? 1 : v.samples * sample_rows,
          cell_bits < 0 ? v.inner : channel_strips >> cell_bits};
}

// Gives the statistics, or else the parameters' gradients and any `means`.
template <class T>
void finish_sums(Session& session, const norm::Problem<T>& p, const PartialSums& sums, T* means) {
  const norm::View& v = p.view;
  const i64 group_channels = v.groups ? v.group_channels() : 0;
  i64 blocks = 0;
  const auto totals = [&](i64 count, i64 across, i64 rows, i64 length) {
    const i64 terms = sums.parts * rows * length;
    const int team_bits = bits_for(ceil_div(terms, kLoadsPerMember), kThreads);
    blocks = std::max(blocks, blocks_for(count << team_bits));
    return NormTotals{
        count, terms, divisor<i64>(across), divisor<i64>(rows), divisor<i64>(length), team_bits};
  };
  const FinishNormSums<T> a{p,
                            {totals(p.measures || means ? v.sets() : 0, v.groups, sums.sample_rows,
                                    group_channels * sums.channel_cells),
                             totals(p.measures ? 0 : v.stacks * v.channels, v.channels,
                                    sums.stack_rows, sums.channel_cells)},
                            divisor<i64>(v.samples),
                            divisor<i64>(sums.channel_cells),
                            v.stacks * sums.stack_rows * v.channels * sums.channel_cells,
                            group_channels,
                            sums.data,
                            means,
                            1.0 / std::max<i64>(v.outer * group_channels * v.inner, 1)};
  Launch how = one_block_each(session, blocks);
  how.grid.y = p.measures ? 1 : 2;
  launch(session, how, a);
}

template <int N, class I, class T>
void launch_rows(Session& session, const norm::Problem<T>& p) {
  const norm::View& v = p.view;
  const int length = v.group_channels();
  const int team_bits = bits_for(ceil_div(length / N, kLoadsPerMember), kThreads);
  launch(session, one_block_each(session, blocks_for(v.sets() << team_bits)),
         NormRows<T, N, I>{p, divisor<I>(v.groups), divisor<I>(v.samples), I(v.sets()), length,
                           team_bits, 1.0 / length});
}

template <int N, class I, class T>
void launch_passes(Session& session, const norm::Problem<T>& p, bool is_gradient) {
  const norm::View& v = p.view;
  const bool is_empty = v.elements() == 0, by_rows = !is_empty && sets_are_rows(v);
  T* const means =
      p.dx && p.own && !is_empty && !by_rows ? session.workspace<T>(2 * v.sets()) : nullptr;
  if (is_gradient || (p.measures && !by_rows)) {
    finish_sums(session, p, sum_strips<N, I>(session, p), means);
  }
  if (by_rows) {
    if (!is_gradient || p.dx) launch_rows<N, I>(session, p);
  } else if (!is_empty && (p.y || p.dx)) {
    const auto s = strips_of<I>(v, N, folded_strips(v, N));
    launch(session, one_block_each(session, s.parts * s.blocks_across.value),
           ApplyNormStrips<T, N, I>{p, s, means});
  }
}

template <norm::Pass kPass>
void launch_norm(Session& session, const po_call& call) {
  constexpr bool kIsGradient = kPass == norm::Pass::kGradient;
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    norm::Problem<T> p = norm::problem_of<T>(kPass, call, session);
    const norm::View& v = p.view;
    if constexpr (kSame<T, float>) {
      if (fits_packs(v, kPack<T>) && v.elements() <= kMostPackedElements && !overrides.wide) {
        for (const T** array : {&p.x, &p.residual, &p.dy}) {
          *array = aligned_or_copied<kPack<T>>(session, *array, v.elements());
        }
        for (const T** array : {&p.weight, &p.bias}) {
          if (sets_are_rows(v))
            *array = aligned_or_copied<kPack<T>>(session, *array, v.stacks * v.channels);
        }
        return launch_passes<kPack<T>, int>(session, p, kIsGradient);
      }
    }
    launch_passes<1, i64>(session, p, kIsGradient);
  });
}

void launch_running_averages(Session& session, const po_call& call) {
  const norm::RunningWeights weights = norm::running_weights(call);
  const i64 size = Shape(call.outputs[0]).elements();
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    launch(session, blocks_for(size),
           RunningAverages<T>{{session.input<T>(0), session.input<T>(1)},
                              {session.input<T>(2), session.input<T>(3)},
                              {session.output<T>(0), session.output<T>(1)},
                              size,
                              weights.old,
                              {weights.mean, weights.variance}});
  });
}

const Launcher launchers[] = {{"moments", launch_norm<norm::Pass::kMoments>},
                              {"normalize", launch_norm<norm::Pass::kApply>},
                              {"measure_and_normalize", launch_norm<norm::Pass::kBoth>},
                              {"normalize_grad", launch_norm<norm::Pass::kGradient>},
                              {"running_averages", launch_running_averages}};

}  // namespace
}  // namespace po::cuda
