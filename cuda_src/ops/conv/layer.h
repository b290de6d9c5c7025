// A convolution layer's launch, for the operations that are built on it.
#pragma once

#include "cuda_src/ops/conv/depthwise.h"

namespace po::cuda {

template <class T>
void convolve_layer(Session&, const conv::Problem&, Direction, const Operands<T>&);

}  // namespace po::cuda
