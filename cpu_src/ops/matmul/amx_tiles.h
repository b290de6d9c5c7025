// The innermost loops of a float32 product on Intel's matrix unit, AMX.
//
// The unit multiplies bfloat16 numbers, which have 8 significant bits, and sums in float32. A float
// is exactly the sum of three of them: high + middle + low. Of the nine products of two floats'
// parts, three are below a float's rounding error. The other six take the unit less than half as
// long as one multiply-add takes the vector units. It drops subnormal parts, so a float below
// 2**-103 may lose digits.
#pragma once

#include "cpu_src/ops/matmul/fetcher.h"
#include "cpu_src/simd/copy.h"
#include "cpu_src/simd/vector.h"

namespace po::amx {

// A tile register holds kSide rows of kSide words. A word has one part of two floats, which are
// kSide steps apart. A's tiles have a row for each of its rows, and B's one for each pair of steps.
inline constexpr i64 kSide = 16, kTile = kSide * kSide;
// A block is kBlock rows of A, or columns of B, for kBlock steps: [part][half][tile].
inline constexpr i64 kBlock = 2 * kSide, kPacked = 3 * 2 * kTile;

using Floats = Vec<float>;
using Words = Vec<unsigned>;

// The tile registers are in use for as long as this lives.
struct Registers {
  Registers() {
    static constexpr struct alignas(64) {
      unsigned char palette = 1, unused[15] = {};
      unsigned short row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      unsigned char rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } kShapes;
    asm volatile("ldtilecfg %0" ::"m"(kShapes));
  }
  ~Registers() { asm volatile("tilerelease"); }
};

// Writes a row of each part's tile. `largest` follows the magnitudes, as bits, so NaN is highest.
PO_INLINE void split(unsigned* to, Floats first, Floats second, Words& largest) {
  constexpr unsigned kUpper = 0xffff0000, kHalfUnit = 0x8000, kMagnitude = 0x7fffffff;
  largest = greater_of(largest, greater_of(bit_cast<Words>(first) & kMagnitude,
                                           bit_cast<Words>(second) & kMagnitude));
  PO_UNROLL for (int part = 0; part < 3; ++part) {
    // The high part is rounded, so that the products that are left out have no common sign.
    const unsigned rounding = part == 0 ? kHalfUnit : 0;
    const Words a = bit_cast<Words>(first) + rounding, b = bit_cast<Words>(second) + rounding;
    store(to + part * 2 * kTile, a >> 16 | (b & kUpper));
    first -= bit_cast<Floats>(a & kUpper), second -= bit_cast<Floats>(b & kUpper);
  }
}

// An operand seen as lines, which are A's rows or B's columns. One of its strides is 1.
struct Lines {
  const float* data;
  i64 line, step, lines, steps;
};

// Up to kSide vectors that are `pitch` apart, with zeros beyond the operand.
PO_INLINE void load_square(Floats* square, const float* from, i64 pitch, i64 rows, i64 lanes) {
  if (rows >= kSide && lanes >= kSide) {
    PO_UNROLL for (int i = 0; i < kSide; ++i) square[i] = load(from + i * pitch);
    return;
  }
  const int count = std::clamp<i64>(lanes, 0, kSide);
  PO_UNROLL for (int i = 0; i < kSide; ++i) square[i] =
      load(from + i * pitch, i < rows ? count : 0);
}

// Packs into [block of lines][block of steps] order, and returns the largest magnitude's bits.
inline unsigned pack(unsigned* packed, const Lines x, bool is_a) {
  const bool along_steps = x.step == 1, transposes = along_steps != is_a;
  const i64 halves = 2 * ceil_div(x.lines, kBlock), blocks = ceil_div(x.steps, kBlock);
  const i64 pitch = along_steps ? x.line : x.step;
  Words largest{};
  // In the order of the operand's memory.
  for (i64 outer = 0; outer < (along_steps ? halves : blocks); ++outer) {
    for (i64 inner = 0; inner < (along_steps ? blocks : halves); ++inner) {
      const i64 half = along_steps ? outer : inner, block = along_steps ? inner : outer;
      const i64 lines = x.lines - half * kSide, steps = x.steps - block * kBlock;
      const float* const from = x.data + half * kSide * x.line + block * kBlock * x.step;
      unsigned* const to = packed + (half / 2 * blocks + block) * kPacked + half % 2 * kTile;
      if (!transposes && lines >= kSide && steps >= kBlock) {
        for (int i = 0; i < kSide; ++i) {
          const float* const row = from + i * pitch;
          split(to + i * kSide, load(row), load(row + kSide * x.step), largest);
        }
        continue;
      }
      Floats squares[2][kSide];
      for (int s = 0; s < 2; ++s) {
        Floats square[kSide];
        const i64 left = steps - s * kSide;
        load_square(square, from + s * kSide * x.step, pitch, along_steps ? lines : left,
                    along_steps ? left : lines);
        if (transposes) transpose_square<float>(square);
        PO_UNROLL for (int i = 0; i < kSide; ++i) squares[s][i] = square[i];
      }
      for (int i = 0; i < kSide; ++i) split(to + i * kSide, squares[0][i], squares[1][i], largest);
    }
  }
  return across_lanes<unsigned>(largest, greater_of<Words>)[0];
}

// Registers 0 to 3 hold the sums, 4 and 5 the halves of a part of A, and 6 and 7 those of B.
template <int kRegister>
PO_INLINE void load_tile(const void* from, i64 pitch = kVectorBytes) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(pitch), "i"(kRegister) : "memory");
}

template <int kRegister>
PO_INLINE void store_tile(float* to, i64 pitch) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(pitch), "i"(kRegister) : "memory");
}

template <int kHalfOfA, int kHalfOfB>
PO_INLINE void multiply_halves() {
  asm volatile("tdpbf16ps %%tmm%c0, %%tmm%c1, %%tmm%c2" ::"i"(6 + kHalfOfB), "i"(4 + kHalfOfA),
               "i"(2 * kHalfOfA + kHalfOfB));
}

// Each loads a new part of one operand, and multiplies it by the other's.
PO_INLINE void next_of_a(const unsigned* part) {
  load_tile<4>(part), multiply_halves<0, 0>(), multiply_halves<0, 1>();
  load_tile<5>(part + kTile), multiply_halves<1, 0>(), multiply_halves<1, 1>();
}

PO_INLINE void next_of_b(const unsigned* part) {
  load_tile<6>(part), multiply_halves<0, 0>(), multiply_halves<1, 0>();
  load_tile<7>(part + kTile), multiply_halves<0, 1>(), multiply_halves<1, 1>();
}

// How often `multiply_blocks` advances the fetcher for each block.
inline constexpr int kFetches = 6;

// Gives kBlock x kBlock sums over `blocks` blocks of steps, or adds to them.
PO_INLINE void multiply_blocks(float* sums, i64 sums_row, bool adds, const unsigned* a,
                               const unsigned* b, i64 blocks, gemm::Fetcher& fetcher) {
  constexpr i64 kMiddle = 2 * kTile, kLow = 4 * kTile;
  float* const lower = sums + kSide * sums_row;
  const i64 pitch = sums_row * sizeof(float);
  if (adds) {
    load_tile<0>(sums, pitch), load_tile<2>(lower, pitch);
    load_tile<1>(sums + kSide, pitch), load_tile<3>(lower + kSide, pitch);
  } else {
    asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
  }
  for (; blocks > 0; --blocks, a += kPacked, b += kPacked) {
    load_tile<6>(b), load_tile<7>(b + kTile);
    next_of_a(a + kLow), fetcher.advance();
    next_of_a(a + kMiddle), fetcher.advance();
    next_of_b(b + kMiddle), fetcher.advance();
    next_of_a(a), fetcher.advance();
    next_of_b(b + kLow), fetcher.advance();
    next_of_b(b), fetcher.advance();
  }
  store_tile<0>(sums, pitch), store_tile<2>(lower, pitch);
  store_tile<1>(sums + kSide, pitch), store_tile<3>(lower + kSide, pitch);
}

// A few rows of C, with their packed operands.
struct Panel {
  const unsigned *a, *b;
  i64 blocks;
  float* c = nullptr;
  i64 c_row = 0, rows = 0, columns = 0;
  bool adds = false;
};

inline void multiply_panel(const Panel p, gemm::Fetcher fetcher) {
  const i64 down = ceil_div(p.rows, kBlock), across = ceil_div(p.columns, kBlock);
  fetcher.spread_over(down * across * p.blocks * kFetches, 8);
  alignas(kCacheLine) float edge[kBlock * kBlock];  // Stands in for a block that C cuts short.
  for (i64 j = 0; j < across; ++j) {
    for (i64 i = 0; i < down; ++i) {
      const i64 height = piece(i, kBlock, p.rows).size(),
                width = piece(j, kBlock, p.columns).size();
      const bool is_whole = height == kBlock && width == kBlock;
      float* const c = p.c + (i * p.c_row + j) * kBlock;
      const CopyAxis axes[] = {{height, kBlock, p.c_row}, {width, 1, 1}};
      if (!is_whole && p.adds) copy_strided(edge, c, axes, 2);
      multiply_blocks(is_whole ? c : edge, is_whole ? p.c_row : kBlock, p.adds,
                      p.a + i * p.blocks * kPacked, p.b + j * p.blocks * kPacked, p.blocks,
                      fetcher);
      if (!is_whole) copy_back(edge, c, axes, 2);
    }
  }
}

}  // namespace po::amx
