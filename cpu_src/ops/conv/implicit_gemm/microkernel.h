// A register-blocked matrix product whose operands are found through tables of offsets:
//
//   C[row.other + n] += sum over steps of A[row.a + step.a] * B[step.other + n]
//
// With output positions as rows and taps as steps this is a convolution. With the two
// tables swapped it is the weight gradient. A is never expanded into a matrix.
#pragma once

#include "cpu_src/simd/tile_product.h"

namespace po::conv {

struct Offsets {
  i64 a, other;
};

// Which operands hold a vector per element; the other's scalars are broadcast.
enum class Vectors { kA, kB, kBoth };

template <class T>
struct Product {
  const T *a, *b;
  T* c;
  const T* start;  // If set, every row of C starts from this one and is not read.
  const Offsets *rows, *steps;
  i64 row_count, step_count;
  int vectors;       // In a row of C, up to kTileVectors.
  Ahead ahead = {};  // The next product's part of B, as one row.
};

template <class T>
void multiply(Vectors kind, const Product<T>& product);

}  // namespace po::conv
