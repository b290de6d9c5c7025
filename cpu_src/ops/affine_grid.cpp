// The grid of an affine map, and its gradient.
//
// A row of the grid runs along the image's last axis, with its points' components interleaved. A
// run of `rank` vectors holds a whole number of points, so each lane keeps its component.
#include "common_src/ops/affine_grid.h"

#include "cpu_src/operation.h"

namespace po::affine {
namespace {

// In elements. It fixes the order of the gradient's sums.
constexpr i64 kTaskSize = 1 << 14;

template <class T, int N>
class Rows {
 public:
  explicit Rows(const Lattice& lattice)
      : lattice_(lattice),
        width_(lattice.sizes[0] * N),
        rows_(lattice.sizes[1] * lattice.sizes[2]),
        each_(ceil_div(kTaskSize, width_)),
        parts_(ceil_div(rows_, each_)),
        along_(round_up(width_, kRun)) {
    for (i64 i = 0; i < round_up(width_, kRun); ++i)
      along_.get()[i] = lattice.coordinate<T>(0, i / N);
  }

  void fill(const T* theta, T* grid) const {
    for_each_task([&](i64 n, Range rows, i64) {
      Vec<T> columns[N + 1][N];
      for (int k = 0; k <= N; ++k) {
        for (int i = 0; i < kRun; ++i)
          columns[k][i / kLanes<T>][i % kLanes<T>] = theta[(n * N + i % N) * (N + 1) + k];
      }
      for_each_row(rows, [&](i64 row, const T* across) {
        Vec<T> starts[N];
        PO_EACH(v) {
          starts[v] = columns[N][v];
          PO_UNROLL for (int k = 1; k < N; ++k) starts[v] += columns[k][v] * across[k];
        }
        T* const to = grid + (n * rows_ + row) * width_;
        for_each_vector_of_row([&](i64 i, int v, auto count) {
          store(to + i, starts[v] + columns[0][v] * load(along_.get() + i), count);
        });
      });
    });
  }

  void differentiate(const T* upstream, T* result) const {
    constexpr int kTerms = N * (N + 1);
    std::vector<double> shares(lattice_.batch * parts_ * kTerms);
    for_each_task([&](i64 n, Range rows, i64 task) {
      Vec<T> columns[N + 1][N] = {};
      for_each_row(rows, [&](i64 row, const T* across) {
        Vec<T> plain[N] = {}, weighted[N] = {};
        const T* const from = upstream + (n * rows_ + row) * width_;
        for_each_vector_of_row([&](i64 i, int v, auto count) {
          const Vec<T> values = load(from + i, count);
          plain[v] += values, weighted[v] += values * load(along_.get() + i);
        });
        PO_EACH(v) {
          columns[0][v] += weighted[v], columns[N][v] += plain[v];
          PO_UNROLL for (int k = 1; k < N; ++k) columns[k][v] += plain[v] * across[k];
        }
      });
      for (int k = 0; k <= N; ++k) {
        for (int i = 0; i < kRun; ++i)
          shares[task * kTerms + i % N * (N + 1) + k] += columns[k][i / kLanes<T>][i % kLanes<T>];
      }
    });
    for (i64 i = 0; i < lattice_.batch * kTerms; ++i) {
      double sum = 0;
      for (i64 part = 0; part < parts_; ++part)
        sum += shares[(i / kTerms * parts_ + part) * kTerms + i % kTerms];
      result[i] = sum;
    }
  }

 private:
  static constexpr int kRun = N * kLanes<T>;

  // Calls body(sample, rows, the task's number).
  template <class Body>
  void for_each_task(const Body& body) const {
    const int threads = threads_for(lattice_.batch * rows_ * (10 + width_ / 4.0));
    parallel_for(lattice_.batch * parts_, threads, [&](i64 task, int) {
      body(task / parts_, piece(task % parts_, each_, rows_), task);
    });
  }

  // Calls body(row, its coordinates on the axes after the first).
  template <class Body>
  PO_INLINE void for_each_row(Range rows, const Body& body) const {
    i64 y = rows.begin % lattice_.sizes[1], z = rows.begin / lattice_.sizes[1];
    for (i64 row = rows.begin; row < rows.end; ++row) {
      const T across[] = {0, lattice_.coordinate<T>(1, y), lattice_.coordinate<T>(2, z)};
      body(row, across);
      if (++y == lattice_.sizes[1]) y = 0, ++z;
    }
  }

  // Calls body(offset, the vector's place in its run, count).
  template <class Body>
  PO_INLINE void for_each_vector_of_row(const Body& body) const {
    const i64 width = width_;
    i64 i = 0;
    for (; i + kRun <= width; i += kRun) PO_EACH(v) body(i + v * kLanes<T>, v, Whole{});
    PO_EACH(v) {
      const i64 at = i + v * kLanes<T>;
      if (at < width) body(at, v, int(std::min<i64>(width - at, kLanes<T>)));
    }
  }

  const Lattice lattice_;
  const i64 width_, rows_, each_, parts_;
  const Buffer<T> along_;  // For each element of a row, its point's first coordinate.
};

template <bool kGradient>
void run(const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const Lattice lattice = lattice_of(call, kGradient ? call.inputs[0] : call.outputs[0]);
    const Contiguous<T> input(call, 0);
    const auto apply = [&](const auto& rows) {
      kGradient ? rows.differentiate(input.get(), output_data<T>(call, 0))
                : rows.fill(input.get(), output_data<T>(call, 0));
    };
    lattice.rank == 1   ? apply(Rows<T, 1>(lattice))
    : lattice.rank == 2 ? apply(Rows<T, 2>(lattice))
                        : apply(Rows<T, 3>(lattice));
  });
}

const CpuKernel kernels[] = {{"affine_grid", run<false>}, {"affine_grid_grad", run<true>}};

}  // namespace
}  // namespace po::affine
