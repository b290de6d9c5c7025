// For a kernel that loads packs, and is chosen by shape alone so that its bits never vary.
#pragma once

#include "cuda_src/host/launch.h"

namespace po::cuda {

// `data` itself, or an aligned copy if it is a view that starts between two packs of N.
template <int N, class T>
const T* aligned_or_copied(Session& session, const T* data, i64 count) {
  if (reinterpret_cast<size_t>(data) % (N * sizeof(T)) == 0) return data;
  T* const copy = session.workspace<T>(count);
  const CopyAxis axis{count, 1, 1};
  gather(session, copy, data, sizeof(T), &axis, 1);
  return copy;
}

}  // namespace po::cuda
