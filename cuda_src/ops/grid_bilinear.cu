// The kernels of grid_sample.cu for linear sampling on two axes, with every loop over taps
// unrolled.
#include "cuda_src/ops/grid_bilinear.h"
#include "cuda_src/ops/grid_math.cuh"

namespace po::cuda {

#define PO_EACH_BELOW(count, i) _Pragma("unroll") for (int i = 0; i < count; ++i)

// A point's two taps on one axis.
struct LinearTaps {
  PO_DEVICE LinearTaps(grid::Axis<float> axis, float coordinate) {
    axis.taps = 2;  // So that the compiler drops the other methods.
    const grid::Place<float> place = grid::locate<GridMath<float>>(axis, coordinate);
    fraction = place.fraction;
    PO_EACH_BELOW(2, k) {
      const float pixel = grid::tap_pixel<GridMath<float>>(axis, place, k);
      pixels[k] = pixel >= 0 && pixel <= axis.last ? int(pixel) : -1;
      weights[k] = grid::tap_weight(axis.weights[0], place, k, 2);
      slopes[k] = grid::tap_weight(axis.weights[1], place, k, 2);
    }
  }

  PO_DEVICE bool reads(int pixel) const { return pixels[0] == pixel || pixels[1] == pixel; }
  PO_DEVICE float weight_at(int pixel) const {
    return (pixels[0] == pixel ? weights[0] : 0) + (pixels[1] == pixel ? weights[1] : 0);
  }

  int pixels[2];  // -1 outside the image.
  float weights[2], slopes[2], fraction;
};

struct BilinearPoint {
  PO_DEVICE BilinearPoint(const BilinearProblem& p, Pack<float, 2> at)
      : x(p.axes[0], at.at[0]), y(p.axes[1], at.at[1]) {}
  PO_DEVICE BilinearPoint(const BilinearProblem& p, int index)
      : BilinearPoint(p, load_pack<2>(p.grid + 2 * index)) {}

  // Calls body(tap on x, tap on y, value) for the corners inside one channel of an image.
  template <class Body>
  PO_DEVICE void for_each_corner(const BilinearProblem& p, const float* image, int offset,
                                 const Body& body) const {
    PO_EACH_BELOW(2, j) PO_EACH_BELOW(2, i) {
      if ((x.pixels[i] | y.pixels[j]) < 0) continue;
      body(i, j, image[offset + (y.pixels[j] * p.width.value + x.pixels[i]) * p.x.position]);
    }
  }

  // 0, or NaN for a point that has no place.
  PO_DEVICE float blank() const { return 0 * (x.fraction + y.fraction); }

  LinearTaps x, y;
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
    // The stores come last, so that all the loads are in flight together.
    float sums[kGridChannels] = {};
    PO_EACH_BELOW(kGridChannels, c) {
      if (first + c >= p.channels) break;
      point.for_each_corner(p, a.x, offset_in(p.x, n, first + c, 0),
                            [&](int i, int j, float value) {
                              sums[c] += point.x.weights[i] * point.y.weights[j] * value;
                            });
    }
    PO_EACH_BELOW(kGridChannels, c) {
      if (first + c >= p.channels) break;
      a.y[offset_in(p.y, n, first + c, position)] = sums[c] + point.blank();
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
    float products[2][2] = {};
#pragma unroll 1
    for (int c = 0; c < p.channels; ++c) {
      const float upstream = a.dy[offset_in(p.y, n, c, position)];
      point.for_each_corner(p, a.x, offset_in(p.x, n, c, 0),
                            [&](int i, int j, float value) { products[j][i] += upstream * value; });
    }
    Pack<float, 2> sums{point.blank(), point.blank()};
    PO_EACH_BELOW(2, j) PO_EACH_BELOW(2, i) {
      sums.at[0] += point.x.slopes[i] * point.y.weights[j] * products[j][i];
      sums.at[1] += point.x.weights[i] * point.y.slopes[j] * products[j][i];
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
    float sums[kGridChannels] = {};
#pragma unroll 1
    for (int k = -above_count; k < end - begin; ++k) {
      const int position = a.keys[points + k + (k < 0 ? above_begin + above_count : begin)];
      const BilinearPoint point(p, points + position);
      if (!point.x.reads(x) || !point.y.reads(y)) continue;
      const float weight = point.x.weight_at(x) * point.y.weight_at(y);
      PO_EACH_BELOW(kGridChannels, c) {
        if (first + c < p.channels)
          sums[c] += weight * a.dy[offset_in(p.y, n, first + c, position)];
      }
    }
    PO_EACH_BELOW(kGridChannels, c) {
      if (first + c < p.channels) a.dx[offset_in(p.x, n, first + c, pixel)] = sums[c];
    }
  });
}

}  // namespace po::cuda
