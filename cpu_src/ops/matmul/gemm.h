// A threaded matrix product on arrays in memory, with any strides.
#pragma once

#include "cpu_src/ops/matmul/epilogue.h"
#include "cpu_src/simd/activation.h"

namespace po {

// Index i of an axis is at (i / run) * jump + (i % run) * step, so that one axis can run over the
// positions of several samples.
struct Spacing {
  i64 step, jump = 0;

  i64 offset(i64 index, i64 run) const {
    return index < run ? index * step : index / run * jump + index % run * step;
  }
};

// C[row][column] = activation(bias + the sum over steps of A[row][step] * B[step][column]), for
// each of the `groups`. No size is zero.
template <class T>
struct Gemm {
  i64 groups, rows, columns, steps;
  i64 column_run, step_run;  // At most one is shorter than its axis.
  const T* a;
  Spacing a_group;
  i64 a_row;
  Spacing a_step;
  const T* b;
  Spacing b_group, b_step, b_column;
  T* c;
  i64 c_group, c_row;
  Spacing c_column;
  // The rest needs contiguous columns in C. A group's biases follow the last one's.
  const T* bias = nullptr;
  bool bias_by_row = false;
  Activation activation = Activation::kNone;
  // Whether C is dense, and the steps may be summed in shares.
  bool may_share = false;
  i64 group_run = groups;
  // In place of the bias and the activation above. C must be dense, and part of its result.
  const gemm::Epilogue<T>* epilogue = nullptr;

  // A rough cost on one core, without reading the arrays from memory.
  double cycles() const;
  // Whether B is a constant that is worth keeping packed.
  bool keeps_b() const;
  void run() const;
};

}  // namespace po
