// The arguments of the kernels in softmax.cu. The data is (outer, classes, inner), and a row is the
// classes at one outer and inner place. A team of threads shares a row, and a block holds as many
// teams as fit.
#pragma once

#include "common_src/ops/softmax.h"
#include "cuda_src/device/kernel.h"

namespace po::cuda {

template <class T>
struct SoftmaxWork {
  const T *first, *second, *upstream;
  const i64* labels;
  T *result, *loss;
  i64 rows, classes;
  int team_bits;  // A team has 2 to this power threads.
  softmax::Formula formula;
  softmax::Labelling<T> labelling;
};

// The most packs of a row that one thread keeps in registers.
inline constexpr int kKeptPacks = 8;
// A block's size when it passes over long rows in packs. A larger block leaves fewer rows in
// progress at once, so that more of each stays in L2 for the next pass.
inline constexpr int kLongRowThreads = 1024;

// How a block's rows lie in memory, so that it can move them in packs.
enum class RowLayout {
  kWholePacks,  // Each row is contiguous, and a whole number of packs.
  kRagged,      // Each is contiguous, but a pack may span two.
  kAcross       // A pack has one class of four rows.
};

// Reads each float32 row once, and keeps it in registers. As a template, it is not compiled along
// with the file's other kernels.
template <class T>
struct SoftmaxKept {
  PO_KERNEL("softmax.cu", softmax_kept);
  SoftmaxWork<T> work;
  Divisor<int> inner;
  RowLayout layout;
};

// Reads each row again for each pass, N elements at a time. If N > 1, rows are kWholePacks.
template <class T, int N>
struct SoftmaxRows {
  PO_KERNEL("softmax.cu", softmax_rows);
  SoftmaxWork<T> work;
  Divisor<i64> inner;
};

}  // namespace po::cuda
