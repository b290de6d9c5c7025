// Pooling in float32 over the usual square windows, which pool.cu tries first.
#pragma once

#include "cuda_src/device/window.h"

namespace po::cuda {

// The arrays are (outer, y, x, inner). The other fields are as in pool.cu.
struct SquarePool {
  const float* from;
  float* to;
  unsigned char* taps;
  Axis<int> y, x;
  int outer, inner;
  bool average, count_padding, summed;
};

#ifndef __CUDACC_RTC__
class Session;

// Returns false, having done nothing, if no kernel suits the window.
bool launch_square_pool(Session& session, const SquarePool& pool, bool backward);
#endif

}  // namespace po::cuda
