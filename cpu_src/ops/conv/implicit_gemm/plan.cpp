#include "cpu_src/ops/conv/implicit_gemm/plan.h"

#include "cpu_src/runtime/memory.h"
#include "cpu_src/runtime/processor.h"
#include "cpu_src/runtime/threads.h"

namespace po::conv {
namespace {

// A task's block of the weight gradient stays in L2 while the tiles go by. Each block stages its
// channels of x and its panels of dy anew, so it should be about square: this many vectors wide.
constexpr i64 kGradientBlockBytes = 256 << 10;
constexpr i64 kBlockVectors = 8, kBlockVectorsOfFewTaps = 16, kFewTaps = 3;
// A tile's staged source and target together take this part of L2, or the least size.
constexpr double kCacheShare = 0.35, kLeastTileBytes = 256 << 10;
// Every tile reads all the weights, which takes this many positions to pay for. To keep them, a
// tile may outgrow its room in the cache by some factor.
constexpr double kLeastPositions = 96, kLeastPositionsInLane = 16, kMostOvergrowth = 8;
// Tasks for each thread, so that the last one to finish does not keep the others waiting long.
// Tiles shrink to make the first number, and panels are shared out to make the second.
constexpr double kLeastTasks = 4;
constexpr i64 kWantedTasks = 8;

Panels choose_panels(const Geometry& g, const Lanes& lanes) {
  const i64 per_vector = g.width / lanes.cell;
  const i64 vectors = even_piece(ceil_div(g.target_channels, per_vector), kTileVectors);
  Panels panels;
  panels.channels = vectors * per_vector;
  panels.count = ceil_div(g.target_channels, panels.channels);
  panels.row = vectors * g.width;
  // Samples and bands share their weights, but each lane sums a gradient of its own.
  panels.weight_cell = lanes.across == Across::kGroups || g.of_weights ? lanes.cell : 1;
  panels.weight_row = panels.channels * panels.weight_cell;
  panels.block_channels = g.source_channels;
  panels.block_panels = panels.count;
  if (g.of_weights) {
    const i64 wide = g.taps > kFewTaps ? kBlockVectors : kBlockVectorsOfFewTaps;
    panels.block_panels = even_piece(panels.count, wide / kTileVectors);
    const i64 bytes = checked_product(g.taps, panels.block_panels * panels.row * g.item_size);
    panels.block_channels = even_piece(g.source_channels, kGradientBlockBytes / bytes);
  }
  return panels;
}

// An upper bound on what any tile of this size stages.
Extent staged_extent(const Geometry& g, const Segments& axes, const Extent& size) {
  Extent extent = size;
  for (int d = 0; d < kSpatialAxes; ++d) {
    const i64 pitch = g.steps[d].pitch, stride = g.window[d].stride, reach = g.window[d].span() - 1;
    i64& own = extent[d + 1];
    own = g.transposed ? ceil_div(own + reach, stride) : ((own - 1) * stride + reach) / pitch + 1;
    if (axes[d].by_tap) own = std::min(own, ceil_div(g.source.size[d + 1], pitch));
  }
  return extent;
}

Extent choose_tile_size(const Geometry& g, const Lanes& lanes, const Panels& panels,
                        const Segments& axes, int threads) {
  double phases = 1;
  Extent halos{};
  for (int d = 0; d < kSpatialAxes; ++d) {
    halos[d + 1] = g.is_mostly_padding(d) ? 0 : g.halo(d);
    phases *= g.phases(d);
  }
  const double target_row = panels.row * (g.of_weights ? panels.block_panels : 1);
  const double least_tiles =
      g.of_weights || threads == 1 ? 1 : kLeastTasks * threads / lanes.group_blocks / panels.count;
  const double least_positions =
      lanes.across == Across::kChannels ? kLeastPositions * phases : kLeastPositionsInLane;
  const double room = std::max(kCacheShare * cache_bytes(), kLeastTileBytes);
  Extent most = lanes.first;
  if (lanes.across == Across::kSamples) most[0] = 1;
  return choose_tile(most, halos, [&](const Extent& size) {
    const double staged =
        elements(staged_extent(g, axes, size)) * panels.block_channels * lanes.cell;
    const double bytes = (staged + elements(size) * target_row) * g.item_size;
    if (elements(size) <= least_positions && bytes <= kMostOvergrowth * room) return true;
    return bytes <= room && elements(size) * least_tiles <= elements(lanes.first);
  });
}

Tiles lay_out_tiles(const Geometry& g, const Lanes& lanes, const Segments& axes,
                    const Extent& size) {
  Tiles tiles{};
  tiles.size = size;
  for (int d = 0; d < 4; ++d) tiles.counts[d] = ceil_div(lanes.first[d], size[d]);
  if (lanes.across == Across::kBands) {
    const auto [axis, band, last] = lanes.bands;
    tiles.in_last_band = ceil_div(last, size[axis]);
    tiles.counts[axis] = tiles.in_last_band + ceil_div(band - last, size[axis]);
  }
  const Extent extent = staged_extent(g, axes, size);
  tiles.staged_strides = dense_strides(extent, lanes.cell);
  // An odd number of cache lines, so that the channels spread over the cache's sets.
  const i64 line = kCacheLine / g.item_size;
  const i64 lines = ceil_div(checked_product(extent[0], tiles.staged_strides[0]), line);
  tiles.staged_channel = (lines | 1) * line;
  return tiles;
}

i64 panels_of_a_task(const Geometry& g, const Panels& panels, i64 tiles, int threads) {
  if (g.of_weights || tiles % threads == 0) return panels.block_panels;
  return ceil_div(panels.count, std::min(ceil_div(kWantedTasks * threads, tiles), panels.count));
}

Job make_job(const Plan& plan, const Segment& z, const Segment& y, const Segment& x, bool flip) {
  const Extent& strides = plan.tiles.staged_strides;
  const i64 weight_row = plan.panels.weight_row;
  std::vector<Offsets> own;  // Of channel 0.
  own.reserve(z.taps.size() * y.taps.size() * x.taps.size());
  for (const auto& tz : z.taps) {
    for (const auto& ty : y.taps) {
      const i64 offset = tz.offset / plan.steps[0].pitch * strides[1] +
                         ty.offset / plan.steps[1].pitch * strides[2];
      const i64 first = (tz.index * plan.window[1].kernel + ty.index) * plan.window[2].kernel;
      for (const auto& tx : x.taps) {
        const i64 tap = flip ? plan.taps - 1 - first - tx.index : first + tx.index;
        own.push_back({offset + tx.offset / plan.steps[2].pitch * strides[3], tap * weight_row});
      }
    }
  }
  Job job{{&z, &y, &x}, {}, static_cast<i64>(own.size())};
  job.taps.resize(plan.panels.block_channels * own.size());
  Offsets* entry = job.taps.data();
  const Offsets channel{plan.tiles.staged_channel, plan.taps * weight_row};
  for (i64 c = 0; c < plan.panels.block_channels; ++c) {
    for (const Offsets& tap : own)
      *entry++ = {c * channel.a + tap.a, c * channel.other + tap.other};
  }
  return job;
}

// The plan has everything but its jobs.
std::vector<Job> list_jobs(const Plan& plan, bool flip) {
  std::vector<Job> jobs;
  for (const Segment& z : plan.axes[0].segments) {
    for (const Segment& y : plan.axes[1].segments) {
      for (const Segment& x : plan.axes[2].segments) jobs.push_back(make_job(plan, z, y, x, flip));
    }
  }
  return jobs;
}

}  // namespace

Plan::Plan(const Problem& problem, Direction direction, int item_size)
    : Geometry(problem, direction, item_size),
      lanes(choose_lanes(*this)),
      threads(threads_for(lanes.cycles)),
      panels(choose_panels(*this, lanes)),
      axes(find_segments(*this, lanes, panels.block_channels)),
      one_job_each(is_partition(*this, axes)),
      tiles(
          lay_out_tiles(*this, lanes, axes, choose_tile_size(*this, lanes, panels, axes, threads))),
      task_panels(panels_of_a_task(*this, panels, lanes.group_blocks * tiles.count(), threads)),
      jobs(list_jobs(*this, problem.flip)) {}

Staged Plan::staged(int d, Range targets) const {
  const Range reach = transposed ? window[d].outputs_of(targets) : window[d].inputs_of(targets);
  const i64 pitch = steps[d].pitch;
  Range kept = steps_within(reach.begin, pitch, reach);
  if (axes[d].by_tap) kept = kept & steps_within(reach.begin, pitch, {0, source.size[d + 1]});
  return {reach.begin + kept.begin * pitch, kept.size()};
}

Tile Plan::tile(i64 index) const {
  const Bands& bands = lanes.bands;
  Tile result{{}, 1};
  for (int d = 3; d >= 0; index /= tiles.counts[d--]) {
    const i64 i = index % tiles.counts[d];
    result.target[d] = piece(i, tiles.size[d], lanes.first[d]);
    if (lanes.across != Across::kBands || d != bands.axis) continue;
    // The last band is shorter, and no tile straddles its end.
    result.lanes = ceil_div(target.size[d], bands.size) - (i >= tiles.in_last_band);
    if (i < tiles.in_last_band) {
      result.target[d] = piece(i, tiles.size[d], bands.last_size);
    } else {
      const Range rest = piece(i - tiles.in_last_band, tiles.size[d], bands.size - bands.last_size);
      result.target[d] = {bands.last_size + rest.begin, bands.last_size + rest.end};
    }
  }
  if (lanes.across == Across::kSamples) {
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
    if (d > 0 && shift != 0 && (axes[d - 1].by_tap || shift % steps[d - 1].target)) return false;
  }
  return true;
}

void Plan::list_positions(const Job& job, const Tile& tile, std::vector<Offsets>& positions) const {
  Extent size, count;
  for (int d = 0; d < 4; ++d) size[d] = count[d] = tile.target[d].size();
  const Extent strides = dense_strides(size, panels.row);
  Offsets first{0, 0}, step[4] = {{tiles.staged_strides[0], strides[0]}};
  for (int d = 1; d < 4; ++d) {
    const AxisSteps& axis = steps[d - 1];
    const Segment& segment = *job.segments[d - 1];
    const Range members =
        steps_within(segment.target, axis.target, tile.target[d]) & segment.members;
    count[d] = members.size();
    if (count[d] == 0) return positions.clear();
    const i64 from = segment.source + members.begin * axis.source;
    const i64 to = segment.target + members.begin * axis.target;
    first.a += (from - staged(d - 1, tile.target[d]).first) / axis.pitch * tiles.staged_strides[d];
    first.other += (to - tile.target[d].begin) * strides[d];
    step[d] = count[d] == 1 ? Offsets{0, 0}
                            : Offsets{axis.source / axis.pitch * tiles.staged_strides[d],
                                      axis.target * strides[d]};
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
