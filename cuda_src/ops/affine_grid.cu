// The grid of an affine map, and its gradient. A thread keeps a column of points and goes down a
// few rows, so that only one coordinate changes. For the gradient each warp sums its columns, and
// then the warps' sums are added.
#include "common_src/ops/affine_grid.h"
#include "cuda_src/operation.h"
#include "cuda_src/ops/channel_sum.h"

namespace po::cuda {

inline constexpr int kAffineRows = 16;

// A strip is one column of up to kAffineRows rows.
struct AffinePoints {
  affine::Lattice lattice;
  Divisor<i64> width, bands, strips;  // Strips in one column, and in one sample.
};

template <class T>
struct AffineGrid {
  PO_KERNEL("affine_grid.cu", affine_grid);
  AffinePoints points;
  const T* theta;
  T* grid;
};

template <class T>
struct AffineGridGradient {
  PO_KERNEL("affine_grid.cu", affine_grid_gradient);
  AffinePoints points;
  const T* upstream;
  T* sums;  // [part][sample][component][column]
  Divisor<i64> parts;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
#include "cuda_src/ops/team_sum.cuh"

namespace po::cuda {

#define PO_EACH_COMPONENT(c) _Pragma("unroll") for (int c = 0; c < affine::kMostRank; ++c)

template <class T>
struct AffineStrip {
  PO_DEVICE AffineStrip(const AffinePoints& points, i64 n, i64 index) : lattice(points.lattice) {
    const i64 column = peel(index, points.width);
    top = peel(index, points.bands) * kAffineRows;
    x = lattice.coordinate<T>(0, column), z = lattice.coordinate<T>(2, index);
    first = ((n * lattice.sizes[2] + index) * lattice.sizes[1] + top) * lattice.sizes[0] + column;
  }

  // Calls body(the point's components, its y).
  template <class Element, class Body>
  PO_DEVICE void for_each(Element* array, const Body& body) const {
    const int rows = lesser<i64>(lattice.sizes[1] - top, kAffineRows);
    array += first * lattice.rank;
    // Lattice::coordinate, but with one division for the strip and a correction for each row.
    const T span = greater<i64>(lattice.sizes[1] - lattice.align_corners, 1), inverse = 1 / span;
    const T start = 2 * top + 1 - lattice.sizes[1];
    const i64 step = lattice.sizes[0] * lattice.rank;
#pragma unroll 4
    for (int k = 0; k < rows; ++k, array += step) {
      const T twice = start + 2 * k, y = twice * inverse;
      body(array, fma(fma(-y, span, twice), inverse, y));
    }
  }

  const affine::Lattice& lattice;
  i64 top, first;
  T x, z;
};

// Without the second bound, NVRTC 13.0 spills a register to fit more blocks.
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    affine_grid(const __grid_constant__ AffineGrid<T> a) {
  const int rank = a.points.lattice.rank;
  for_each_index(a.points.lattice.batch * a.points.strips.value, [&](i64 n) {
    const i64 index = peel(n, a.points.strips);
    const AffineStrip<T> strip(a.points, n, index);
    T fixed[affine::kMostRank] = {}, slopes[affine::kMostRank] = {};
    PO_EACH_COMPONENT(c) {
      if (c >= rank) break;
      const T* const row = a.theta + (n * rank + c) * (rank + 1);
      fixed[c] = row[rank] + row[0] * strip.x;
      if (rank > 1) slopes[c] = row[1];
      if (rank > 2) fixed[c] += row[2] * strip.z;
    }
    if (rank == 2) {
      return strip.for_each(a.grid, [&](T* point, T y) {
        store_pack(point, Pack<T, 2>{fixed[0] + slopes[0] * y, fixed[1] + slopes[1] * y});
      });
    }
    strip.for_each(a.grid, [&](T* point, T y) {
      PO_EACH_COMPONENT(c) if (c < rank) point[c] = fixed[c] + slopes[c] * y;
    });
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    affine_grid_gradient(const __grid_constant__ AffineGridGradient<T> a) {
  const affine::Lattice& lattice = a.points.lattice;
  const int rank = lattice.rank, lane = threadIdx.x % kWarp;
  for_each_index(lattice.batch * a.parts.value * kWarp, [&](i64 thread) {
    i64 n = thread / kWarp;
    const i64 part = peel(n, a.parts);
    T sums[affine::kMostRank][affine::kMostRank + 1] = {};  // Times x, y, z and 1.
    for (i64 i = part * kWarp + lane; i < a.points.strips.value; i += a.parts.value * kWarp) {
      const AffineStrip<T> strip(a.points, n, i);
      T plain[affine::kMostRank] = {};
      const auto add = [&](int c, T value, T y) { plain[c] += value, sums[c][1] += value * y; };
      if (rank == 2) {
        strip.for_each(a.upstream, [&](const T* point, T y) {
          const Pack<T, 2> pair = load_pack<2>(point);
          add(0, pair.at[0], y), add(1, pair.at[1], y);
        });
      } else {
        strip.for_each(a.upstream, [&](const T* point, T y) {
          PO_EACH_COMPONENT(c) if (c < rank) add(c, point[c], y);
        });
      }
      PO_EACH_COMPONENT(c) {
        sums[c][0] += plain[c] * strip.x, sums[c][2] += plain[c] * strip.z, sums[c][3] += plain[c];
      }
    }
    T* const result = a.sums + (part * lattice.batch + n) * rank * (rank + 1);
    PO_EACH_COMPONENT(c) {
#pragma unroll
      for (int d = 0; d <= affine::kMostRank; ++d) {
        if (c >= rank || (d >= rank && d < affine::kMostRank)) continue;
        const T sum = sum_of_warp(sums[c][d]);
        if (lane == 0) result[c * (rank + 1) + lesser(d, rank)] = sum;
      }
    }
  });
}

}  // namespace po::cuda

#else
#include "cuda_src/host/aligned.h"
#include "cuda_src/ops/team_sum.h"

namespace po::cuda {
namespace {

AffinePoints points_of(const po_call& call, const Shape& grid) {
  const affine::Lattice lattice = affine::lattice_of(call, grid);
  const i64 width = lattice.sizes[0], bands = ceil_div(lattice.sizes[1], kAffineRows);
  return {lattice, divisor<i64>(width), divisor<i64>(bands),
          divisor<i64>(width * bands * lattice.sizes[2])};
}

void launch_grid(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const AffinePoints points = points_of(call, call.outputs[0]);
    launch(session, blocks_for(points.lattice.batch * points.strips.value),
           AffineGrid<T>{points, session.input<T>(0), session.output<T>(0)});
  });
}

void launch_gradient(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const AffinePoints points = points_of(call, call.inputs[0]);
    const i64 batch = points.lattice.batch, results = Shape(call.outputs[0]).elements();
    const i64 parts = std::clamp<i64>(ceil_div(points.strips.value, kWarp), 1,
                                      ceil_div(kEnoughBlocks * kThreads / kWarp, batch));
    T* const sums = session.workspace<T>(parts * results);
    const T* const upstream = aligned_or_copied<kPack<T> >(session, session.input<T>(0),
                                                           Shape(call.inputs[0]).elements());
    launch(session, blocks_for(batch * parts * kWarp),
           AffineGridGradient<T>{points, upstream, sums, divisor<i64>(parts)});
    sum_channels<T>(session, sums, parts, results, 1, session.output<T>(0));
  });
}

const Launcher launchers[] = {{"affine_grid", launch_grid}, {"affine_grid_grad", launch_gradient}};

}  // namespace
}  // namespace po::cuda
#endif
