// How threads share the lines of a reduction or a running sum. pytensor_ops/cuda/_lower/_teams.py
// chooses this from the shapes, so the order of a sum does not depend on the card.
#pragma once

#include "cuda_src/graph/walk.cuh"

namespace po::cuda {

// A team of threads takes each line. A long line is split into parts, for different blocks.
struct Teams {
  i64 lines, length;
  i64 parts, part_length;
  PackedDivisor groups;  // The blocks that one part of every line needs.
  i64 size_bits;         // A team has 2^size_bits threads.
  i64 apart_bits;        // Its members are neighbours, or else 2^apart_bits threads apart.

  PO_DEVICE int size() const { return 1 << size_bits; }
  PO_DEVICE int apart() const { return 1 << apart_bits; }
  // The run of threads over which a team is spread.
  PO_DEVICE int span() const { return size() << apart_bits; }
  PO_DEVICE int member() const { return (threadIdx.x >> apart_bits) & (size() - 1); }

  // Calls body(line, part, begin, end) for each of this thread's tasks. All of a block's threads
  // make the same calls but for `line`, which may be past the last one.
  template <class I, class Body>
  PO_DEVICE void for_each_task(const Body& body) const {
    const int team = apart_bits ? threadIdx.x & (apart() - 1) : threadIdx.x >> size_bits;
    for (I block = blockIdx.x; block < I(groups.value) * I(parts); block += gridDim.x) {
      I part = block;
      const I line = peel(part, groups.as<I>()) * (kThreads >> size_bits) + team;
      const I begin = part * I(part_length);
      body(line, part, begin, begin + lesser(I(length) - begin, I(part_length)));
    }
  }
};

}  // namespace po::cuda
