// For the launchers of kernels that sum in teams and in packs.
#pragma once

#include "cuda_src/host/launch.h"

namespace po::cuda {

// The exponent of the least power of two that reaches `size`, or that of `most`.
inline int bits_for(i64 size, int most) {
  int bits = 0;
  while ((1 << bits) < size && (1 << bits) < most) ++bits;
  return bits;
}

// An array itself, or a copy if it is misaligned. Taking a narrower kernel would change the order
// of a sum.
template <class T>
const T* realigned(Session& session, const T* data, i64 size) {
  if (are_aligned(data) || size == 0) return data;
  T* const copy = session.workspace<T>(size);
  const CopyAxis axis{size, 1, 1};
  gather(session, copy, data, sizeof(T), &axis, 1);
  return copy;
}

}  // namespace po::cuda
