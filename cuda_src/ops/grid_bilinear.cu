// The kernels of grid_sample.cu for linear sampling on two axes, with every loop over taps
// unrolled.
#include "cuda_src/device/unroll.cuh"
#include "cuda_src/ops/grid_bilinear.h"
#include "cuda_src/ops/grid_math.cuh"

namespace po::cuda {

// A point's two taps on one axis, at `first` and the next pixel.
struct LinearTaps {
  PO_DEVICE LinearTaps(grid::Axis<float> axis, float coordinate) {
    axis.taps = 2;  // So that the compiler drops the other methods.
    const grid::Place<float> place = grid::locate<GridMath<float>>(axis, coordinate);
    first = fmax(place.pixel, -2.f);  // Which puts NaN outside the image.
    fraction = place.fraction, speed = axis.half * place.direction;
  }

  PO_DEVICE float weight(int tap) const { return tap ? fraction : 1 - fraction; }

  int first;
  float fraction, speed;  // `speed` is the fraction's derivative by the coordinate.
};

struct BilinearPoint {
  PO_DEVICE BilinearPoint(const BilinearProblem& p, Pack<float, 2> at)
      : x(p.axes[0], at.at[0]), y(p.axes[1], at.at[1]) {}
  PO_DEVICE BilinearPoint(const BilinearProblem& p, int index)
      : BilinearPoint(p, load_pack<2>(p.grid + 2 * index)) {}

  LinearTaps x, y;
};

// The four pixels around a point, as [y][x].
struct Corners {
  PO_DEVICE Corners(const BilinearProblem& p, const BilinearPoint& point) {
    PO_EACH(j, 2) PO_EACH(i, 2) {
      const int x = point.x.first + i, y = point.y.first + j;
      inside[j][i] = is_below(x, p.axes[0].size) & is_below(y, p.axes[1].size);
      offsets[j][i] = inside[j][i] ? (y * p.width.value + x) * p.x.position : 0;
    }
  }

  // Loading in any case, and with a 32-bit index, takes the fewest instructions.
  PO_DEVICE float value(const float* x, unsigned channel, int j, int i) const {
    const float loaded = x[channel + offsets[j][i]];
    return inside[j][i] ? loaded : 0;
  }

  bool inside[2][2];
  unsigned offsets[2][2];
};

// Calls body(sample, first channel, position) as for_each_group in grid_sample.cu does.
template <class Body>
PO_DEVICE void for_each_bilinear_group(const BilinearProblem& p, const BilinearLayout& layout,
                                       const Body& body) {
  for_each_index(p.batch * p.groups.value * layout.positions.value, [&](int n) {
    int group = p.channels_last ? peel(n, p.groups) : 0;
    const int position = peel(n, layout.positions);
    if (!p.channels_last) group = peel(n, p.groups);
    body(n, group * kGridChannels, position);
  });
}

PO_DEVICE int offset_in(const BilinearLayout& layout, int n, int channel, int position) {
  return n * layout.sample + channel * layout.channel + position * layout.position;
}

__global__ void __launch_bounds__(kThreads)
    bilinear_sample(const __grid_constant__ BilinearSample a) {
  const BilinearProblem& p = a.problem;
  for_each_bilinear_group(p, p.y, [&](int n, int first, int position) {
    const BilinearPoint point(p, n * p.y.positions.value + position);
    const Corners corners(p, point);
    const unsigned image = offset_in(p.x, n, first, 0);
    float* to = a.y + offset_in(p.y, n, first, position);
    // The stores come last, so that all the loads are in flight together. A point that has no
    // place has weights of NaN.
    float values[kGridChannels][2][2];
    PO_EACH(c, kGridChannels) {
      if (first + c >= p.channels) break;
      PO_EACH(j, 2)
      PO_EACH(i, 2) values[c][j][i] = corners.value(a.x, image + c * p.x.channel, j, i);
    }
    PO_EACH(c, kGridChannels) {
      if (first + c >= p.channels) break;
      float sum = 0;
      PO_EACH(j, 2) PO_EACH(i, 2) sum += point.x.weight(i) * point.y.weight(j) * values[c][j][i];
      to[c * p.y.channel] = sum;
    }
  });
}

__global__ void __launch_bounds__(kThreads)
    bilinear_slopes(const __grid_constant__ BilinearSlopes a) {
  const BilinearProblem& p = a.problem;
  for_each_index(p.batch * p.y.positions.value, [&](int index) {
    int n = index;
    const int position = peel(n, p.y.positions);
    const BilinearPoint point(p, index);
    const Corners corners(p, point);
    unsigned image = offset_in(p.x, n, 0, 0);
    const float* dy = a.dy + offset_in(p.y, n, 0, position);
    float products[2][2] = {};
#pragma unroll 1
    for (int c = 0; c < p.channels; ++c, image += p.x.channel, dy += p.y.channel) {
      const float upstream = *dy;
      PO_EACH(j, 2) PO_EACH(i, 2) {
        const float value = corners.value(a.x, image, j, i);
        if (corners.inside[j][i]) products[j][i] += upstream * value;
      }
    }
    // 0, or NaN for a point that has no place.
    const float blank = 0 * (point.x.fraction + point.y.fraction);
    Pack<float, 2> sums{blank, blank};
    PO_EACH(k, 2) {
      sums.at[0] += point.x.speed * point.y.weight(k) * (products[k][1] - products[k][0]);
      sums.at[1] += point.y.speed * point.x.weight(k) * (products[1][k] - products[0][k]);
    }
    store_pack(a.result + 2 * index, sums);
  });
}

__global__ void __launch_bounds__(kThreads)
    bilinear_collect(const __grid_constant__ BilinearCollect a) {
  const BilinearProblem& p = a.problem;
  for_each_bilinear_group(p, p.x, [&](int n, int first, int pixel) {
    int y = pixel;
    const int x = peel(y, p.width), points = n * p.y.positions.value;
    // The anchors are this pixel and the one before it, in the row above and in this one. One loop
    // takes both rows, so that a warp waits for its slowest thread only once.
    const int* const own = a.starts + (n * (p.x.positions.value + 1) + pixel);
    const int* const above = y > 0 ? own - p.width.value : own;
    const int before = x > 0 ? -1 : 0, begin = own[before], end = own[1];
    const int above_begin = above[before], above_count = y > 0 ? above[1] - above_begin : 0;
    // A group that lacks channels repeats its last one, which saves a test for each point.
    unsigned channels[kGridChannels];
    PO_EACH(c, kGridChannels) channels[c] = offset_in(p.y, n, lesser(first + c, p.channels - 1), 0);
    float sums[kGridChannels] = {};
#pragma unroll 1
    for (int k = -above_count; k < end - begin; ++k) {
      const int position = a.keys[points + k + (k < 0 ? above_begin + above_count : begin)];
      const BilinearPoint point(p, points + position);
      const int i = x - point.x.first, j = y - point.y.first;
      if (!is_below(i | j, 2)) continue;
      const float weight = point.x.weight(i) * point.y.weight(j);
      PO_EACH(c, kGridChannels) sums[c] += weight * a.dy[channels[c] + position * p.y.position];
    }
    PO_EACH(c, kGridChannels) {
      if (first + c < p.channels) a.dx[offset_in(p.x, n, first + c, pixel)] = sums[c];
    }
  });
}

}  // namespace po::cuda
