#pragma once

#include "cuda_src/ops/staged_planes.h"

namespace po::cuda {

// The taps are few enough to travel in the kernel's argument, which saves the launches that would
// write them.
inline constexpr int kPlaneTaps = 4, kMostPlaneTapRows = 192;

// A tap whose weight is zero is not read.
struct PlaneTaps {
  int first;
  float weights[kPlaneTaps];
};

// A pass takes a plane from (plane_outer, from_length, inner) to (plane_outer, length, inner). A
// thread keeps a position of the last two axes, which is a pack if `inner` allows, and `groups`
// such threads take turns at the rest.
struct PlanePass {
  int plane_outer, from_length, length, inner, groups;
  int most_taps;
  Divisor<int> inner_positions, positions;
};

// A pass for each of the two axes.
struct ResamplePlanes {
  PO_KERNEL("resample_planes.cu", resample_planes);
  const float* from;
  float* to;
  StagedPlanes planes;
  PlanePass passes[2];
  PlaneTaps taps[kMostPlaneTapRows];  // The first pass's, then the second's.
};

// The mean of each plane, which 2^team_bits threads make.
struct AveragePlanes {
  PO_KERNEL("resample_planes.cu", average_planes);
  const float* from;
  float* to;
  StagedPlanes planes;
  float share;
  int team_bits;
};

}  // namespace po::cuda

#ifndef __CUDACC_RTC__
namespace po::cuda {

// False if the call does not suit these kernels.
bool resample_in_shared_memory(Session& session, const po_call& call);

}  // namespace po::cuda
#endif
