// A register-blocked matrix product on operands that are in the cache.
#pragma once

#include "cpu_src/simd/vector.h"

namespace po {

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

// Rows of memory that are needed next, to be fetched while the product runs.
struct Ahead {
  const void* data = nullptr;
  i64 bytes = 0, rows = 1, pitch = 0;
};

// C[row][column] (+)= the sum over steps of A[row][step] * B[step][column]. The rows of B and C
// are `vectors` whole vectors. Each element's sum runs in the order of the steps.
template <class T>
struct Matrices {
  const T* a;
  i64 a_row, a_step;
  const T* b;
  i64 b_step;
  T* c;
  i64 c_row;
  i64 rows, steps, vectors;
  bool add;
  Ahead ahead[2] = {};
};

template <class T>
void multiply(const Matrices<T>& product);

}  // namespace po
