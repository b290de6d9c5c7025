// Element i of a draw takes the generator's block i.
#pragma once

#include "common_src/philox.h"
#include "cuda_src/device/common.cuh"

namespace po::cuda {

struct Draw : Philox {
  PO_DEVICE Draw(Word key0, Word key1, i64 i)
      : Philox(key0, key1, i, [](Word a, Word b) { return high_product(a, b); }) {}
};

}  // namespace po::cuda
