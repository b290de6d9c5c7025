// For launchers whose kernels load packs, and must give the same bits wherever an array lies.
#pragma once

#ifndef __CUDACC_RTC__
#include "cuda_src/host/launch.h"

namespace po::cuda {

// The array itself if it is null or a Pack can be loaded from its start, and otherwise a copy.
template <class T>
const T* realigned(Session& session, const T* array, i64 size) {
  if (are_aligned(array)) return array;
  T* const copy = session.workspace<T>(size);
  const CopyAxis axis{size, 1, 1};
  gather(session, copy, array, sizeof(T), &axis, 1);
  return copy;
}

}  // namespace po::cuda
#endif
