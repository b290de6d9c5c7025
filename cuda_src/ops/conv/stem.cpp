#include "cuda_src/ops/conv/stem.h"

#include "cuda_src/host/aligned.h"
#include "cuda_src/ops/channel_sum.h"

namespace po::cuda {
namespace {

using conv::Problem;

constexpr i64 kMostInChannels = 4, kMostSteps = 1024;
constexpr i64 kMostSharedFloats = (48 << 10) / sizeof(float);  // What every card gives a block.
constexpr i64 kLeastWarps = 4, kMostWarps = kThreads / kWarp;
constexpr i64 kWarpPositions = kWarp * kStemPositions;
// Beyond this many positions, a running sum of the weight gradient would lose too much.
constexpr i64 kLongestSum = 4096;
// Blocks of the weight gradient that fill a large card. More would only add partial sums.
constexpr i64 kWeightBlocks = 512;

// A warp's instructions: to begin and end a tile, and to copy a value for each lane.
constexpr double kTileCost = 300, kCopyCost = 10;
// With a smaller share of useful multiply-adds, the matrix product fits the layer better.
constexpr double kLeastUsefulShare = 0.2;

// A warp's instructions in add_products.
constexpr double products_cost(i64 rows) { return rows * (kStemChannels + 2) + 6; }

struct Tiling {
  i64 channel_warps, position_warps;
  i64 step_warps = 1, lane_steps = 0;  // Only the weight gradient has steps in its lanes.
  i64 rows = 0, columns = 0;

  i64 warps() const { return channel_warps * position_warps * step_warps; }
  i64 channels() const { return channel_warps * kStemChannels; }
  i64 steps() const { return step_warps * lane_steps * kWarp; }
};

// What a layer and a tiling of it come to.
class StemPlan {
 public:
  StemPlan(const Problem& p, const Tiling& t) : p_(p), t_(t) {}

  i64 steps() const { return p_.in_channels * volume(p_.window, &WindowAxis::kernel); }
  i64 tiles() const { return ceil_div(y().out, t_.rows) * ceil_div(x().out, t_.columns); }
  i64 channel_blocks() const { return ceil_div(p_.out_channels, t_.channels()); }
  i64 step_blocks() const { return t_.lane_steps ? ceil_div(steps(), t_.steps()) : 1; }

  // It may be enormous.
  double shared_floats() const {
    const double shares = t_.position_warps * t_.channels() * (t_.steps() + 1);
    return std::max(copied_floats(), shares);
  }

  // For one sample.
  double cost() const {
    const double sums =
        t_.lane_steps ? products_cost(t_.lane_steps) * t_.rows * t_.columns / t_.position_warps
                      : products_cost(kStemPositions) * steps();
    const double block = t_.warps() * (sums + kTileCost) + copied_floats() / kWarp * kCopyCost;
    return block * tiles() * channel_blocks() * step_blocks();
  }

  Stem describe(const Operands<float>& arrays) const {
    Stem stem{};
    stem.x = arrays.source, stem.other = arrays.other, stem.result = arrays.result;
    stem.rows = axis_of(y(), t_.rows, patch_rows());
    stem.columns = axis_of(x(), t_.columns, patch_columns());
    stem.in_channels = divisor<int>(p_.in_channels), stem.out_channels = p_.out_channels;
    stem.block_channels = divisor<int>(t_.channels());
    stem.channel_blocks = divisor<int>(channel_blocks()), stem.steps = divisor<int>(steps());
    stem.patch_size = p_.in_channels * patch_rows() * patch_columns();
    stem.flip = p_.flip, stem.channels_last = p_.channels_last;
    return stem;
  }

  Launch launch_of(const Session& session, i64 tasks) const {
    Launch how = session.looping(tasks, t_.warps() * kWarp);
    how.shared_bytes = shared_floats() * sizeof(float);
    return how;
  }

 private:
  const WindowAxis& y() const { return p_.window[1]; }
  const WindowAxis& x() const { return p_.window[2]; }
  i64 patch_rows() const { return y().inputs_of({0, t_.rows}).size(); }
  i64 patch_columns() const {
    return ceil_div(x().inputs_of({0, t_.columns}).size(), x().stride) * x().stride;
  }

  // The patch, and a row of channels and an offset for each term of the sums.
  double copied_floats() const {
    const double terms = t_.lane_steps ? t_.rows * t_.columns : steps();
    return terms * (stem_pitch(t_.channels()) + 1) +
           1.0 * p_.in_channels * patch_rows() * patch_columns();
  }

  static StemAxis axis_of(const WindowAxis& w, i64 tile, i64 patch) {
    StemAxis axis{};
    axis.kernel = divisor<int>(w.kernel), axis.stride = divisor<int>(w.stride);
    axis.in = w.in, axis.out = w.out, axis.dilation = w.dilation, axis.before = w.before;
    axis.tile = divisor<int>(tile), axis.tiles = divisor<int>(ceil_div(w.out, tile));
    axis.patch = divisor<int>(patch);
    return axis;
  }

  const Problem& p_;
  const Tiling t_;
};

// The tiling that issues the fewest instructions. It has no rows if none is good enough.
Tiling choose_tiling(const Problem& p, bool for_weights) {
  const i64 height = p.window[1].out, width = p.window[2].out;
  Tiling best{};
  const double products = 1.0 * height * width * p.out_channels * StemPlan(p, best).steps();
  double least = products / kWarp / kLeastUsefulShare;
  const auto consider = [&](Tiling t, i64 positions) {
    if (t.warps() < kLeastWarps) return;
    for (i64 most = positions; most >= kWarp / 2; most /= 2) {
      t.columns = ceil_div(width, ceil_div(width, most));
      t.rows = ceil_div(height, ceil_div(height, positions / t.columns));
      const StemPlan plan(p, t);
      if (plan.shared_floats() > kMostSharedFloats) continue;
      if (const double cost = plan.cost(); cost < least) best = t, least = cost;
    }
  };
  for (i64 deep = 1; deep <= std::min(kMostWarps, ceil_div(p.out_channels, kStemChannels));
       ++deep) {
    for (i64 other = 1; deep * other <= kMostWarps; ++other) {
      if (!for_weights) {
        consider({deep, other}, other * kWarpPositions);
        continue;
      }
      for (const i64 lane_steps : {1, 2}) {
        for (const i64 positions : {128, 256}) {
          consider({deep, kMostWarps / (deep * other), other, lane_steps}, positions);
        }
      }
    }
  }
  return best;
}

template <int Steps>
void sum_weights(Session& session, const Problem& p, const Tiling& t, Stem stem) {
  const StemPlan plan(p, t);
  const i64 tiles = p.batch * plan.tiles(), blocks = plan.channel_blocks() * plan.step_blocks();
  const i64 longest = kLongestSum * t.position_warps / (t.rows * t.columns);
  const i64 part_size = std::min(ceil_div(tiles * blocks, kWeightBlocks), longest);
  const i64 parts = ceil_div(tiles, part_size), size = p.out_channels * plan.steps();
  float* const dw = stem.result;
  if (parts > 1) stem.result = session.workspace<float>(parts * size);
  stem.tasks = parts * blocks;
  launch(session, plan.launch_of(session, stem.tasks),
         StemWeight<Steps>{stem, divisor<int>(t.steps()), divisor<int>(plan.step_blocks()),
                           int(t.position_warps), int(tiles), int(part_size)});
  if (parts > 1) sum_channels<float>(session, stem.result, parts, size, 1, dw);
}

}  // namespace

bool convolve_stem(Session& session, const Problem& p, Direction direction,
                   const Operands<float>& arrays) {
  const i64 outputs = p.batch * p.out_channels * volume(p.window, &WindowAxis::out);
  const i64 steps = StemPlan(p, {}).steps();
  // The limit on the steps bounds the weight gradient's partial sums.
  const bool suits = direction != Direction::kInput && p.groups == 1 && outputs > 0 && steps > 0 &&
                     p.in_channels <= kMostInChannels && steps <= kMostSteps && is_flat(p) &&
                     (!p.channels_last || p.out_channels % kPack<float> == 0);
  const bool for_weights = direction == Direction::kWeight;
  const Tiling t = suits ? choose_tiling(p, for_weights) : Tiling{};
  if (t.rows == 0) return false;

  const StemPlan plan(p, t);
  StemOutput<kStemPositions> output{plan.describe(arrays), arrays.epilogue};
  Stem& stem = output.stem;
  if (p.channels_last) {
    stem.other = aligned_or_copied<kPack<float>>(session, stem.other,
                                                 for_weights ? outputs : steps * p.out_channels);
    output.epilogue.added =
        aligned_or_copied<kPack<float>>(session, output.epilogue.added, outputs);
  }
  if (for_weights) {
    t.lane_steps == 1 ? sum_weights<1>(session, p, t, stem) : sum_weights<2>(session, p, t, stem);
  } else {
    stem.tasks = p.batch * plan.tiles() * plan.channel_blocks();
    launch(session, plan.launch_of(session, stem.tasks), output);
  }
  return true;
}

}  // namespace po::cuda
