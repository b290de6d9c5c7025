#include "cpu_src/ops/conv/implicit_gemm/lanes.h"

namespace po::conv {
namespace {

// A step multiplies one source value into a row of the target. These are its costs, in cycles.
// With channels in the lanes it does two vector products a cycle, and must load its operand.
constexpr double kProductAcrossChannels = 0.5, kLeastStepAcrossChannels = 0.7;
// Otherwise whole vectors of the source come from L2, and for the weight gradient so do its sums.
constexpr double kProductInLane = 0.7, kGradientProductInLane = 0.9, kLeastStepInLane = 0.9;
// With channels last, gathering one group from each sample uses only a part of each cache line.
constexpr double kScatteredFactor = 2;
// Bands meet the padding in different places, so they are staged in pieces.
constexpr double kBandsFactor = 1.1;

// The cycles of one sample of one group, or of as many as fill the lanes.
class Costs {
 public:
  explicit Costs(const Geometry& g)
      : g_(g),
        sources_(elements(g.source.size) / g.source.size[0]),
        targets_(elements(g.target.size) / g.source.size[0]),
        steps_(static_cast<double>(volume(g.window, &WindowAxis::out)) * g.taps *
               g.source_channels) {}

  double across_channels() const {
    const double vectors = ceil_div(g_.target_channels, g_.width);
    return steps_ * std::max(kProductAcrossChannels * vectors, kLeastStepAcrossChannels) +
           sources_ * g_.source_channels * kCopyCycles /
               std::min<i64>(g_.width, g_.source.size[3]) +
           targets_ * vectors * kTransposeCycles;
  }

  // Each source value is staged `copies` times on average.
  double one_in_each_lane(double copies = 1) const {
    const double product = g_.of_weights ? kGradientProductInLane : kProductInLane;
    return steps_ * std::max(product * g_.target_channels, kLeastStepInLane) +
           (sources_ * g_.source_channels * copies + targets_ * g_.target_channels) *
               kTransposeCycles;
  }

  double values() const { return sources_ * g_.source_channels + targets_ * g_.target_channels; }

 private:
  const Geometry& g_;
  const double sources_, targets_, steps_;
};

struct Choice {
  Across across;
  double cycles;
  Bands bands;
};

Choice cheapest(const Geometry& g) {
  const Costs costs(g);
  const double samples = g.source.size[0];
  const i64 group_vectors = ceil_div(g.groups, g.width);
  const i64 sample_vectors = ceil_div(g.source.size[0], g.width);
  const double scattered = g.channels_last && g.groups > 1 ? kScatteredFactor : 1;

  Choice best{Across::kChannels, costs.across_channels() * samples * g.groups, {}};
  const auto consider = [&](Across across, double cycles, Bands bands = {}) {
    if (cycles < best.cycles) best = {across, cycles, bands};
  };
  consider(Across::kGroups, costs.one_in_each_lane() * samples * group_vectors);
  consider(Across::kSamples, scattered * costs.one_in_each_lane() * sample_vectors * g.groups);
  for (int d = 0; d < kSpatialAxes; ++d) {
    const i64 size = g.target.size[d + 1];
    const i64 band = round_up(ceil_div(size, g.width), g.steps[d].target);
    if (band >= size || g.is_mostly_padding(d)) continue;
    const double one_band = costs.one_in_each_lane(1 + 1.0 * g.halo(d) / band) * band / size;
    consider(Across::kBands, kBandsFactor * scattered * one_band * samples * g.groups,
             {d + 1, band, (size - 1) % band + 1});
  }
  // With channels last, a task that takes a part of each position's channels cannot stream them.
  // This counts only against the other algorithms.
  if (g.channels_last && best.across == Across::kGroups && g.groups > g.width) {
    best.cycles += samples * group_vectors * costs.values() * kMemoryCycles / 2;
  }
  return best;
}

}  // namespace

Lanes choose_lanes(const Geometry& g) {
  const auto [across, cycles, bands] = cheapest(g);
  Lanes lanes{across,   cycles,       bands, across == Across::kChannels ? 1 : g.width,
              g.groups, g.target.size};
  if (across == Across::kGroups) {
    lanes.group_blocks = ceil_div(g.groups, g.width);
    lanes.source_stride = g.source.group;
    lanes.target_stride = g.target.group;
  } else if (across == Across::kSamples) {
    lanes.first[0] = ceil_div(g.target.size[0], g.width);
    lanes.source_stride = g.source.strides[0];
    lanes.target_stride = g.target.strides[0];
  } else if (across == Across::kBands) {
    const AxisSteps& steps = g.steps[bands.axis - 1];
    lanes.first[bands.axis] = bands.size;
    lanes.source_stride = bands.size / steps.target * steps.source * g.source.strides[bands.axis];
    lanes.target_stride = bands.size * g.target.strides[bands.axis];
  }
  return lanes;
}

}  // namespace po::conv
