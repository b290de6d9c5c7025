// What the formulas of common_src/ops/grid_sample.h need from a device.
#pragma once

#include "cuda_src/device/common.cuh"

namespace po::cuda {

template <class T>
struct GridMath {
  static PO_DEVICE T floor(T x) { return ::floor(x); }
  static PO_DEVICE T clip(T x, T low, T high) { return lesser(greater(x, low), high); }
};

}  // namespace po::cuda
