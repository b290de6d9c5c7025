// Convolution as an implicit matrix product, in all three directions:
//
//   C[row.other + column] = sum over steps of A[row.offset + step.offset] * B[step.other + column]
//
// A is the source, and zero where row.at + step.at lies outside it. With positions as rows and
// (channel, tap) as steps, B is the weights and C the target. The weight gradient swaps the two,
// and splits its long sum among blocks.
//
// A block computes one tile of C. Its data moves like this:
//
//   global memory --fetch--> registers --stage--> a slab in shared memory --multiply--> the sums
//
// There are two slabs, so the next one is fetched while this one is multiplied. Dividing an index
// into coordinates is slow, so rows and steps are decoded once, into tables in shared memory.
#include "cuda_src/ops/conv/epilogue.cuh"
#include "cuda_src/ops/conv_indices.cuh"

namespace po::cuda {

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

// A tile is M rows by N columns, of which each thread has TM by TN. A slab is K steps deep.
template <class T, int TileIndex>
struct TileShape {
  static constexpr int M = kTiles[TileIndex].rows, N = kTiles[TileIndex].columns;
  static constexpr int K = sizeof(T) == 4 ? kTiles[TileIndex].depth : 8;
  static constexpr int TM = kTiles[TileIndex].thread_rows, TN = kTiles[TileIndex].thread_columns;
  static_assert(M / TM * (N / TN) == kThreads && kThreads % M == 0 && kThreads % N == 0);
  using Rows = Share<T, M / TM, TM>;
  using Columns = Share<T, N / TN, TN>;
};

// In shared memory: where the block's tile is, and its rows, columns and current steps.
template <class T, class I, class Shape>
struct Tables {
  // One thread calls this.
  PO_DEVICE void locate(const Conv<T, I>& p, i64 tile) {
    // Phases come first: they write to the same cache lines.
#pragma unroll 1
    for (int d = 2; d >= 0; --d) {
      phase[d] = phase_of<I>(p.axes[d], p.direction, peel<i64>(tile, p.axes[d].phases));
    }
    first_column = peel(tile, p.column_tiles) * Shape::N;
    first_row = peel(tile, p.row_tiles) * Shape::M;
    split = peel(tile, p.splits);
    group = tile;
  }

  PO_DEVICE I taps(const Conv<T, I>& p) const {
    return phase[0].taps * phase[1].taps * phase[2].taps * p.source_channels;
  }

  // Where this split's part of the sum ends.
  PO_DEVICE I last_step(const Conv<T, I>& p) const {
    const I positions =
        p.batch * p.axes[0].target_size * p.axes[1].target_size * p.axes[2].target_size;
    const I all = p.direction == Direction::kWeight ? positions : taps(p);
    return lesser<i64>((split + 1) * p.split_steps, all);
  }

  PO_DEVICE void decode_rows_and_columns(const Conv<T, I>& p, int thread) {
    if (thread < Shape::M) {
      const I row = first_row + Shape::Rows::line(thread);
      row_others[thread] = p.direction == Direction::kWeight
                               ? decode_tap(p, phase, row, taps(p), rows[thread])
                               : decode_position(p, phase, row, rows[thread]);
      rows[thread].offset += group * p.source.group;
    }
    if (thread < Shape::N) {
      const I column = first_column + Shape::Columns::line(thread);
      b_columns[thread] = column < p.columns ? group * p.b_group + column * p.b_column : kNone<I>;
    }
  }

  // Each thread decodes one step, from `first` on.
  PO_DEVICE void decode_steps(const Conv<T, I>& p, int thread, I first, I end) {
    step_others[thread] = p.direction == Direction::kWeight
                              ? decode_position(p, phase, first + thread, steps[thread])
                              : decode_tap(p, phase, first + thread, end, steps[thread]);
  }

  Source<I> rows[Shape::M], steps[kThreads];
  Unsigned<I> row_others[Shape::M], step_others[kThreads], b_columns[Shape::N];
  Phase<I> phase[3];
  I first_column, first_row, split, group;
};

// In shared memory: K steps of A and of B.
template <class T, class Shape>
struct alignas(16) Slab {
  static constexpr int kSkew = 16 / sizeof(T);  // Puts the steps of one slot in different banks.
  T a[Shape::K][Shape::M + kSkew], b[Shape::K][Shape::N + kSkew];
};

// A thread's share of the next slab, on its way from global memory. Neighbouring threads take
// whichever side of A, and of B, is contiguous there.
template <class T, class I, class Shape, bool AlongRows>
class SlabLoader {
 public:
  PO_DEVICE SlabLoader(const Conv<T, I>& p, int thread)
      : thread_(thread), b_along_steps_(p.b_column != 1) {}

  // `first` is the slab's first step in the table.
  PO_DEVICE void fetch(const Conv<T, I>& p, const Tables<T, I, Shape>& tables, int first) {
    using U = Unsigned<I>;
#pragma unroll
    for (int i = 0; i < kLoadsA; ++i) {
      const Source<I> row = tables.rows[a_slot(i)], step = tables.steps[first + a_step(i)];
      bool inside = true;
#pragma unroll
      for (int d = 0; d < 3; ++d) inside &= row.at[d] + step.at[d] < U(p.axes[d].source_size);
      a_[i] = inside ? p.a[row.offset + step.offset] : 0;
    }
#pragma unroll
    for (int i = 0; i < kLoadsB && loads_b(); ++i) {
      const U column = tables.b_columns[b_slot(i)], step = tables.step_others[first + b_step(i)];
      b_[i] = column != kNone<I> && step != kNone<I> ? p.b[column + step] : 0;
    }
  }

  PO_DEVICE void stage(Slab<T, Shape>& slab) const {
#pragma unroll
    for (int i = 0; i < kLoadsA; ++i) slab.a[a_step(i)][a_slot(i)] = a_[i];
#pragma unroll
    for (int i = 0; i < kLoadsB && loads_b(); ++i) slab.b[b_step(i)][b_slot(i)] = b_[i];
  }

 private:
  static constexpr int M = Shape::M, N = Shape::N, K = Shape::K;
  static constexpr int kLoadsA = M * K / kThreads, kLoadsB = (N * K + kThreads - 1) / kThreads;

  // A narrow tile has fewer elements of B than there are threads.
  PO_DEVICE bool loads_b() const { return N * K >= kThreads || thread_ < N * K; }

  // Where this thread's ith element goes in the slab.
  PO_DEVICE int a_slot(int i) const {
    return AlongRows ? thread_ % M : thread_ / K + i * (kThreads / K);
  }
  PO_DEVICE int a_step(int i) const {
    return AlongRows ? thread_ / M + i * (kThreads / M) : thread_ % K;
  }
  PO_DEVICE int b_slot(int i) const {
    return b_along_steps_ ? thread_ / K + i * (kThreads / K) : thread_ % N;
  }
  PO_DEVICE int b_step(int i) const {
    return b_along_steps_ ? thread_ % K : thread_ / N + i * (kThreads / N);
  }

  const int thread_;
  const bool b_along_steps_;
  T a_[kLoadsA], b_[kLoadsB];
};

// A thread's TM by TN elements of C, in registers.
template <class T, class I, class Shape>
class Sums {
 public:
  // Neighbouring threads take whichever side of C is contiguous.
  PO_DEVICE Sums(const Conv<T, I>& p, int thread)
      : row_(p.c_column != 1 ? thread % kRowThreads : thread / kColumnThreads),
        column_(p.c_column != 1 ? thread / kRowThreads : thread % kColumnThreads) {}

  PO_DEVICE void multiply(const Slab<T, Shape>& slab) {
    // Where the sums fill half the registers, loading later steps ahead would spill them.
    constexpr int kUnrolled = sizeof(T) == 8 && TM * TN >= 32 ? 1 : Shape::K;
#pragma unroll kUnrolled
    for (int k = 0; k < Shape::K; ++k) {
      T a[TM], b[TN];
      Shape::Rows::load(slab.a[k], row_, a);
      Shape::Columns::load(slab.b[k], column_, b);
#pragma unroll
      for (int m = 0; m < TM; ++m) {
#pragma unroll
        for (int n = 0; n < TN; ++n) sums_[m * TN + n] += a[m] * b[n];
      }
    }
  }

  PO_DEVICE void finish(const Conv<T, I>& p, const Tables<T, I, Shape>& tables) {
    if (p.epilogue.bias) {
#pragma unroll
      for (int n = 0; n < TN; ++n) {
        const I column = lesser<I>(column_of(tables, n), p.columns - 1);
        const T bias = p.epilogue.bias[tables.group * p.columns + column];
#pragma unroll
        for (int m = 0; m < TM; ++m) sums_[m * TN + n] += bias;
      }
    }
    if (p.epilogue.added) {
      const T* const added = p.epilogue.added + tables.group * p.c_group;
      for_each_sum(p, tables, [&](T& sum, Unsigned<I> at) { sum += added[at]; });
    }
    activate_all(p.epilogue.activation, sums_);
  }

  PO_DEVICE void store(const Conv<T, I>& p, const Tables<T, I, Shape>& tables) {
    T* const c = p.c + tables.split * p.c_size + tables.group * p.c_group;
    for_each_sum(p, tables, [&](T sum, Unsigned<I> at) { c[at] = sum; });
  }

 private:
  static constexpr int TM = Shape::TM, TN = Shape::TN;
  static constexpr int kRowThreads = Shape::M / TM, kColumnThreads = Shape::N / TN;

  PO_DEVICE I column_of(const Tables<T, I, Shape>& tables, int n) const {
    return tables.first_column + n * kColumnThreads + column_;
  }

  // Calls body(sum, its offset in its group's part of C) for the elements that exist.
  template <class Body>
  PO_DEVICE void for_each_sum(const Conv<T, I>& p, const Tables<T, I, Shape>& tables,
                              const Body& body) {
#pragma unroll
    for (int n = 0; n < TN; ++n) {
      const I column = column_of(tables, n);
      if (column >= p.columns) break;
#pragma unroll
      for (int m = 0; m < TM; ++m) {
        const Unsigned<I> row = tables.row_others[Shape::Rows::slot(row_, m)];
        if (row != kNone<I>) body(sums_[m * TN + n], row + column * p.c_column);
      }
    }
  }

  const int row_, column_;  // This thread's place among those that share the rows and the columns.
  T sums_[TM * TN] = {};
};

template <class T, class I, int TileIndex, bool AlongRows>
__global__ void __launch_bounds__(kThreads, 2)
    conv_product(const __grid_constant__ ConvProduct<T, I, TileIndex, AlongRows> args) {
  using Shape = TileShape<T, TileIndex>;
  __shared__ Tables<T, I, Shape> tables;
  __shared__ Slab<T, Shape> slabs[2];
  const Conv<T, I>& p = args.conv;
  const int thread = threadIdx.x;

  if (thread == 0) tables.locate(p, p.first_tile + blockIdx.x);
  __syncthreads();
  tables.decode_rows_and_columns(p, thread);

  Sums<T, I, Shape> sums(p, thread);
  SlabLoader<T, I, Shape, AlongRows> loader(p, thread);
  // A chunk is as many steps as the table holds.
  const I end = tables.last_step(p), begin = lesser<i64>(tables.split * p.split_steps, end);
  for (I chunk = begin; chunk < end; chunk += kThreads) {
    tables.decode_steps(p, thread, chunk, end);
    __syncthreads();
    const int count = lesser<I>(end - chunk, kThreads);
    loader.fetch(p, tables, 0);
#pragma unroll 1
    for (int first = 0, current = 0; first < count; first += Shape::K, current ^= 1) {
      loader.stage(slabs[current]);
      __syncthreads();  // This slab is whole, and nobody reads the other one any more.
      if (first + Shape::K < count) loader.fetch(p, tables, first + Shape::K);
      sums.multiply(slabs[current]);
    }
  }
  __syncthreads();  // With no steps, nothing else has published the rows.
  sums.finish(p, tables);
  sums.store(p, tables);
}

}  // namespace po::cuda
