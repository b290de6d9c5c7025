// The attention cropper.
//
// One pass computes a banded weight matrix for each sample and axis. The others apply them one
// axis at a time, and touch only what they reach: forward from the image to the patch, and
// backward for the image's gradient. The geometry's gradient runs both ways, and meets the two at
// each axis with the weights' derivatives. Threads follow the stage that they write.
//
// crop/planar.cu takes float32, and these kernels float64, higher derivatives and enormous sizes.
#include "cuda_src/ops/crop/edges.cuh"

namespace po::cuda {

// What a result holds where no weight reaches: 0, or NaN for unusable geometry.
template <class T>
PO_DEVICE T blank(const Crop<T>& crop, i64 n) {
  bool usable = true;
  for (int d = crop.first_axis; d < 3; ++d) usable &= crop.reaches[3 * n + d].usable;
  return usable ? T(0) : not_a_number<T>();
}

// One sample's weights on one axis.
template <class T>
struct Matrix {
  PO_DEVICE Matrix(const Crop<T>& crop, i64 n, int axis, bool zoomed_out)
      : pitch(crop.bands[axis].pitch),
        weights(crop.bands[axis].weights + n * crop.sets * kSlots<T> * pitch),
        zoomed_out(zoomed_out) {}

  // The band is stored along its longer side, so its size does not depend on the scale.
  PO_DEVICE T& at(int set, i64 row, i64 pixel) const {
    const unsigned long across = zoomed_out ? row : pixel;
    return weights[(set * kSlots<T> + across % kSlots<T>)*pitch + (zoomed_out ? pixel : row)];
  }

  i64 pitch;
  T* weights;
  bool zoomed_out;
};

// With m = min(scale, 1) and u = (pixel - centre) / sigma, a weight is m * g(u), where g is twice
// the normal density. `distance` is from the location, and `offset` from the patch's middle.
PO_DEVICE double weight(crop::Order order, bool normalize, double scale, double distance,
                        double offset) {
  const bool zoomed_out = scale <= 1;
  const double m = lesser(scale, 1.0), zoom = 1 / greater(scale, 1.0), by_location = -2 * m;
  const double u = 2 * (m * distance - offset * zoom);
  const double bell = exp(-0.5 * u * u);
  if (normalize)
    return crop::bell_derivative(order, u, bell, scale, distance, 2 * offset * zoom * zoom);
  const double g = 0.79788456080286535588 * bell, g1 = -u * g, g2 = (u * u - 1) * g;
  if (order.location + order.scale == 0) return m * g;
  if (order.scale == 0) return m * by_location * (order.location == 1 ? g1 : by_location * g2);
  // m * du/dscale, in a form that cannot overflow.
  const double pull = zoomed_out ? 2 * m * distance : 2 * offset * zoom * zoom;
  if (order.location == 1) return by_location * (2 * zoomed_out * g1 + g2 * pull);
  if (order.scale == 1) return zoomed_out * g + g1 * pull;
  return zoomed_out ? distance * (4 * g1 + 2 * g2 * pull) : pull * (g2 * pull - 2 * zoom * g1);
}

// A warp for each row of each matrix.
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    crop_weights(const __grid_constant__ CropWeights<T> a) {
  const Crop<T>& crop = a.crop;
  const int rank = 3 - crop.first_axis;
  for (int d = crop.first_axis; d < 3; ++d) {
    const Band<T>& band = crop.bands[d];
    for_each_index(crop.batch * band.patch * kWarp, [&](i64 thread) {
      i64 n = thread / kWarp;
      const i64 j = peel(n, band.patch), lane = thread % kWarp, at = n * rank + d - crop.first_axis;
      const Edges<T> edge(a.location, a.scale, a.start, a.stop, at, band.size, band.patch);
      const double scale = edge.scale;
      const i64 begin = edge(0, -1);
      const auto pixel = [&](i64 row, double side) {
        return lesser(edge(row, side) - begin, band.bound);
      };
      const Row row{pixel(j, -1), pixel(j, 1)};
      if (lane == 0) band.rows[n * band.patch + j] = row;
      if (lane == 0 && j == band.patch - 1) {
        crop.reaches[3 * n + d] = {begin, row.end, edge.usable, scale <= 1};
      }
      for (i64 i = (j ? pixel(j - 1, 1) : 0) + lane; i < row.end; i += kWarp) {
        band.first_rows[n * band.bound + i] = j;
      }
      const Matrix<T> matrix(crop, n, d, scale <= 1);
      for (i64 i = row.begin + lane; i < row.end; i += kWarp) {
#pragma unroll 1
        for (int set = 0; set < crop.sets; ++set) {
          matrix.at(set, j, i) = T(weight(a.orders[d][set], a.normalize, scale,
                                          begin + i - edge.location, j - edge.middle));
        }
      }
    });
  }
}

// A thread for each row of each matrix.
template <class T>
__global__ void __launch_bounds__(kThreads)
    crop_normalize(const __grid_constant__ CropNormalize<T> a) {
  constexpr int kRungs = crop::kMostOrders;
  const Crop<T>& crop = a.crop;
  for (int d = crop.first_axis; d < 3; ++d) {
    const Band<T>& band = crop.bands[d];
    for_each_index(crop.batch * band.patch, [&](i64 n) {
      const Row row = band.rows[n];
      const i64 j = peel(n, band.patch);
      const Matrix<T> matrix(crop, n, d, crop.reaches[3 * n + d].zoomed_out);
      double sums[kRungs] = {};
      for (i64 i = row.begin; i < row.end; ++i) {
#pragma unroll
        for (int set = 0; set < kRungs; ++set)
          sums[set] += set < crop.sets ? matrix.at(set, j, i) : 0;
      }
      for (i64 i = row.begin; sums[0] > 0 && i < row.end; ++i) {
        double ladder[kRungs];
#pragma unroll
        for (int set = 0; set < kRungs; ++set)
          ladder[set] = set < crop.sets ? matrix.at(set, j, i) : 0;
        crop::divide_ladder(ladder, sums);
#pragma unroll
        for (int set = 0; set < kRungs; ++set) {
          if (set < crop.sets) matrix.at(set == a.applied[d] ? 0 : set, j, i) = T(ladder[set]);
        }
      }
    });
  }
}

// One sample of a step. Both stages are (outer, the step's axis, inner).
template <class T>
struct Slice {
  PO_DEVICE Slice(const CropStep<T>& step, i64 n)
      : step(step),
        n(n),
        band(step.crop.bands[step.axis]),
        reach(step.crop.reaches[3 * n + step.axis]),
        matrix(step.crop, n, step.axis, reach.zoomed_out),
        rows(band.rows + n * band.patch),
        region(step.region.data),
        patch(step.patch.data + n * step.patch.sample) {
    const bool is_image = step.axis == step.crop.first_axis;
    region += (is_image ? n / step.crop.glimpses : n) * step.region.sample;
    outer = step.crop.channels, inner = 1;
    for (int d = step.crop.first_axis; d < 3; ++d) {
      const Reach& other = step.crop.reaches[3 * n + d];
      if (d < step.axis) outer *= step.crop.bands[d].patch;
      if (d > step.axis) inner *= other.size;
      if (is_image && other.size > 0) region += other.begin * step.region.strides[d + 1];
    }
    // Of `inner`'s two axes, the last is `width` long.
    width = step.axis == 0 ? step.crop.reaches[3 * n + 2].size : inner;
    outer_stride = is_image ? step.region.strides[0] : reach.size * inner;
    pixel_stride = is_image ? step.region.strides[step.axis + 1] : inner;
    row_stride = is_image ? step.region.strides[2] : width;
    column_stride = is_image ? step.region.strides[3] : 1;
  }

  // Calls body(o, coordinate on the axis, e) for this block's share of (outer, size, inner).
  template <class Body>
  PO_DEVICE void for_each(i64 part, i64 size, const Body& body) const {
    for (i64 i = part * kThreads + threadIdx.x; i < outer * size * inner;
         i += step.parts * kThreads) {
      i64 o = i;
      const i64 e = peel(o, inner), coordinate = peel(o, size);
      body(o, coordinate, e);
    }
  }

  // The region's pixel 0 of a line along the axis.
  PO_DEVICE T* line(i64 o, i64 e) const {
    const i64 column = width == inner ? e : peel(e, width);
    return region + o * outer_stride + (width == inner ? 0 : e * row_stride) +
           column * column_stride;
  }

  PO_DEVICE T& in_patch(i64 o, i64 j, i64 e) const {
    return patch[(o * band.patch + j) * inner + e];
  }

  PO_DEVICE T apply(int set, i64 o, i64 j, i64 e) const {
    const T* pixels = line(o, e);
    const Row row = rows[j];
    T sum = 0;
#pragma unroll 4
    for (i64 i = row.begin; i < row.end; ++i)
      sum += matrix.at(set, j, i) * pixels[i * pixel_stride];
    return sum;
  }

  const CropStep<T>& step;
  const i64 n;
  const Band<T>& band;
  const Reach reach;
  const Matrix<T> matrix;
  const Row* const rows;
  T *region, *patch;
  i64 outer, inner, width, outer_stride, pixel_stride, row_stride, column_stride;
};

template <class T, class Body>
PO_DEVICE void for_each_slice(const CropStep<T>& step, const Body& body) {
  const i64 every = step.glimpse < 0 ? 1 : step.crop.glimpses,
            first = greater<i64>(step.glimpse, 0);
  for (i64 task = blockIdx.x; task < step.crop.batch / every * step.parts; task += gridDim.x) {
    body(Slice<T>(step, task / step.parts * every + first), task % step.parts);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    crop_gather(const __grid_constant__ CropGather<T> a) {
  for_each_slice(a.step, [&](const Slice<T>& s, i64 part) {
    const T start = blank(a.step.crop, s.n);
    s.for_each(part, s.band.patch,
               [&](i64 o, i64 j, i64 e) { s.in_patch(o, j, e) = start + s.apply(0, o, j, e); });
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    crop_spread(const __grid_constant__ CropSpread<T> a) {
  for_each_slice(a.step, [&](const Slice<T>& s, i64 part) {
    s.for_each(part, s.reach.size, [&](i64 o, i64 i, i64 e) {
      T sum = 0;
#pragma unroll 1
      for (i64 j = s.band.first_rows[s.n * s.band.bound + i];
           j < s.band.patch && s.rows[j].begin <= i; ++j) {
        sum += s.matrix.at(0, j, i) * s.in_patch(o, j, e);
      }
      T& pixel = s.line(o, e)[i * s.pixel_stride];
      pixel = a.step.glimpse < 0 ? sum : pixel + sum;
    });
  });
}

// Left to itself, the compiler would spill to fit a third block.
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    crop_correlate(const __grid_constant__ CropCorrelate<T> a) {
  __shared__ double scratch[kThreads];
  const Crop<T>& crop = a.step.crop;
  for_each_slice(a.step, [&](const Slice<T>& s, i64 part) {
    const i64 at =
        (part * crop.batch + s.n) * (3 - crop.first_axis) + a.step.axis - crop.first_axis;
    // A sample's second pass finds most of its data in cache.
#pragma unroll 1
    for (int set = 1; set < crop.sets; ++set) {
      double sum = 0;
      s.for_each(part, s.band.patch,
                 [&](i64 o, i64 j, i64 e) { sum += s.in_patch(o, j, e) * s.apply(set, o, j, e); });
      sum = column_sum(sum, 1, scratch);
      if (threadIdx.x == 0) a.sums[set - 1][at] = T(sum) + blank(crop, s.n);
    }
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads) crop_clear(const __grid_constant__ CropClear<T> a) {
  i64 n = -1;
  T value = 0;
  for_each_index(a.images * a.sample.value, [&](i64 i) {
    if (const i64 image = i / a.sample; image != n) {
      n = image, value = 0;
      for (i64 g = 0; g < a.crop.glimpses; ++g) value += blank(a.crop, n * a.crop.glimpses + g);
    }
    a.dx[i] = value;
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads) crop_window(const __grid_constant__ CropWindow<T> a) {
  for_each_index(a.count, [&](i64 i) {
    const double location = a.location[i], scale = a.scale[i];
    const i64 size = a.sizes[(i / a.per_image * a.rank + i % a.rank) % a.size_count];
    i64 start = 0, stop = size;
    if (is_usable(location, scale)) {
      const auto clamp = [](double value, i64 low, i64 high) {
        return value >= double(high) ? high : value > low ? i64(value) : low;
      };
      const double half = a.patch[i % a.rank] / 2.0 / scale + a.cutoff * 0.5 / lesser(scale, 1.0);
      start = clamp(floor(location - half), 0, size - 1);
      stop = clamp(ceil(location + half), start + 1, size);
    }
    a.start[i] = start, a.stop[i] = stop;
  });
}

}  // namespace po::cuda
