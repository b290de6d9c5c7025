#include "cpu_src/ops/conv/implicit_gemm/plan.h"

#include <numeric>

#include "cpu_src/runtime/memory.h"
#include "cpu_src/runtime/processor.h"
#include "cpu_src/runtime/threads.h"

namespace po::conv {
namespace {

// A tile's staged source and target together take this part of L2, or the least size.
constexpr double kCacheShare = 0.35, kLeastTileBytes = 256 << 10;
// Every tile reads all the weights, which takes this many positions to pay for.
constexpr double kLeastPositions = 96;
// A task's block of the weight gradient, which stays in L2 while the tiles go by.
constexpr i64 kGradientBlockBytes = 256 << 10;
// Skipping padding shortens the sums; below this many steps the setup costs more.
constexpr i64 kLeastSteps = 48;
constexpr double kPaddingWorthSkipping = 0.03;

// Axes that the window does not move along are one long axis.
Window merge_pointwise_axes(Window window) {
  const auto pointwise = [](const WindowAxis& a) {
    return a.kernel == 1 && a.stride == 1 && a.before == 0 && a.in == a.out;
  };
  for (int d = 0; d + 1 < kSpatialAxes; ++d) {
    if (!pointwise(window[d]) || !pointwise(window[d + 1])) continue;
    window[d + 1].in = window[d + 1].out = window[d].in * window[d + 1].in;
    window[d] = WindowAxis{};
  }
  return window;
}

// The outputs for which a tap is not padding.
Range real_outputs(const WindowAxis& axis, i64 tap) {
  return steps_within(tap * axis.dilation - axis.before, axis.stride, {0, axis.in}) &
         Range{0, axis.out};
}

// The share of the products that would be with padding.
double padding_share(const WindowAxis& axis, bool transposed) {
  double real = 0;
  for (i64 tap = 0; tap < axis.kernel; ++tap) real += real_outputs(axis, tap).size();
  return 1 - real / axis.kernel / (transposed ? 1.0 * axis.in / axis.stride : axis.out);
}

std::vector<Segment> segments_by_tap(const WindowAxis& axis, bool transposed) {
  std::vector<Segment> segments;
  for (i64 tap = 0; tap < axis.kernel; ++tap) {
    const i64 input = tap * axis.dilation - axis.before;
    const Range members = real_outputs(axis, tap);
    if (members.size() == 0) continue;
    segments.push_back({{{tap, 0}}, transposed ? input : 0, transposed ? 0 : input, members});
  }
  return segments;
}

// Under a stride, an input only meets the taps of its own phase.
std::vector<Segment> segments_by_phase(const WindowAxis& axis) {
  const i64 period = axis.stride / std::gcd(axis.stride, axis.dilation);
  std::vector<Segment> segments;
  for (i64 first = 0; first < std::min(period, axis.kernel); ++first) {
    const i64 last = first + (axis.kernel - 1 - first) / period * period;
    const i64 input = last * axis.dilation - axis.before;
    Segment segment{{}, input, 0, steps_within(input, axis.stride, {0, axis.in})};
    for (i64 tap = first; tap <= last; tap += period) {
      segment.taps.push_back({tap, (last - tap) * axis.dilation / axis.stride});
    }
    segments.push_back(std::move(segment));
  }
  return segments;
}

}  // namespace

Plan::Plan(const Problem& problem, Direction direction, int item_size, bool only_cycles)
    : transposed(direction == Direction::kInput),
      window(merge_pointwise_axes(problem.window)),
      source(problem, window, &WindowAxis::in, problem.in_channels),
      target(problem, window, &WindowAxis::out, problem.out_channels),
      groups(problem.groups),
      source_channels(problem.in_channels),
      target_channels(problem.out_channels),
      taps(volume(window, &WindowAxis::kernel)),
      width(kVectorBytes / item_size),
      direction_(direction),
      item_size_(item_size) {
  if (transposed) {
    std::swap(source, target);
    std::swap(source_channels, target_channels);
  }
  for (int d = 0; d < kSpatialAxes; ++d) {
    const WindowAxis& axis = window[d];
    axes[d].target_step = transposed ? axis.stride : 1;
    axes[d].source_step = transposed ? 1 : axis.stride;
    axes[d].pitch = std::gcd(axes[d].source_step, axis.kernel == 1 ? 0 : axis.dilation);
  }
  choose_lanes(problem);
  if (only_cycles) return;
  threads = threads_for(cycles);
  choose_panels();
  plan_axes();
  choose_tiles();
  list_jobs(problem.flip);
}

// Whether dilation spreads the taps so far that staging the padding would waste memory.
bool Plan::needs_by_tap(int d) const {
  const i64 reach = (window[d].span() - 1) / (transposed ? window[d].stride : axes[d].pitch);
  return reach > 2 * (source.size[d + 1] + window[d].kernel);
}

// In targets.
i64 Plan::halo(int d) const { return (window[d].span() - 1) / axes[d].source_step; }

void Plan::choose_lanes(const Problem& problem) {
  const double samples = problem.batch, sources = elements(source.size) / samples;
  const double targets = elements(target.size) / samples;
  const double steps =
      static_cast<double>(volume(window, &WindowAxis::out)) * taps * source_channels;
  const double vectors = ceil_div(target_channels, width);
  // A step does two products a cycle at best, and also has to load its operands.
  const double across_channels =
      steps * std::max(0.5 * vectors, 0.7) +
      sources * source_channels * kCopyCycles / std::min<i64>(width, source.size[3]) +
      targets * vectors * kTransposeCycles;
  // Whole vectors of the source come from L2, and for the weight gradient so do its sums.
  const double per_product = direction_ == Direction::kWeight ? 0.9 : 0.7;
  const auto across_lanes = [&](double staged_share) {
    return steps * std::max(per_product * target_channels, 0.9) +
           (sources * source_channels * staged_share + targets * target_channels) *
               kTransposeCycles;
  };
  lanes = Lanes::kChannels;
  cycles = across_channels * samples * groups;
  const auto consider = [&](Lanes candidate, double cost) {
    if (cost >= cycles) return false;
    lanes = candidate, cycles = cost;
    return true;
  };
  // Channels last, groups are already next to each other and samples are far apart.
  const double apart = problem.channels_last && groups > 1 ? 2 : 1;
  consider(Lanes::kGroups, across_lanes(1) * samples * ceil_div(groups, width));
  consider(Lanes::kSamples, apart * across_lanes(1) * ceil_div(problem.batch, width) * groups);
  for (int d = 0; d < kSpatialAxes; ++d) {
    const i64 size = target.size[d + 1];
    const i64 each = round_up(ceil_div(size, width), axes[d].target_step);
    if (each >= size || needs_by_tap(d)) continue;
    const double one_band = across_lanes(1 + 1.0 * halo(d) / each) * each / size;
    if (consider(Lanes::kBands, 1.1 * apart * one_band * samples * groups)) {
      band_axis = d + 1, band = each;
    }
  }

  // Channels last, a task that takes a part of each position's channels cannot stream them.
  if (problem.channels_last && lanes == Lanes::kGroups && groups > width) {
    cycles += samples * ceil_div(groups, width) *
              (sources * source_channels + targets * target_channels) * kMemoryCycles / 2;
  }

  cell = lanes == Lanes::kChannels ? 1 : width;
  group_blocks = lanes == Lanes::kGroups ? ceil_div(groups, width) : groups;
  whole_ = target.size;
  if (lanes == Lanes::kGroups) source_lane = source.group, target_lane = target.group;
  if (lanes == Lanes::kSamples) {
    source_lane = source.strides[0], target_lane = target.strides[0];
    whole_[0] = ceil_div(problem.batch, width);
  }
  if (lanes == Lanes::kBands) {
    const AxisPlan& axis = axes[band_axis - 1];
    source_lane = band / axis.target_step * axis.source_step * source.strides[band_axis];
    target_lane = band * target.strides[band_axis];
    whole_[band_axis] = band;
    last_band_ = (target.size[band_axis] - 1) % band + 1;
  }
}

void Plan::choose_panels() {
  const i64 per_vector = width / cell;
  const i64 vectors = even_piece(ceil_div(target_channels, per_vector), kTileVectors);
  panel_channels = vectors * per_vector;
  panels = ceil_div(target_channels, panel_channels);
  row = vectors * width;
  // Samples and bands share their weights, but each lane sums a gradient of its own.
  weight_cell = lanes == Lanes::kGroups || direction_ == Direction::kWeight ? cell : 1;
  weight_row = panel_channels * weight_cell;
  task_channels = source_channels, task_panels = panels;
  if (direction_ != Direction::kWeight) return;
  // Each block stages its channels of x and its panels of dy anew, so keep it squarish.
  task_panels = even_piece(panels, taps >= 4 ? 8 / kTileVectors : 16 / kTileVectors);
  const i64 channel_bytes = checked_product(taps, task_panels * row * item_size_);
  task_channels = even_piece(source_channels, kGradientBlockBytes / channel_bytes);
}

void Plan::plan_axes() {
  i64 steps = task_channels * taps;
  one_job_each = true;
  for (int d = 0; d < kSpatialAxes; ++d) {
    const WindowAxis& axis = window[d];
    AxisPlan& plan = axes[d];
    const i64 phases = std::min(plan.target_step, axis.kernel);
    plan.by_tap = needs_by_tap(d) || (!(lanes == Lanes::kBands && band_axis == d + 1) &&
                                      axis.kernel > 1 && steps / axis.kernel >= kLeastSteps &&
                                      padding_share(axis, transposed) >= kPaddingWorthSkipping);
    if (plan.by_tap) {
      plan.segments = segments_by_tap(axis, transposed);
    } else if (transposed) {
      plan.segments = segments_by_phase(axis);
    } else {
      plan.segments = {{{}, 0, -axis.before, {0, axis.out}}};
      for (i64 tap = 0; tap < axis.kernel; ++tap) {
        plan.segments[0].taps.push_back({tap, tap * axis.dilation});
      }
    }
    steps /= plan.by_tap ? axis.kernel : phases;
    one_job_each &= !plan.by_tap && static_cast<i64>(plan.segments.size()) == plan.target_step;
  }
}

Staged Plan::staged(int d, Range targets) const {
  const Range reach = transposed ? window[d].outputs_of(targets) : window[d].inputs_of(targets);
  Range kept = steps_within(reach.begin, axes[d].pitch, reach);
  if (axes[d].by_tap)
    kept = kept & steps_within(reach.begin, axes[d].pitch, {0, source.size[d + 1]});
  return {reach.begin + kept.begin * axes[d].pitch, kept.size()};
}

// An upper bound on what any tile of this size stages.
Extent Plan::staged_extent(const Extent& size) const {
  Extent extent = size;
  for (int d = 0; d < kSpatialAxes; ++d) {
    const i64 pitch = axes[d].pitch, reach = window[d].span() - 1;
    extent[d + 1] = transposed ? ceil_div(size[d + 1] + reach, window[d].stride)
                               : ((size[d + 1] - 1) * window[d].stride + reach) / pitch + 1;
    if (axes[d].by_tap)
      extent[d + 1] = std::min(extent[d + 1], ceil_div(source.size[d + 1], pitch));
  }
  return extent;
}

void Plan::choose_tiles() {
  const bool weights = direction_ == Direction::kWeight;
  double phases = 1;
  Extent halos{};
  for (int d = 0; d < kSpatialAxes; ++d) {
    halos[d + 1] = needs_by_tap(d) ? 0 : halo(d);
    phases *= std::min(axes[d].target_step, window[d].kernel);
  }
  const double target_row = row * (weights ? task_panels : 1);
  // Panels are shared out first; tiles shrink only if that leaves threads without work.
  const double pieces = weights || threads == 1 ? 1 : 4.0 * threads / group_blocks / panels;
  const double least = lanes == Lanes::kChannels ? kLeastPositions * phases : 16;
  const double room = std::max(kCacheShare * cache_bytes(), kLeastTileBytes);
  Extent most = whole_;
  if (lanes == Lanes::kSamples) most[0] = 1;
  tile_size = choose_tile(most, halos, [&](const Extent& size) {
    const double staged = elements(staged_extent(size)) * task_channels * cell;
    const double bytes = (staged + elements(size) * target_row) * item_size_;
    if (elements(size) <= least && bytes <= 8 * room) return true;
    return bytes <= room && elements(size) * pieces <= elements(whole_);
  });
  for (int d = 0; d < 4; ++d) counts_[d] = ceil_div(whole_[d], tile_size[d]);
  if (lanes == Lanes::kBands) {
    full_tiles_ = ceil_div(last_band_, tile_size[band_axis]);
    counts_[band_axis] = full_tiles_ + ceil_div(band - last_band_, tile_size[band_axis]);
  }
  if (!weights && threads > 1) {
    const i64 tiles = group_blocks * tile_count();
    // Enough tasks that the last one to finish does not keep the other threads waiting long.
    const i64 parts = tiles % threads == 0 ? 1 : ceil_div(8 * threads, tiles);
    task_panels = ceil_div(panels, std::min(parts, panels));
  }

  const Extent extent = staged_extent(tile_size);
  staged_strides = dense_strides(extent, cell);
  // An odd number of cache lines, so that the channels spread over the cache's sets.
  const i64 line = kCacheLine / item_size_;
  staged_channel = (ceil_div(checked_product(extent[0], staged_strides[0]), line) | 1) * line;
}

void Plan::list_jobs(bool flip) {
  std::vector<Offsets> own;
  for (const Segment& z : axes[0].segments) {
    for (const Segment& y : axes[1].segments) {
      for (const Segment& x : axes[2].segments) {
        own.clear();
        for (const auto& tz : z.taps) {
          for (const auto& ty : y.taps) {
            const i64 offset = tz.offset / axes[0].pitch * staged_strides[1] +
                               ty.offset / axes[1].pitch * staged_strides[2];
            const i64 first = (tz.index * window[1].kernel + ty.index) * window[2].kernel;
            for (const auto& tx : x.taps) {
              const i64 tap = flip ? taps - 1 - first - tx.index : first + tx.index;
              own.push_back({offset + tx.offset / axes[2].pitch * cell, tap * weight_row});
            }
          }
        }
        Job& job = jobs.emplace_back(Job{{&z, &y, &x}, {}, static_cast<i64>(own.size())});
        job.taps.resize(task_channels * own.size());
        Offsets* entry = job.taps.data();
        for (i64 c = 0; c < task_channels; ++c) {
          for (const Offsets& tap : own) {
            *entry++ = {c * staged_channel + tap.a, c * taps * weight_row + tap.other};
          }
        }
      }
    }
  }
}

Tile Plan::tile(i64 index) const {
  Tile result{{}, 1};
  for (int d = 3; d >= 0; index /= counts_[d--]) {
    const i64 i = index % counts_[d];
    result.target[d] = piece(i, tile_size[d], whole_[d]);
    if (lanes != Lanes::kBands || d != band_axis) continue;
    // The last band is shorter, and no tile straddles its end.
    result.lanes = ceil_div(target.size[d], band) - (i >= full_tiles_);
    if (i < full_tiles_) {
      result.target[d] = piece(i, tile_size[d], last_band_);
    } else {
      const Range rest = piece(i - full_tiles_, tile_size[d], band - last_band_);
      result.target[d] = {last_band_ + rest.begin, last_band_ + rest.end};
    }
  }
  if (lanes == Lanes::kSamples) {
    const Range samples = piece(result.target[0].begin, width, target.size[0]);
    result.target[0] = {samples.begin, samples.begin + 1};
    result.lanes = samples.size();
  }
  return result;
}

bool Plan::same_positions(const Tile& a, const Tile& b) const {
  for (int d = 0; d < 4; ++d) {
    if (a.target[d].size() != b.target[d].size()) return false;
    const i64 shift = a.target[d].begin - b.target[d].begin;
    if (d > 0 && shift != 0 && (axes[d - 1].by_tap || shift % axes[d - 1].target_step))
      return false;
  }
  return true;
}

void Plan::list_positions(const Job& job, const Tile& tile, std::vector<Offsets>& positions) const {
  Extent size, count;
  for (int d = 0; d < 4; ++d) size[d] = count[d] = tile.target[d].size();
  const Extent strides = dense_strides(size, row);
  Offsets first{0, 0}, step[4] = {{staged_strides[0], strides[0]}};
  for (int d = 1; d < 4; ++d) {
    const AxisPlan& axis = axes[d - 1];
    const Segment& segment = *job.segments[d - 1];
    const Range members =
        steps_within(segment.target, axis.target_step, tile.target[d]) & segment.members;
    count[d] = members.size();
    if (count[d] == 0) return positions.clear();
    const i64 from = segment.source + members.begin * axis.source_step;
    const i64 to = segment.target + members.begin * axis.target_step;
    first.a += (from - staged(d - 1, tile.target[d]).first) / axis.pitch * staged_strides[d];
    first.other += (to - tile.target[d].begin) * strides[d];
    step[d] = count[d] == 1 ? Offsets{0, 0}
                            : Offsets{axis.source_step / axis.pitch * staged_strides[d],
                                      axis.target_step * strides[d]};
  }
  positions.resize(count[0] * count[1] * count[2] * count[3]);
  Offsets* entry = positions.data();
  for (i64 n = 0; n < count[0]; ++n) {
    for (i64 z = 0; z < count[1]; ++z) {
      for (i64 y = 0; y < count[2]; ++y) {
        const i64 a = first.a + n * step[0].a + z * step[1].a + y * step[2].a;
        const i64 other = first.other + n * step[0].other + z * step[1].other + y * step[2].other;
        for (i64 x = 0; x < count[3]; ++x)
          *entry++ = {a + x * step[3].a, other + x * step[3].other};
      }
    }
  }
}

}  // namespace po::conv
