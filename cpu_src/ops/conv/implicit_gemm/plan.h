// How the direct algorithm divides a convolution: what a vector's lanes stand for, the
// tiles, and the tables that the microkernel follows.
//
// The weight gradient has the forward pass's plan, and reads the target too.
#pragma once

#include <vector>

#include "cpu_src/ops/conv/implicit_gemm/microkernel.h"
#include "cpu_src/ops/conv/layout.h"

namespace po::conv {

// Target channels fill a vector best when there are many. Otherwise each lane is a
// convolution of its own: another group, another sample, or another band of one image.
enum class Lanes { kChannels, kGroups, kSamples, kBands };

// Targets on one axis that use the same taps: target + m * target_step, for m in
// `members`, reads source + m * source_step + each tap's offset.
struct Segment {
  struct Tap {
    i64 index, offset;
  };
  std::vector<Tap> taps;
  i64 target, source;
  Range members;
};

struct AxisPlan {
  std::vector<Segment> segments;
  i64 target_step, source_step;
  i64 pitch;  // Only every pitch-th source is ever read, and so staged.
  // One segment per tap, holding only the targets for which that tap is not padding.
  bool by_tap;
};

// One call of the microkernel per tile: a segment from each axis.
struct Job {
  const Segment* segments[kSpatialAxes];
  // By channel, then tap: the offsets into the staged source and the packed weights.
  std::vector<Offsets> taps;
  i64 taps_per_channel;
};

struct Tile {
  std::array<Range, 4> target;  // Batch, z, y, x; for lane 0, where lanes differ in these.
  i64 lanes;                    // In use, if they are samples or bands.
};

// What is staged along one axis: `count` sources from `first`, padding included.
struct Staged {
  i64 first, count;
};

class Plan {
 public:
  // The thread count may change the tiles, but never the order of any sum.
  // With `only_cycles`, planning stops once the cost is known.
  Plan(const Problem& problem, Direction direction, int item_size, bool only_cycles = false);

  i64 tile_count() const { return counts_[0] * counts_[1] * counts_[2] * counts_[3]; }
  Tile tile(i64 index) const;
  Staged staged(int axis, Range targets) const;
  // The offsets into the staged source and the target tile of a job's positions.
  void list_positions(const Job& job, const Tile& tile, std::vector<Offsets>& positions) const;
  bool same_positions(const Tile& a, const Tile& b) const;

  bool transposed;
  Window window;
  DataLayout source, target;
  i64 source_lane = 0, target_lane = 0;  // Their strides from one lane to the next.
  i64 groups, source_channels, target_channels, taps;

  Lanes lanes;
  int width;  // Of a vector.
  // Elements per source value and per target value in the tiles: 1, or the width.
  i64 cell;
  int band_axis = 0;  // An index into an Extent.
  i64 band = 0;       // Targets per lane on that axis.
  i64 group_blocks;   // Groups, or vectors of them.

  // Target channels are computed a panel at a time, in rows of `row` elements.
  i64 panel_channels, panels, row;
  i64 weight_cell, weight_row;  // The same two for the packed weights.
  // The source channels and the panels that one task takes.
  i64 task_channels, task_panels;

  Extent tile_size, staged_strides;
  i64 staged_channel;  // The stride between staged channels.
  AxisPlan axes[kSpatialAxes];
  std::vector<Job> jobs;
  bool one_job_each;  // Whether every target is in exactly one job.
  double cycles;      // A rough cost of the whole pass.
  int threads;

 private:
  void choose_lanes(const Problem& problem);
  void choose_panels();
  void plan_axes();
  void choose_tiles();
  void list_jobs(bool flip);
  Extent staged_extent(const Extent& tile) const;
  bool needs_by_tap(int axis) const;
  i64 halo(int axis) const;

  Direction direction_;
  int item_size_;
  Extent whole_, counts_;  // What lane 0 covers, and in how many tiles.
  i64 full_tiles_ = 0;     // Along the band axis, the tiles in which the last lane has work.
  i64 last_band_ = 0;      // That lane's targets.
};

}  // namespace po::conv
