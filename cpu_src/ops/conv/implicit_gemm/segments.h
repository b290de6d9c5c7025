// Sorts the targets along each axis into segments, within which every target uses the same taps.
#pragma once

#include <vector>

#include "cpu_src/ops/conv/implicit_gemm/lanes.h"

namespace po::conv {

// For m in `members`, the target at `target + m * steps.target` reads the source at
// `source + m * steps.source + offset`, for each tap's offset.
struct Segment {
  struct Tap {
    i64 index, offset;
  };
  std::vector<Tap> taps;
  i64 target, source;
  Range members;
};

struct AxisSegments {
  std::vector<Segment> segments;
  // Whether each tap has a segment, which holds only the targets for which it is not padding.
  // Then no padding is staged or multiplied, but a target is in several segments.
  bool by_tap;
};

using Segments = std::array<AxisSegments, kSpatialAxes>;

// A task sums over `channels` source channels.
Segments find_segments(const Geometry& geometry, const Lanes& lanes, i64 channels);

// Whether every target is in exactly one segment of each axis.
bool is_partition(const Geometry& geometry, const Segments& axes);

}  // namespace po::conv
