// im2col and its adjoint. The columns are (planes, taps, *outputs), so each tap of a plane is a
// shifted and strided copy of that plane, made a row at a time.
#include "common_src/ops/im2col.h"

#include "cpu_src/operation.h"
#include "cpu_src/runtime/tiling.h"
#include "cpu_src/simd/vector.h"

namespace po::columns {
namespace {

// A task's part of the image, which stays in L1 while the taps go by.
constexpr double kTileBytes = 16 << 10;
// Rows shorter than this go by a table, if it is small enough for the cache.
constexpr i64 kShortRow = 12, kMostEntries = 1 << 14;

// Calls body(plane, ranges) for tiles of every plane, whose axes have the given `size`.
template <class Body>
void for_each_tile(const Shape& x, const Window& window, i64 WindowAxis::* size, double most,
                   const Body& body) {
  const Extent whole{x[0] * x[1], window[0].*size, window[1].*size, window[2].*size};
  const Extent tile = choose_tile(whole, {}, [&](const Extent& e) { return elements(e) <= most; });
  const TileGrid grid(whole, tile);
  const int threads = threads_for(0.5 * elements(whole) * volume(window, &WindowAxis::kernel));
  parallel_for(grid.count(), threads, [&](i64 task, int) {
    const std::array<Range, 4> ranges = grid[task];
    for (i64 plane = ranges[0].begin; plane < ranges[0].end; ++plane) body(plane, &ranges[1]);
  });
}

// Calls body(the tap's number, the input that output 0 reads with it on each axis).
template <class Body>
PO_INLINE void for_each_tap(const Window& window, const Body& body) {
  const auto& [z, y, x] = window;
  for (i64 a = 0, tap = 0; a < z.kernel; ++a) {
    for (i64 b = 0; b < y.kernel; ++b) {
      for (i64 c = 0; c < x.kernel; ++c, ++tap) {
        const i64 first[] = {a * z.dilation - z.before, b * y.dilation - y.before,
                             c * x.dilation - x.before};
        body(tap, first);
      }
    }
  }
}

template <class T>
PO_INLINE void clear(T* to, i64 size) {
  for_each_vector<T>(size, [=](i64 i, auto count) { store(to + i, Vec<T>{}, count); });
}

bool has_small_planes(const Window& window) {
  const double entries =
      double(volume(window, &WindowAxis::kernel)) * volume(window, &WindowAxis::out);
  return window[2].out < kShortRow && entries <= kMostEntries &&
         volume(window, &WindowAxis::in) <= kMostEntries;
}

// Short rows cost more to set up than to copy. So a vector takes one place of several planes, and
// follows a table of each column entry's place. An extra place stands for the padding.
template <bool kToColumns, class T>
void by_table(const Shape& shape, const Window& window, const T* from, T* to) {
  const WindowAxis &z = window[0], &y = window[1], &x = window[2];
  const i64 planes = shape[0] * shape[1], size = z.in * y.in * x.in;
  std::vector<int> places;
  for_each_tap(window, [&](i64, const i64* first) {
    for (i64 o = 0; o < z.out * y.out * x.out; ++o) {
      const i64 iz = first[0] + o / x.out / y.out * z.stride;
      const i64 iy = first[1] + o / x.out % y.out * y.stride, ix = first[2] + o % x.out * x.stride;
      const bool real = iz >= 0 && iz < z.in && iy >= 0 && iy < y.in && ix >= 0 && ix < x.in;
      places.push_back(real ? (iz * y.in + iy) * x.in + ix : size);
    }
  });
  constexpr i64 lanes = kLanes<T>, kStretch = 128;
  const i64 count = places.size();
  const int threads = threads_for(0.5 * planes * (count + size));
  PerThread<Buffer<T>> buffers(threads);
  parallel_for(ceil_div(planes, lanes), threads, [&](i64 task, int thread) {
    T* const image = buffers.get(thread, (size + 1 + kStretch) * lanes).get();
    T* const columns = image + (size + 1) * lanes;
    const auto [first, end] = piece(task, lanes, planes);
    clear(image, (size + 1 + kStretch) * lanes);
    if (kToColumns) transpose(image, lanes, from + first * size, size, end - first, size);
    for (i64 done = 0; done < count; done += kStretch) {
      const i64 some = std::min(kStretch, count - done), at = first * count + done;
      if (!kToColumns) transpose(columns, lanes, from + at, count, end - first, some);
      for (i64 i = 0; i < some; ++i) {
        T *const pixel = image + places[done + i] * lanes, *const entry = columns + i * lanes;
        kToColumns ? store(entry, load(pixel)) : store(pixel, load(pixel) + load(entry));
      }
      if (kToColumns) transpose(to + at, count, columns, lanes, some, end - first);
    }
    if (!kToColumns) transpose(to + first * size, size, image, lanes, size, end - first);
  });
}

template <class T>
void im2col(const po_call& call) {
  const Window window = Params(call).window(call.inputs[0]);
  const Contiguous<T> image(call, 0);
  if (has_small_planes(window)) {
    return by_table<true>(call.inputs[0], window, image.get(), output_data<T>(call, 0));
  }
  const i64 taps = volume(window, &WindowAxis::kernel), outputs = volume(window, &WindowAxis::out);
  const WindowAxis z = window[0], y = window[1], x = window[2];
  for_each_tile(
      call.inputs[0], window, &WindowAxis::out, kTileBytes / sizeof(T),
      [&](i64 plane, const Range* tile) {
        const T* const source = image.get() + plane * z.in * y.in * x.in;
        for_each_tap(window, [&](i64 tap, const i64* first) {
          T* const target = output_data<T>(call, 0) + (plane * taps + tap) * outputs;
          const Range row = tile[2], real = steps_within(first[2], x.stride, {0, x.in}) & row;
          for (i64 oz = tile[0].begin; oz < tile[0].end; ++oz) {
            for (i64 oy = tile[1].begin; oy < tile[1].end; ++oy) {
              const i64 iz = first[0] + oz * z.stride, iy = first[1] + oy * y.stride;
              T* to = target + (oz * y.out + oy) * x.out;
              if (iz < 0 || iz >= z.in || iy < 0 || iy >= y.in || real.size() == 0) {
                clear(to + row.begin, row.size());
                continue;
              }
              clear(to + row.begin, real.begin - row.begin);
              clear(to + real.end, row.end - real.end);
              const T* from = source + ((iz * y.in + iy) * x.in + first[2] + real.begin * x.stride);
              to += real.begin;
              if (x.stride == 1) {
                for_each_vector<T>(real.size(),
                                   [=](i64 i, auto n) { store(to + i, load(from + i, n), n); });
              } else {
                for (i64 i = 0; i < real.size(); ++i) to[i] = from[i * x.stride];
              }
            }
          }
        });
      });
}

// Each element sums its taps in their order, however the image is tiled.
template <class T>
void col2im(const po_call& call) {
  const Window window = Params(call).window(call.outputs[0]);
  const Contiguous<T> columns(call, 0);
  if (has_small_planes(window)) {
    return by_table<false>(call.outputs[0], window, columns.get(), output_data<T>(call, 0));
  }
  const i64 taps = volume(window, &WindowAxis::kernel), outputs = volume(window, &WindowAxis::out);
  const WindowAxis z = window[0], y = window[1], x = window[2];
  for_each_tile(
      call.outputs[0], window, &WindowAxis::in, kTileBytes / sizeof(T),
      [&](i64 plane, const Range* tile) {
        T* const target = output_data<T>(call, 0) + plane * z.in * y.in * x.in;
        for (i64 iz = tile[0].begin; iz < tile[0].end; ++iz) {
          for (i64 iy = tile[1].begin; iy < tile[1].end; ++iy) {
            clear(target + (iz * y.in + iy) * x.in + tile[2].begin, tile[2].size());
          }
        }
        for_each_tap(window, [&](i64 tap, const i64* first) {
          const T* const source = columns.get() + (plane * taps + tap) * outputs;
          Range real[kSpatialAxes];
          for (int d = 0; d < kSpatialAxes; ++d) {
            real[d] = steps_within(first[d], window[d].stride, tile[d]) & Range{0, window[d].out};
            if (real[d].size() == 0) return;
          }
          for (i64 oz = real[0].begin; oz < real[0].end; ++oz) {
            for (i64 oy = real[1].begin; oy < real[1].end; ++oy) {
              const i64 iz = first[0] + oz * z.stride, iy = first[1] + oy * y.stride;
              const T* from = source + (oz * y.out + oy) * x.out + real[2].begin;
              T* to = target + ((iz * y.in + iy) * x.in + first[2] + real[2].begin * x.stride);
              if (x.stride == 1) {
                for_each_vector<T>(real[2].size(), [=](i64 i, auto n) {
                  store(to + i, load(to + i, n) + load(from + i, n), n);
                });
              } else {
                for (i64 i = 0; i < real[2].size(); ++i) to[i * x.stride] += from[i];
              }
            }
          }
        });
      });
}

const CpuKernel kernels[] = {
    {"im2col",
     [](auto& call) {
       with_float_type(call.inputs[0], [&](auto zero) { im2col<decltype(zero)>(call); });
     }},
    {"col2im",
     [](auto& call) {
       with_float_type(call.inputs[0], [&](auto zero) { col2im<decltype(zero)>(call); });
     }},
};

}  // namespace
}  // namespace po::columns
