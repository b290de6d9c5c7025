// Sampling an image at the points of a grid, and the two gradients of that.
//
// The sampling and the grid's gradient have a thread for each point. The image's gradient would be
// a scatter, and atomics would round differently on each run. So the points are sorted by their
// anchor, a pixel among their taps, and each pixel then collects from the anchors around it.
#include "cuda_src/device/bitonic.cuh"
#include "cuda_src/ops/grid_math.cuh"
#include "cuda_src/ops/grid_sample.h"

namespace po::cuda {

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
      places[d] =
          grid::locate<GridMath<T>>(problem.axes[d], problem.grid[index * problem.rank + d]);
    }
  }

  PO_DEVICE Tap<T> tap(int d, int k) const {
    const grid::Axis<T>& axis = problem.axes[d];
    const T pixel = grid::tap_pixel<GridMath<T>>(axis, places[d], k);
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

// A block sorts a run in shared memory. Each thread has two keys.
template <class T>
__global__ void __launch_bounds__(kGridRun / 2) grid_keys(const __grid_constant__ GridKeys<T> a) {
  constexpr i64 kLast = ~0ul >> 1;
  i64* const keys = dynamic_shared<i64>();
  const int t = threadIdx.x, size = 2 * blockDim.x;
  const i64 points = a.problem.y.positions.value;
  i64 n = blockIdx.x;
  const i64 first = peel(n, a.runs) * kGridRun;
#pragma unroll 1
  for (int i = t; i < size; i += blockDim.x) {
    const i64 p = first + i;
    keys[i] = p < points ? anchor_of(Point<T>(a.problem, n * points + p)) << 32 | p : kLast;
  }
  sort_in_block(keys);
#pragma unroll 1
  for (int i = t; i < size && first + i < points; i += blockDim.x) {
    a.keys[n * points + first + i] = keys[i];
  }
}

PO_DEVICE unsigned count_below(const i64* sorted, unsigned count, i64 key) {
  if (count == 0) return 0;
  unsigned low = 0;
#pragma unroll 1
  for (unsigned half = count / 2; half > 0; count -= half, half = count / 2) {
    low += sorted[low + half] < key ? half : 0;
  }
  return low + (sorted[low] < key);
}

// Keys differ, so a key's place is the number of those below it.
__global__ void __launch_bounds__(kThreads) grid_merge(const __grid_constant__ GridMerge a) {
  for_each_index(a.count, [&](i64 i) {
    i64 n = i;
    const i64 points = a.points.value, merged = a.run * kGridMergeWays, key = a.from[i];
    const i64 own = peel(n, a.points), first = own & -merged;
    i64 place = first + (own & (a.run - 1));
#pragma unroll 1
    for (i64 run = first; run < lesser(first + merged, points); run += a.run) {
      if (run == (own & -a.run)) continue;
      place += count_below(a.from + n * points + run, lesser(a.run, points - run), key);
    }
    a.to[n * points + place] = key;
  });
}

// A thread takes kGridStartsEach pixels, kWarp apart. Once it knows the start of the first and of
// the last, the others have only the points between to search.
__global__ void __launch_bounds__(kThreads) grid_starts(const __grid_constant__ GridStarts a) {
  for_each_index(a.threads, [&](i64 thread) {
    i64 n = thread / kWarp;
    const int first = peel(n, a.warps) * (kGridStartsEach * kWarp) + thread % kWarp;
    const i64* const keys = a.keys + n * a.points;
    int* const starts = a.starts + n * a.slots;
    const int end = lesser(first + kGridStartsEach * kWarp, a.slots);
    const unsigned high = count_below(keys, a.points, i64(end) << 32);
    unsigned low = 0;
#pragma unroll 1
    for (int pixel = first; pixel < end; pixel += kWarp) {
      starts[pixel] = low += count_below(keys + low, high - low, i64(pixel) << 32);
    }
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
  // Cubic taps lie up to 2 pixels from the anchor, and a reflection may put them on either side.
  const int taps = problem.axes[0].taps, after = taps / 2, before = taps == grid::kMostTaps ? 2 : 0;
  for_each_group(problem, problem.x, [&](i64 n, i64 first, i64 pixel) {
    int at[grid::kMostRank], low[grid::kMostRank], high[grid::kMostRank], rest = pixel;
#pragma unroll
    for (int d = 0; d < grid::kMostRank; ++d) {
      at[d] = peel(rest, problem.axes[d].size);
      low[d] = greater(at[d] - after, 0);
      high[d] = lesser(at[d] + before + 1, problem.axes[d].size);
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
