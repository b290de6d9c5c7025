// Convolution as an implicit matrix product, in all three directions:
//
//   C[row.other + column] = sum over steps of A[row.offset + step.offset] * B[step.other + column]
//
// A is the source, and zero where row.at + step.at lies outside it. With positions as rows and
// (channel, tap) as steps, B is the weights and C the target. The weight gradient swaps the two,
// and splits its long sum among blocks. Rows and steps are decoded once into tables in shared
// memory. Slabs of A and B are double-buffered there, and each thread keeps its sums in registers.
#include "cuda_src/device/common.cuh"
#include "cuda_src/ops/conv.h"

namespace po::cuda {

template <class I>
struct alignas(16) Source {
  Unsigned<I> offset, at[3];
};

// A coordinate that no other can bring back inside, and an offset that does not exist.
template <class I>
inline constexpr Unsigned<I> kFar = Unsigned<I>(1) << (8 * sizeof(I) - 2);
template <class I>
inline constexpr Unsigned<I> kNone = ~Unsigned<I>(0);

// Member m is target `target + m * target_step`. Its jth tap, `tap + j * tap_step`, reads the
// source at `source + m * source_step + j * tap_shift`.
template <class I>
struct Phase {
  I target, source, tap, taps;
};

template <class I>
PO_DEVICE Phase<I> phase_of(const ConvAxis<I>& axis, Direction direction, I number) {
  if (direction != Direction::kInput) return {0, -axis.before, 0, axis.kernel};
  for (I tap = 0; tap < lesser(axis.tap_step, axis.kernel); ++tap) {
    const I distance = number + axis.before - tap * axis.dilation;
    if (distance % axis.stride != 0) continue;
    return {number, distance / axis.stride, tap, (axis.kernel - 1 - tap) / axis.tap_step + 1};
  }
  return {number, 0, 0, 0};
}

// These two fill in a table's entry, and return its offset in the target or in the weights.

template <class T, class I>
PO_DEVICE Unsigned<I> decode_position(const Conv<T, I>& p, const Phase<I>* phase, I index,
                                      Source<I>& entry) {
  using U = Unsigned<I>;
  U offset = 0, other = 0;
  bool exists = true;
#pragma unroll
  for (int d = 2; d >= 0; --d) {
    const ConvAxis<I>& axis = p.axes[d];
    const I member = peel(index, axis.members);
    const I target = phase[d].target + member * axis.target_step;
    const U at = phase[d].source + member * axis.source_step;
    exists &= target < axis.target_size;
    entry.at[d] = at;
    offset += at * p.source.axes[d];
    other += target * p.target.axes[d];
  }
  entry.offset = offset + index * p.source.sample;
  if (exists && index < p.batch) return other + index * p.target.sample;
  entry.at[0] = kFar<I>;
  return kNone<I>;
}

template <class T, class I>
PO_DEVICE Unsigned<I> decode_tap(const Conv<T, I>& p, const Phase<I>* phase, I index, I count,
                                 Source<I>& entry) {
  using U = Unsigned<I>;
  if (index >= count) {
    entry = {0, {kFar<I>, 0, 0}};
    return kNone<I>;
  }
  // In the order of memory.
  I channel = p.channels_last ? peel(index, p.source_channels) : 0;
  U offset = 0, other = p.weights.origin;
#pragma unroll
  for (int d = 2; d >= 0; --d) {
    const I j = peel(index, phase[d].taps);
    const U at = j * p.axes[d].tap_shift;
    entry.at[d] = at;
    offset += at * p.source.axes[d];
    other += (phase[d].tap + j * p.axes[d].tap_step) * p.weights.axes[d];
  }
  channel += index;
  entry.offset = offset + channel * p.source.channel;
  return other + channel * p.weights.source_channel;
}

// How `Threads` threads with `Each` items share one side of a tile. Item i of thread t is row or
// column i * Threads + t, so that the stores of C are coalesced. In shared memory it has a slot
// beside the thread's other items, so that they load as vectors without bank conflicts.
template <class T, int Threads, int Each>
struct Share {
  static constexpr int kVector = Each * sizeof(T) < 16 ? Each : 16 / sizeof(T);
  struct alignas(kVector * sizeof(T)) Vector {
    T values[kVector];
  };

  static PO_DEVICE int slot(int thread, int item) {
    return (item / kVector * Threads + thread) * kVector + item % kVector;
  }
  static PO_DEVICE int line(int slot) {
    const int vector = slot / kVector;
    return (vector / Threads * kVector + slot % kVector) * Threads + vector % Threads;
  }
  static PO_DEVICE void load(const T* slots, int thread, T (&items)[Each]) {
#pragma unroll
    for (int i = 0; i < Each; i += kVector) {
      const Vector vector = *reinterpret_cast<const Vector*>(slots + slot(thread, i));
#pragma unroll
      for (int v = 0; v < kVector; ++v) items[i + v] = vector.values[v];
    }
  }
};

template <class T, class I, int TileIndex, bool AlongRows>
__global__ void __launch_bounds__(kThreads, 2)
    conv_product(const __grid_constant__ ConvProduct<T, I, TileIndex, AlongRows> args) {
  using U = Unsigned<I>;
  constexpr int M = kTiles[TileIndex].rows, N = kTiles[TileIndex].columns;
  constexpr int K = sizeof(T) == 4 ? kTiles[TileIndex].depth : 8;
  constexpr int TM = kTiles[TileIndex].thread_rows, TN = kTiles[TileIndex].thread_columns;
  constexpr int kLoadsA = M * K / kThreads, kLoadsB = (N * K + kThreads - 1) / kThreads;
  constexpr int kSkew = 16 / sizeof(T);  // Puts the steps of one slot in different banks.
  // Where the sums fill half the registers, loading many steps ahead would spill them.
  constexpr int kUnrolled = sizeof(T) == 8 && TM * TN >= 32 ? 2 : K;
  static_assert(M / TM * (N / TN) == kThreads && kThreads % M == 0 && kThreads % N == 0);
  using Rows = Share<T, M / TM, TM>;
  using Columns = Share<T, N / TN, TN>;

  __shared__ __align__(16) T slab_a[2][K][M + kSkew];
  __shared__ __align__(16) T slab_b[2][K][N + kSkew];
  __shared__ Source<I> rows[M], steps[kThreads];
  __shared__ U row_others[M], step_others[kThreads], b_columns[N];
  __shared__ Phase<I> phase[3];
  __shared__ I origin[4];  // The tile's column, row, split and group.

  const Conv<T, I>& p = args.conv;
  const int thread = threadIdx.x;
  const bool swapped = p.direction == Direction::kWeight;
  // Neighbouring threads take whichever side of C or of B is contiguous.
  const bool c_along_rows = p.c_column != 1, b_along_steps = p.b_column != 1;
  const int own_row = c_along_rows ? thread % (M / TM) : thread / (N / TN);
  const int own_column = c_along_rows ? thread / (M / TM) : thread % (N / TN);
  const auto a_slot = [&](int i) {
    return AlongRows ? thread % M : thread / K + i * (kThreads / K);
  };
  const auto a_step = [&](int i) {
    return AlongRows ? thread / M + i * (kThreads / M) : thread % K;
  };
  const auto b_slot = [&](int i) {
    return b_along_steps ? thread / K + i * (kThreads / K) : thread % N;
  };
  const auto b_step = [&](int i) {
    return b_along_steps ? thread % K : thread / N + i * (kThreads / N);
  };
  const bool loads_b = N * K >= kThreads || thread < N * K;

  for (i64 tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
    if (thread == 0) {
      // Phases come first: they write to the same cache lines.
      i64 rest = tile;
#pragma unroll 1
      for (int d = 2; d >= 0; --d) {
        phase[d] = phase_of<I>(p.axes[d], p.direction, peel<i64>(rest, p.axes[d].phases));
      }
      origin[0] = peel(rest, p.column_tiles) * N;
      origin[1] = peel(rest, p.row_tiles) * M;
      origin[2] = peel(rest, p.splits);
      origin[3] = rest;
    }
    __syncthreads();
    const auto taps = [&] {
      return phase[0].taps * phase[1].taps * phase[2].taps * p.source_channels;
    };
    if (thread < M) {
      const I row = origin[1] + Rows::line(thread);
      row_others[thread] = swapped ? decode_tap(p, phase, row, taps(), rows[thread])
                                   : decode_position(p, phase, row, rows[thread]);
      rows[thread].offset += origin[3] * p.source.group;
    }
    if (thread < N) {
      const I column = origin[0] + Columns::line(thread);
      b_columns[thread] =
          column < p.columns ? origin[3] * p.b_group + column * p.b_column : kNone<I>;
    }
    I all_steps = taps();
    if (swapped) {
      all_steps = p.batch * p.axes[0].target_size * p.axes[1].target_size * p.axes[2].target_size;
    }
    const I end = lesser<i64>((origin[2] + 1) * p.split_steps, all_steps);

    T sums[TM][TN] = {}, next_a[kLoadsA], next_b[kLoadsB];
    const auto fetch = [&](int first) {
#pragma unroll
      for (int i = 0; i < kLoadsA; ++i) {
        const Source<I> row = rows[a_slot(i)], step = steps[first + a_step(i)];
        bool inside = true;
#pragma unroll
        for (int d = 0; d < 3; ++d) inside &= row.at[d] + step.at[d] < U(p.axes[d].source_size);
        next_a[i] = inside ? p.a[row.offset + step.offset] : 0;
      }
#pragma unroll
      for (int i = 0; i < kLoadsB && loads_b; ++i) {
        const U column = b_columns[b_slot(i)], step = step_others[first + b_step(i)];
        next_b[i] = column != kNone<I> && step != kNone<I> ? p.b[column + step] : 0;
      }
    };
    const auto stage = [&](int buffer) {
#pragma unroll
      for (int i = 0; i < kLoadsA; ++i) slab_a[buffer][a_step(i)][a_slot(i)] = next_a[i];
#pragma unroll
      for (int i = 0; i < kLoadsB && loads_b; ++i) slab_b[buffer][b_step(i)][b_slot(i)] = next_b[i];
    };

    for (I chunk = lesser<i64>(origin[2] * p.split_steps, end); chunk < end; chunk += kThreads) {
      step_others[thread] = swapped ? decode_position(p, phase, chunk + thread, steps[thread])
                                    : decode_tap(p, phase, chunk + thread, end, steps[thread]);
      __syncthreads();
      const int count = lesser<I>(end - chunk, kThreads);
      fetch(0);
#pragma unroll 1
      for (int first = 0, buffer = 0; first < count; first += K, buffer ^= 1) {
        stage(buffer);
        __syncthreads();  // The slab is whole, and nobody reads the other buffer any more.
        if (first + K < count) fetch(first + K);
#pragma unroll kUnrolled
        for (int k = 0; k < K; ++k) {
          T a[TM], b[TN];
          Rows::load(slab_a[buffer][k], own_row, a);
          Columns::load(slab_b[buffer][k], own_column, b);
#pragma unroll
          for (int m = 0; m < TM; ++m) {
#pragma unroll
            for (int n = 0; n < TN; ++n) sums[m][n] += a[m] * b[n];
          }
        }
      }
    }
    __syncthreads();  // With no steps, nothing else has published the rows.

    T* const c = p.c + origin[2] * p.c_size + origin[3] * p.c_group;
#pragma unroll
    for (int n = 0; n < TN; ++n) {
      const I column = origin[0] + n * (N / TN) + own_column;
      if (column >= p.columns) break;
      const T bias = p.bias && origin[2] == 0 ? p.bias[origin[3] * p.columns + column] : 0;
#pragma unroll
      for (int m = 0; m < TM; ++m) {
        const U row = row_others[Rows::slot(own_row, m)];
        if (row != kNone<I>) c[row + column * p.c_column] = sums[m][n] + bias;
      }
    }
    __syncthreads();
  }
}

}  // namespace po::cuda
