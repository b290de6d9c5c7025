// Large float32 products on Intel's matrix unit, as accurately as on the vector units.
#pragma once

#include "cpu_src/ops/matmul/gemm.h"

namespace po::amx {

// Returns false if the product is still to be done: there is no such unit, it would be no quicker,
// or an operand has values outside its range. C must be dense.
bool multiply(const Gemm<float>& g);

}  // namespace po::amx
