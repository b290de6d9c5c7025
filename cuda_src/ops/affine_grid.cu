// The grid of an affine map: a thread for each element. Its gradient: a block sums a part of one
// sample's points for each entry of theta, and then the parts are added.
#include "common_src/ops/affine_grid.h"
#include "cuda_src/operation.h"
#include "cuda_src/ops/channel_sum.h"

namespace po::cuda {

struct AffinePoints {
  affine::Lattice lattice;
  Divisor<i64> sizes[affine::kMostRank];
  i64 count;  // In one sample.
};

template <class T>
struct AffineGrid {
  PO_KERNEL("affine_grid.cu", affine_grid);
  AffinePoints points;
  const T* theta;
  T* grid;
  Divisor<i64> rank;
};

template <class T>
struct AffineGridGradient {
  PO_KERNEL("affine_grid.cu", affine_grid_gradient);
  AffinePoints points;
  const T* upstream;
  T* sums;  // [part][sample][component][column]
  i64 parts;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
namespace po::cuda {

template <class T>
__global__ void __launch_bounds__(kThreads) affine_grid(const __grid_constant__ AffineGrid<T> a) {
  const affine::Lattice& lattice = a.points.lattice;
  const int rank = lattice.rank;
  for_each_index(lattice.batch * a.points.count * rank, [&](i64 i) {
    i64 n = i;
    const i64 component = peel(n, a.rank);
    T at[affine::kMostRank];
#pragma unroll
    for (int d = 0; d < affine::kMostRank; ++d)
      at[d] = lattice.coordinate<T>(d, peel(n, a.points.sizes[d]));
    const T* const row = a.theta + (n * rank + component) * (rank + 1);
    T sum = row[rank];
#pragma unroll
    for (int d = 0; d < affine::kMostRank; ++d) sum += d < rank ? row[d] * at[d] : 0;
    a.grid[i] = sum;
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    affine_grid_gradient(const __grid_constant__ AffineGridGradient<T> a) {
  __shared__ T scratch[kThreads];
  const affine::Lattice& lattice = a.points.lattice;
  const int rank = lattice.rank;
  for (i64 task = blockIdx.x; task < a.parts * lattice.batch * rank; task += gridDim.x) {
    i64 part = task;
    const i64 component = peel<i64>(part, rank), n = peel(part, lattice.batch);
    T weighted[affine::kMostRank] = {}, plain = 0;
    for (i64 p = part * kThreads + threadIdx.x; p < a.points.count; p += a.parts * kThreads) {
      const T value = a.upstream[(n * a.points.count + p) * rank + component];
      i64 rest = p;
      plain += value;
#pragma unroll
      for (int d = 0; d < affine::kMostRank; ++d)
        weighted[d] += value * lattice.coordinate<T>(d, peel(rest, a.points.sizes[d]));
    }
#pragma unroll
    for (int d = 0; d <= affine::kMostRank; ++d) {
      if (d > rank) break;
      const T sum = column_sum(d < rank ? weighted[d % affine::kMostRank] : plain, 1, scratch);
      if (threadIdx.x == 0) a.sums[task * (rank + 1) + d] = sum;
    }
  }
}

}  // namespace po::cuda

#else
namespace po::cuda {
namespace {

AffinePoints points_of(const po_call& call, const Shape& grid) {
  AffinePoints points{affine::lattice_of(call, grid), {}, grid.product(1, grid.rank() - 1)};
  for (int d = 0; d < affine::kMostRank; ++d)
    points.sizes[d] = divisor<i64>(points.lattice.sizes[d]);
  return points;
}

void launch_grid(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const AffinePoints points = points_of(call, call.outputs[0]);
    launch(session, blocks_for(Shape(call.outputs[0]).elements()),
           AffineGrid<T>{points, session.input<T>(0), session.output<T>(0),
                         divisor<i64>(points.lattice.rank)});
  });
}

void launch_gradient(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const AffinePoints points = points_of(call, call.inputs[0]);
    const i64 rows = points.lattice.batch * points.lattice.rank,
              results = Shape(call.outputs[0]).elements();
    const i64 parts =
        std::clamp<i64>(blocks_for(points.count / 16), 1, ceil_div(kEnoughBlocks, rows));
    T* const sums = session.workspace<T>(parts * results);
    launch(session, parts * rows, AffineGridGradient<T>{points, session.input<T>(0), sums, parts});
    sum_channels<T>(session, sums, parts, results, 1, session.output<T>(0));
  });
}

const Launcher launchers[] = {{"affine_grid", launch_grid}, {"affine_grid_grad", launch_gradient}};

}  // namespace
}  // namespace po::cuda
#endif
