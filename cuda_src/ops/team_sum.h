// For the launchers of kernels that sum in teams and in packs.
#pragma once

#ifndef __CUDACC_RTC__
#include "cuda_src/host/launch.h"

namespace po::cuda {

// The exponent of the least power of two that reaches `size`, or that of `most`.
inline int bits_for(i64 size, int most) {
  int bits = 0;
  while ((1 << bits) < size && (1 << bits) < most) ++bits;
  return bits;
}

// For a kernel that has a block for each piece of work, and does not loop over its grid.
inline Launch one_block_each(Session& session, i64 blocks) {
  if (blocks > INT32_MAX) fail(PO_MEMORY_ERROR, "cannot launch ", blocks, " blocks");
  Launch how = session.looping(1);
  how.grid.x = blocks;
  return how;
}

}  // namespace po::cuda
#endif
