// What all of LRN's kernels take. lrn.cu has the formulas.
#pragma once

#include "cuda_src/device/kernel.h"

namespace po::cuda {

// The data is a matrix with a row for each (outer, channel), and `inner` columns.
template <class T>
struct Lrn {
  const T *x, *dy;
  T* result;
  i64 rows, inner;
  Divisor<i64> channels;
  i64 below, above;  // Channel c sums the channels from c - below to c + above.
  T gain, k;
  T beta, beta_rest;  // The second is what rounding to T took off the first.
};

#ifndef __CUDACC_RTC__
class Session;

// narrow.cu. Returns false, having done nothing, if its kernels do not suit the layer.
bool launch_narrow_lrn(Session& session, Lrn<float> lrn);
#endif

}  // namespace po::cuda
