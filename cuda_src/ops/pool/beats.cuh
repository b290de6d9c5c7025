// The order in which max pooling compares.
#pragma once

#include "cuda_src/device/common.cuh"

namespace po::cuda {

// NaN wins, and otherwise an earlier value keeps its place. The GPU's own max drops NaN.
template <class T>
PO_DEVICE bool beats(T value, T best) {
  return !(value <= best) && best == best;
}

}  // namespace po::cuda
