// Philox4x64-10 (Salmon, Moraes, Dror and Shaw, 2011), the generator behind NumPy's `Philox`.
//
// Any block of its output can be computed directly, so threads share no state.
#pragma once

#include "common_src/base.h"

namespace po {

struct Philox {
  using Word = unsigned long;

  // high(a, b) gives the upper half of a product.
  template <class High>
  Philox(Word key0, Word key1, i64 block, const High& high) : words{block + 1ul, 0, 0, 0} {
    constexpr Word kMultipliers[] = {0xD2E7470EE14C6C93, 0xCA5A826395121157};
    for (int round = 0; round < 10; ++round) {
      const Word a = words[0], b = words[2];
      words[0] = high(kMultipliers[1], b) ^ words[1] ^ key0;
      words[2] = high(kMultipliers[0], a) ^ words[3] ^ key1;
      words[1] = kMultipliers[1] * b, words[3] = kMultipliers[0] * a;
      key0 += 0x9E3779B97F4A7C15, key1 += 0xBB67AE8584CAA73B;
    }
  }

  // In [0, 1).
  double uniform(int word = 0) const { return i64(words[word] >> 11) * 0x1p-53; }

  Word words[4];
};

}  // namespace po
