// Sampling an image at the points of a grid, and the two gradients of that.
//
// The sampling and the grid's gradient have a thread for each point. The image's gradient would be
// a scatter, and atomics would round differently on each run. So the points are sorted by their
// anchor, a pixel among their taps, and each pixel then collects from the anchors around it.
#include "cuda_src/device/common.cuh"
#include "cuda_src/ops/grid_sample.h"

namespace po::cuda {

template <class T>
struct Math {
  static PO_DEVICE T floor(T x) { return ::floor(x); }
  static PO_DEVICE T clip(T x, T low, T high) { return lesser(greater(x, low), high); }
};

template <class T>
struct Tap {
  int pixel;  // -1 outside the image.
  T weight, slope;
};

// An axis beyond the rank has one tap, at pixel 0 with a weight of 1.
template <class T>
struct Point {
  PO_DEVICE Point(const GridProblem<T>& problem, i64 index) : problem(problem) {
#pragma unroll
    for (int d = 0; d < grid::kMostRank; ++d) {
      places[d] = {};
      if (d >= problem.rank) continue;
      places[d] = grid::locate<Math<T>>(problem.axes[d], problem.grid[index * problem.rank + d]);
    }
  }

  PO_DEVICE Tap<T> tap(int d, int k) const {
    const grid::Axis<T>& axis = problem.axes[d];
    const T pixel = grid::tap_pixel<Math<T>>(axis, places[d], k);
    return {pixel >= 0 && pixel <= axis.last ? int(pixel) : -1,
            grid::tap_weight(axis.weights[0], places[d], k, axis.taps),
            grid::tap_weight(axis.weights[1], places[d], k, axis.taps)};
  }

  // Calls body(pixel, the taps on the three axes) for each corner inside the image.
  template <class Body>
  PO_DEVICE void for_each_corner(const Body& body) const {
    const grid::Axis<T>* const axes = problem.axes;
#pragma unroll 1
    for (int k = 0; k < axes[2].taps; ++k) {
      const Tap<T> z = tap(2, k);
#pragma unroll 1
      for (int j = 0; j < axes[1].taps; ++j) {
        const Tap<T> y = tap(1, j);
#pragma unroll 1
        for (int i = 0; i < axes[0].taps; ++i) {
          const Tap<T> x = tap(0, i);
          if ((x.pixel | y.pixel | z.pixel) < 0) continue;
          body((z.pixel * axes[1].size + y.pixel) * axes[0].size + x.pixel, x, y, z);
        }
      }
    }
  }

  // 0, or NaN for a point that has no place.
  PO_DEVICE T blank() const {
    return 0 * (places[0].fraction + places[1].fraction + places[2].fraction);
  }

  const GridProblem<T>& problem;
  grid::Place<T> places[grid::kMostRank];
};

// Calls body(sample, first channel, position) for each group of channels at each position of an
// array, with neighbouring threads on neighbours in memory.
template <class T, class Body>
PO_DEVICE void for_each_group(const GridProblem<T>& problem, const GridLayout& layout,
                              const Body& body) {
  for_each_index(problem.batch * problem.groups.value * layout.positions.value, [&](i64 n) {
    i64 group = problem.channels_last ? peel(n, problem.groups) : 0;
    const i64 position = peel(n, layout.positions);
    if (!problem.channels_last) group = peel(n, problem.groups);
    body(n, group * kGridChannels, position);
  });
}

// Calls body(i, offset) for the channels of a group at one position of an array.
template <class T, class Body>
PO_DEVICE void for_each_channel(const GridProblem<T>& problem, const GridLayout& layout, i64 n,
                                i64 first, i64 position, const Body& body) {
  const i64 offset = n * layout.sample + first * layout.channel + position * layout.position;
#pragma unroll
  for (int i = 0; i < kGridChannels; ++i) {
    if (first + i < problem.channels) body(i, offset + i * layout.channel);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) grid_sample(const __grid_constant__ GridSample<T> a) {
  const GridProblem<T>& problem = a.problem;
  for_each_group(problem, problem.y, [&](i64 n, i64 first, i64 p) {
    const Point<T> point(problem, n * problem.y.positions.value + p);
    T sums[kGridChannels] = {};
    point.for_each_corner([&](int pixel, Tap<T> x, Tap<T> y, Tap<T> z) {
      const T weight = x.weight * (y.weight * z.weight);
      for_each_channel(problem, problem.x, n, first, pixel,
                       [&](int i, i64 at) { sums[i] += weight * a.x[at]; });
    });
    for_each_channel(problem, problem.y, n, first, p,
                     [&](int i, i64 at) { a.y[at] = sums[i] + point.blank(); });
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads) grid_slopes(const __grid_constant__ GridSlopes<T> a) {
  const GridProblem<T>& problem = a.problem;
  for_each_index(problem.batch * problem.y.positions.value, [&](i64 index) {
    i64 n = index;
    const i64 p = peel(n, problem.y.positions);
    const Point<T> point(problem, index);
    const bool is_flat = problem.channels == 0 || problem.axes[0].taps == 1;
    T sums[grid::kMostRank] = {};
    for (i64 first = 0; !is_flat && first < problem.channels; first += kGridChannels) {
      T upstream[kGridChannels] = {};
      for_each_channel(problem, problem.y, n, first, p,
                       [&](int i, i64 at) { upstream[i] = a.dy[at]; });
      point.for_each_corner([&](int pixel, Tap<T> x, Tap<T> y, Tap<T> z) {
        T product = 0;
        for_each_channel(problem, problem.x, n, first, pixel,
                         [&](int i, i64 at) { product += upstream[i] * a.x[at]; });
        sums[0] += x.slope * y.weight * z.weight * product;
        sums[1] += x.weight * y.slope * z.weight * product;
        sums[2] += x.weight * y.weight * z.slope * product;
      });
    }
#pragma unroll
    for (int d = 0; d < grid::kMostRank; ++d) {
      if (d < problem.rank)
        a.result[index * problem.rank + d] = is_flat ? 0 : sums[d] + point.blank();
    }
  });
}

// The pixel of the tap at or just before the point, or of the nearest tap inside the image. A point
// that reads nothing gets the number of pixels, which sorts last.
template <class T>
PO_DEVICE i64 anchor_of(const Point<T>& point) {
  i64 anchor = 0;
  bool reads = true;
#pragma unroll
  for (int d = grid::kMostRank - 1; d >= 0; --d) {
    const grid::Axis<T>& axis = point.problem.axes[d];
    int pixel = point.tap(d, axis.taps == grid::kMostTaps).pixel;
    for (int k = 0; pixel < 0 && k < axis.taps; ++k) pixel = point.tap(d, k).pixel;
    reads &= pixel >= 0;
    anchor = anchor * axis.size + pixel;
  }
  return reads ? anchor : point.problem.x.positions.value;
}

// A block for each run. Keys differ, so a key's place is the number of those below it.
template <class T>
__global__ void __launch_bounds__(kThreads) grid_keys(const __grid_constant__ GridKeys<T> a) {
  __shared__ i64 keys[kThreads];
  const i64 points = a.problem.y.positions.value;
  for (i64 task = blockIdx.x; task < a.problem.batch * a.runs; task += gridDim.x) {
    const i64 n = task / a.runs, first = task % a.runs * kThreads, p = first + threadIdx.x;
    const int count = lesser<i64>(points - first, kThreads);
    const i64 key = p < points ? anchor_of(Point<T>(a.problem, n * points + p)) << 32 | p : 0;
    keys[threadIdx.x] = key;
    __syncthreads();
    if (p < points) {
      int place = 0;
      for (int i = 0; i < count; ++i) place += keys[i] < key;
      a.keys[n * points + first + place] = key;
    }
    __syncthreads();
  }
}

PO_DEVICE i64 count_below(const i64* sorted, i64 count, i64 key) {
  i64 low = 0;
  while (low < count) {
    const i64 middle = (low + count) / 2;
    sorted[middle] < key ? low = middle + 1 : count = middle;
  }
  return low;
}

__global__ void __launch_bounds__(kThreads) grid_merge(const __grid_constant__ GridMerge a) {
  for_each_index(a.count, [&](i64 i) {
    i64 n = i;
    const i64 points = a.points.value, merged = a.run * kGridMergeWays;
    const i64 first = peel(n, a.points) / merged * merged, key = a.from[i];
    i64 place = first;
    for (i64 run = first; run < lesser(first + merged, points); run += a.run) {
      place += count_below(a.from + n * points + run, lesser(a.run, points - run), key);
    }
    a.to[n * points + place] = key;
  });
}

__global__ void __launch_bounds__(kThreads) grid_starts(const __grid_constant__ GridStarts a) {
  for_each_index(a.count, [&](i64 i) {
    i64 n = i;
    const i64 pixel = peel(n, a.slots);
    a.starts[i] = count_below(a.keys + n * a.points, a.points, pixel << 32);
  });
}

// The weight that a point gives to the pixel at these coordinates. False if it has no tap there.
template <class T>
PO_DEVICE bool weight_at(const Point<T>& point, const int (&at)[grid::kMostRank], T& weight) {
  bool reads = true;
  weight = 1;
#pragma unroll
  for (int d = 0; d < grid::kMostRank; ++d) {
    T sum = 0;
    bool found = false;
#pragma unroll 1
    for (int k = 0; k < point.problem.axes[d].taps; ++k) {
      const Tap<T> tap = point.tap(d, k);
      if (tap.pixel == at[d]) sum += tap.weight, found = true;
    }
    weight *= sum, reads &= found;
  }
  return reads;
}

template <class T>
__global__ void __launch_bounds__(kThreads) grid_collect(const __grid_constant__ GridCollect<T> a) {
  const GridProblem<T>& problem = a.problem;
  const i64 points = problem.y.positions.value;
  for_each_group(problem, problem.x, [&](i64 n, i64 first, i64 pixel) {
    int at[grid::kMostRank], low[grid::kMostRank], high[grid::kMostRank], rest = pixel;
#pragma unroll
    for (int d = 0; d < grid::kMostRank; ++d) {
      at[d] = peel(rest, problem.axes[d].size);
      low[d] = greater(at[d] - a.after, 0);
      high[d] = lesser(at[d] + a.before + 1, problem.axes[d].size);
    }
    T sums[kGridChannels] = {};
    for (int z = low[2]; z < high[2]; ++z) {
      for (int y = low[1]; y < high[1]; ++y) {
        // The points of neighbouring anchors in a row adjoin.
        const int* const row = a.starts + n * (problem.x.positions.value + 1) +
                               (z * problem.axes[1].size + y) * problem.axes[0].size;
        for (int place = row[low[0]]; place < row[high[0]]; ++place) {
          const i64 p = a.keys[n * points + place] & 0xffffffff;
          T weight;
          if (!weight_at(Point<T>(problem, n * points + p), at, weight)) continue;
          for_each_channel(problem, problem.y, n, first, p,
                           [&](int i, i64 from) { sums[i] += weight * a.dy[from]; });
        }
      }
    }
    for_each_channel(problem, problem.x, n, first, pixel,
                     [&](int i, i64 to) { a.dx[to] = sums[i]; });
  });
}

}  // namespace po::cuda
