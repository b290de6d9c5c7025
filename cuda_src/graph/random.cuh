// Philox4x64-10 (Salmon, Moraes, Dror and Shaw, 2011), the generator behind NumPy's `Philox`.
//
// Element i of a draw takes that generator's block i, so threads share no state.
#pragma once

#include "cuda_src/device/common.cuh"

namespace po::cuda {

struct Draw {
  unsigned long words[4];

  PO_DEVICE Draw(unsigned long key0, unsigned long key1, i64 i) : words{i + 1ul, 0, 0, 0} {
    constexpr unsigned long kMultipliers[] = {0xD2E7470EE14C6C93, 0xCA5A826395121157};
#pragma unroll
    for (int round = 0; round < 10; ++round) {
      const unsigned long a = words[0], b = words[2];
      words[0] = high_product(kMultipliers[1], b) ^ words[1] ^ key0;
      words[2] = high_product(kMultipliers[0], a) ^ words[3] ^ key1;
      words[1] = kMultipliers[1] * b, words[3] = kMultipliers[0] * a;
      key0 += 0x9E3779B97F4A7C15, key1 += 0xBB67AE8584CAA73B;
    }
  }

  // In [0, 1).
  PO_DEVICE double uniform(int word = 0) const { return (words[word] >> 11) * 0x1p-53; }

  // Box and Muller's transform.
  PO_DEVICE double normal() const {
    return sqrt(-2 * log(1 - uniform(0))) * cos(6.283185307179586 * uniform(1));
  }
};

}  // namespace po::cuda
