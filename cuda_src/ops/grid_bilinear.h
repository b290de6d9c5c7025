// The usual case of grid sampling has kernels of its own: linear sampling of float32 images with
// two axes, in arrays that 32 bits can index. Its second derivatives take the general kernels.
#pragma once

#include "cuda_src/ops/grid_sample.h"

namespace po::cuda {

struct BilinearLayout {
  int sample, channel, position;  // Strides.
  Divisor<int> positions;
};

struct BilinearProblem {
  grid::Axis<float> axes[2];
  BilinearLayout x, y;
  const float* grid;
  int batch, channels;
  Divisor<int> groups, width;
  bool channels_last;
};

struct BilinearSample {
  PO_KERNEL("grid_bilinear.cu", bilinear_sample);
  BilinearProblem problem;
  const float* x;
  float* y;
};

struct BilinearSlopes {
  PO_KERNEL("grid_bilinear.cu", bilinear_slopes);
  BilinearProblem problem;
  const float *x, *dy;
  float* result;
};

struct BilinearCollect {
  PO_KERNEL("grid_bilinear.cu", bilinear_collect);
  BilinearProblem problem;
  const i64* keys;
  const int* starts;
  const float* dy;
  float* dx;
};

#ifndef __CUDACC_RTC__
class Session;

// False if the problem does not suit these kernels.
bool to_bilinear(Session& session, const GridProblem<float>& general, BilinearProblem& bilinear);
#endif

}  // namespace po::cuda
