#include "cuda_src/ops/conv/stem.h"

#include <optional>

#include "cuda_src/ops/conv/aligned.h"

namespace po::cuda {
namespace {

using conv::Problem;

constexpr i64 kMostInChannels = 4;
constexpr i64 kMostSharedBytes = 48 << 10;  // What every card gives a block.
constexpr int kLeastWarps = 4, kMostWarps = kThreads / kWarp;
constexpr int kWarpPositions = kWarp * kStemPositions;
// A warp's instructions: for a step of its sums, for all the rest, and to copy a value to each
// lane.
constexpr double kStepCost = 76, kFixedCost = 300, kCopyCost = 30;
// With a smaller share of useful multiply-adds, the matrix product's tiles fit the layer better.
constexpr double kLeastUsefulShare = 0.25;

struct Tiling {
  i64 rows, columns, channel_warps, position_warps;
};

i64 steps_of(const Problem& p) { return p.in_channels * volume(p.window, &WindowAxis::kernel); }

i64 patch_rows(const Problem& p, const Tiling& t) {
  return p.window[1].inputs_of({0, t.rows}).size();
}

i64 patch_columns(const Problem& p, const Tiling& t) {
  const WindowAxis& x = p.window[2];
  return ceil_div(x.inputs_of({0, t.columns}).size(), x.stride) * x.stride;
}

// Filters, patch and offsets. It may be enormous.
double shared_floats(const Problem& p, const Tiling& t) {
  return 1.0 * steps_of(p) * (stem_weight_pitch(t.channel_warps * kStemChannels) + 1) +
         1.0 * p.in_channels * patch_rows(p, t) * patch_columns(p, t);
}

i64 tasks_in_sample(const Problem& p, const Tiling& t) {
  return ceil_div(p.window[1].out, t.rows) * ceil_div(p.window[2].out, t.columns) *
         ceil_div(p.out_channels, t.channel_warps * kStemChannels);
}

// The tiling that issues the fewest instructions, if any is good enough.
std::optional<Tiling> choose_tiling(const Problem& p) {
  const i64 height = p.window[1].out, width = p.window[2].out;
  const double useful = 1.0 * height * width * p.out_channels * steps_of(p) / kWarp;
  double least = useful / kLeastUsefulShare;
  std::optional<Tiling> best;
  for (i64 deep = 1; deep <= kMostWarps; ++deep) {
    for (i64 wide = ceil_div(kLeastWarps, deep); deep * wide <= kMostWarps; ++wide) {
      const i64 positions = wide * kWarpPositions;
      for (i64 most = positions; most >= kWarp / 2; most /= 2) {
        const i64 columns = ceil_div(width, ceil_div(width, most));
        const Tiling t{std::min(height, positions / columns), columns, deep, wide};
        const double floats = shared_floats(p, t);
        const double cost =
            tasks_in_sample(p, t) *
            (deep * wide * (steps_of(p) * kStepCost + kFixedCost) + floats / kWarp * kCopyCost);
        if (floats * sizeof(float) <= kMostSharedBytes && cost < least) best = t, least = cost;
      }
    }
  }
  return best;
}

StemAxis axis_of(const WindowAxis& w, i64 tile, i64 patch) {
  StemAxis axis{};
  axis.kernel = divisor<int>(w.kernel), axis.stride = divisor<int>(w.stride);
  axis.in = w.in, axis.out = w.out, axis.dilation = w.dilation, axis.before = w.before;
  axis.tile = divisor<int>(tile), axis.tiles = divisor<int>(ceil_div(w.out, tile));
  axis.patch = divisor<int>(patch);
  return axis;
}

}  // namespace

bool convolve_stem(Session& session, const Problem& p, const Operands<float>& arrays) {
  const bool suits = p.groups == 1 && p.in_channels > 0 && p.in_channels <= kMostInChannels &&
                     is_flat(p) && (!p.channels_last || p.out_channels % kPack<float> == 0);
  const std::optional<Tiling> tiling = suits ? choose_tiling(p) : std::nullopt;
  if (!tiling) return false;
  const Tiling& t = *tiling;
  StemConv conv{arrays.source,
                arrays.other,
                arrays.result,
                arrays.epilogue,
                axis_of(p.window[1], t.rows, patch_rows(p, t)),
                axis_of(p.window[2], t.columns, patch_columns(p, t)),
                divisor<int>(p.in_channels),
                divisor<int>(t.channel_warps * kStemChannels),
                divisor<int>(ceil_div(p.out_channels, t.channel_warps * kStemChannels)),
                divisor<int>(steps_of(p)),
                int(p.out_channels),
                int(p.in_channels * patch_rows(p, t) * patch_columns(p, t)),
                int(p.batch * tasks_in_sample(p, t)),
                p.flip,
                p.channels_last};
  if (p.channels_last) {
    conv.epilogue.added = realigned(session, conv.epilogue.added, arrays.result_size);
  }
  Launch how = session.looping(conv.tasks, t.channel_warps * t.position_warps * kWarp);
  how.shared_bytes = shared_floats(p, t) * sizeof(float);
  launch(session, how, conv);
  return true;
}

}  // namespace po::cuda
