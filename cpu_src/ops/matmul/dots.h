#pragma once

#include "cpu_src/ops/matmul/gemm.h"

namespace po::gemm {

// For few columns. A's steps must be contiguous and C dense, with no runs, bias or activation.
template <class T>
void multiply_by_dots(const Gemm<T>& product);

}  // namespace po::gemm
