// Chooses what the lanes of a vector stand for, by a rough count of each choice's cycles.
#pragma once

#include "cpu_src/ops/conv/implicit_gemm/geometry.h"

namespace po::conv {

// Target channels fill a vector best when there are many. Otherwise each lane is a convolution of
// its own: another group, another sample, or another band of one image.
enum class Across { kChannels, kGroups, kSamples, kBands };

// One spatial axis of the target, cut into a band for each lane.
struct Bands {
  int axis = 0;       // An index into an Extent.
  i64 size = 0;       // The targets in a band.
  i64 last_size = 0;  // And in the last one, which may be shorter.
};

struct Lanes {
  Across across;
  double cycles;  // Of the whole pass.
  Bands bands;
  i64 cell;          // The elements that a tile holds for each value: 1, or a whole vector.
  i64 group_blocks;  // The groups, or the vectors of them.
  Extent first;      // The targets that lane 0 covers.
  i64 source_stride = 0, target_stride = 0;  // From one lane to the next.
};

Lanes choose_lanes(const Geometry& geometry);

}  // namespace po::conv
