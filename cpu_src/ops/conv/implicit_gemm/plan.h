// How the implicit matrix product divides a convolution. Each decision is made once, from those
// before it:
//
//   Geometry -> Lanes -> Panels -> Segments -> Tiles -> Jobs
//
// A task stages one tile of the source and computes some panels of the target from it. For each
// panel it calls the microkernel once for each job.
#pragma once

#include "cpu_src/ops/conv/implicit_gemm/microkernel.h"
#include "cpu_src/ops/conv/implicit_gemm/segments.h"

namespace po::conv {

// A panel is the target channels that the microkernel keeps in registers together.
struct Panels {
  i64 channels, count;
  i64 row;                      // The elements that a panel holds for one position.
  i64 weight_cell, weight_row;  // In the packed weights: for one value, and for one tap.
  // The block of the weight gradient that one task sums. For the other directions, everything.
  i64 block_channels, block_panels;
};

struct Tiles {
  Extent size, counts;
  i64 in_last_band;  // Along the bands' axis, the tiles in which the last lane has work.
  // A staged tile of the source is [channel][n][z][y][x][cell].
  Extent staged_strides;
  i64 staged_channel;

  i64 count() const { return counts[0] * counts[1] * counts[2] * counts[3]; }
};

// One segment from each axis.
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

// The thread count may change the tiles, but never the order of any sum.
class Plan : public Geometry {
 public:
  Plan(const Problem& problem, Direction direction, int item_size);
  Plan(const Plan&) = delete;  // The jobs point into the segments.

  Tile tile(i64 index) const;
  Staged staged(int axis, Range targets) const;
  // The offsets into the staged source and the target tile of a job's positions.
  void list_positions(const Job& job, const Tile& tile, std::vector<Offsets>& positions) const;
  bool same_positions(const Tile& a, const Tile& b) const;

  const Lanes lanes;
  const int threads;
  const Panels panels;
  const Segments axes;
  const bool one_job_each;  // Whether every target is in exactly one job.
  const Tiles tiles;
  const i64 task_panels;
  const std::vector<Job> jobs;
};

}  // namespace po::conv
