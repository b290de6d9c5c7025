// Padding and its gradient. In general a thread makes each element of the result. Small planes of
// float32 go through shared memory instead, because padded rows are not aligned for wide loads.
#include "common_src/ops/pad.h"
#include "cuda_src/operation.h"
#include "cuda_src/ops/staged_planes.h"

namespace po::cuda {

template <class T, class I>
struct Pad {
  PO_KERNEL("pad.cu", pad_elements);
  const T* from;
  T* to;
  I size;
  Divisor<I> inner, sizes[3];  // Of the result.
  pad::Axis<I> axes[3];
  bool transposed;
};

// Shared memory holds the planes, and then where each row and column of the result is among them.
struct PadPlanes {
  PO_KERNEL("pad.cu", pad_planes);
  const float* from;
  float* to;
  StagedPlanes planes;
  Divisor<int> sizes[3], strides[3];  // The sizes of the result, and the strides of `from`.
  pad::Axis<int> axes[3];
  bool transposed;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
namespace po::cuda {

template <class T, class I>
__global__ void __launch_bounds__(kThreads, 2) pad_elements(const __grid_constant__ Pad<T, I> a) {
  const pad::Axis<I>&z = a.axes[0], &y = a.axes[1], &x = a.axes[2];
  for_each_index(a.size, [&](I index) {
    I plane = index;
    const I channel = peel(plane, a.inner), i = peel(plane, a.sizes[2]);
    const I j = peel(plane, a.sizes[1]), k = peel(plane, a.sizes[0]);
    if (!a.transposed) {
      const I slice = z.source(k), row = y.source(j), column = x.source(i);
      const I position = ((plane * z.in + slice) * y.in + row) * x.in + column;
      a.to[index] = (slice | row | column) < 0 ? 0 : a.from[position * a.inner.value + channel];
      return;
    }
    T sum = 0;
    z.for_each_copy(k, [&](I slice) {
      y.for_each_copy(j, [&](I row) {
        const I start = ((plane * z.out + slice) * y.out + row) * x.out;
        x.for_each_copy(
            i, [&](I column) { sum += a.from[(start + column) * a.inner.value + channel]; });
      });
    });
    a.to[index] = sum;
  });
}

// Adds the padding of one axis to the elements that it copied. A thread takes a line of that axis.
PO_DEVICE void fold_padding(float* staged, int count, const pad::Axis<int>& axis,
                            const Divisor<int>& stride) {
  if (axis.mode == pad::Mode::kZeros || axis.in == axis.out) return;
#pragma unroll 1
  for (int line = threadIdx.x; line * axis.out < count; line += kPlaneThreads) {
    float* const first = staged + line + line / stride * stride.value * (axis.out - 1);
#pragma unroll 1
    for (int k = 0; k < axis.out - axis.in; ++k) {
      const int o = k < axis.before ? k : k + axis.in;
      first[(axis.before + axis.source(o)) * stride.value] += first[o * stride.value];
    }
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kPlaneThreads) pad_planes(const __grid_constant__ PadPlanes a) {
  constexpr int kNowhere = -(1 << 24);  // Keeps a sum of offsets negative.
  const BlockPlanes block(a.planes);
  float* const staged = block.stage(a.from);
  const int width = a.sizes[2].value, rows = block.count * a.sizes[0].value * a.sizes[1].value;
  int *const column_offsets = block.after_staged<int>(), *const row_offsets =
                                                             column_offsets + width;
  const auto offset = [&](int d, int at) {
    const int source = a.transposed ? at + a.axes[d].before : a.axes[d].source(at);
    return source < 0 ? kNowhere : source * a.strides[d].value;
  };
  for_each_in_block(width, [&](int i) { column_offsets[i] = offset(2, i); });
  for_each_in_block(rows, [&](int row) {
    int plane = row;
    const int j = peel(plane, a.sizes[1]), k = peel(plane, a.sizes[0]);
    row_offsets[row] = plane * a.planes.from_size + offset(0, k) + offset(1, j);
  });
  __syncthreads();
  if (a.transposed) {
#pragma unroll
    for (int d = 0; d < 3; ++d) {
      fold_padding(staged, block.count * a.planes.from_size, a.axes[d], a.strides[d]);
    }
  }
  float* const to = a.to + block.first * a.planes.to_size;
  for_each_in_block<4>(rows * width, [&](int index) {
    int row = index;
    const int column = peel(row, a.sizes[2]), at = row_offsets[row] + column_offsets[column];
    to[index] = at < 0 ? 0 : staged[at];
  });
}

}  // namespace po::cuda

#else
namespace po::cuda {
namespace {

template <class T, class I>
void launch_pad(Session& session, const po_call& call) {
  const SpatialMap map(call);
  const I size = Shape(call.outputs[0]).elements();
  Pad<T, I> a{session.input<T>(0), session.output<T>(0), size, divisor<I>(map.inner), {}, {},
              map.transposed};
  for (int d = 0; d < kSpatialAxes; ++d) {
    a.sizes[d] = divisor<I>(map.to(d)), a.axes[d] = pad::Params(call).axis<I>(map, d);
  }
  launch(session, blocks_for(size), a);
}

bool launch_planes(Session& session, const po_call& call) {
  const SpatialMap map(call);
  if (!may_be_staged(call, map)) return false;
  PadPlanes a{};
  const i64 rows = map.to(0) * map.to(1);
  a.planes = staged_planes(map), a.transposed = map.transposed;
  const i64 words = a.planes.staged_words + map.to(2) + a.planes.per_block * rows;
  if (words > kMostStagedWords) return false;
  i64 stride = 1;
  for (int d = kSpatialAxes - 1; d >= 0; stride *= map.from(d--)) {
    a.sizes[d] = divisor<int>(map.to(d)), a.strides[d] = divisor<int>(stride);
    a.axes[d] = pad::Params(call).axis<int>(map, d);
  }
  a.from = session.input<float>(0), a.to = session.output<float>(0);
  launch_staged(session, words, a);
  return true;
}

const Launcher launcher("pad", [](Session& session, const po_call& call) {
  if (launch_planes(session, call)) return;
  const i64 larger = std::max(Shape(call.inputs[0]).elements(), Shape(call.outputs[0]).elements());
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const bool fits_int = larger <= kMostIntLength && !overrides.wide;
    fits_int ? launch_pad<T, int>(session, call) : launch_pad<T, i64>(session, call);
  });
});

}  // namespace
}  // namespace po::cuda
#endif
