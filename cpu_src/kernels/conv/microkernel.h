// A register-blocked matrix product whose operands are found through tables of offsets:
//
//   C[row.other + n] += sum over steps of A[row.a + step.a] * B[step.other + n]
//
// With output positions as rows and taps as steps this is a convolution. With the two
// tables swapped it is the weight gradient. A is never expanded into a matrix.
#pragma once

#include "common/simd.h"

namespace po::conv {

struct Offsets {
  i64 a, other;
};

// Which operands hold a vector per element; the other's scalars are broadcast.
enum class Vectors { kA, kB, kBoth };

// kTileRows[n - 1] rows of n vectors fill the vector registers, or, at 10 rows, the
// general ones that point to the rows.
#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kTileRows[] = {10, 10, 8, 6};
#elif defined(__AVX2__)
inline constexpr int kTileRows[] = {10, 6, 4};
#else
inline constexpr int kTileRows[] = {10, 5};
#endif
inline constexpr int kTileVectors = sizeof kTileRows / sizeof *kTileRows;

template <class T>
struct Product {
  const T *a, *b;
  T* c;
  const T* start;  // If set, every row of C starts from this one and is not read.
  const Offsets *rows, *steps;
  i64 row_count, step_count;
  int vectors;  // In a row of C, up to kTileVectors.
};

template <class T>
void multiply(Vectors kind, const Product<T>& product);

}  // namespace po::conv
