// Max and average pooling.
//
// Threads follow the array that they write, in memory order, so either layout is coalesced. The
// backward pass gathers: an input visits the windows that hold it, and needs no atomics.
//
// In float32, pool/square.cu takes the usual 2-D windows, and pool/disjoint.cu many that do not
// overlap. pool/large.cu takes the forward pass of large windows, and these kernels all the rest.
#include "cuda_src/ops/pool/layer.h"

namespace po::cuda {

template <class T, class I, Pooling Kind>
struct PoolForward {
  PO_KERNEL("pool.cu", pool_forward);
  Pool<T, I> pool;
};

template <class T, class I, Pooling Kind>
struct PoolBackward {
  PO_KERNEL("pool.cu", pool_backward);
  Pool<T, I> pool;
};

template <class T>
struct PoolSelect {
  PO_KERNEL("pool.cu", pool_select);
  Pool<T, i64> pool;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
#include "cuda_src/device/unroll.cuh"
#include "cuda_src/ops/pool/beats.cuh"

namespace po::cuda {

template <class T, class I, Pooling Kind>
__global__ void __launch_bounds__(kThreads)
    pool_forward(const __grid_constant__ PoolForward<T, I, Kind> a) {
  const Pool<T, I>& p = a.pool;
  for_each_index(p.threads, [&](I index) {
    const Place<I> place = locate<Side::kOut>(p.slide, index);
    const Repeats<I> planes(place.outer, p.outer);
    T result[kRepeats] = {};
    Unsigned<I> winner[kRepeats] = {};
    bool first = true;
    for_each_input(p.slide, place.at, [&](I offset, Unsigned<I> tap) {
      const I at = offset * p.slide.inner.value + place.inner;
      const Unsigned<I> position = p.taps ? tap : offset;
      PO_EACH_REPEAT(r) {
        const T value = p.from[planes[r] * p.slide.in_block + at];
        if constexpr (Kind == Pooling::kAverage) {
          result[r] += value;
        } else if (first || beats(value, result[r])) {
          result[r] = value, winner[r] = position;
        }
      }
      first = false;
    });
    PO_EACH_REPEAT(r) {
      if (r >= planes.count) break;
      const I at = planes[r] * p.slide.out_block + place.offset;
      if constexpr (Kind == Pooling::kAverage) {
        p.to[at] = result[r] / divisor_of(p, place.at);
      } else {
        p.to[at] = result[r];
        if (p.taps) p.taps[at] = winner[r];
        if (p.indices) p.indices[at] = winner[r];
      }
    }
  });
}

// Left to itself, the compiler would spill to fit more blocks.
template <class T, class I, Pooling Kind>
__global__ void __launch_bounds__(kThreads, sizeof(I) == 4 ? 4 : 2)
    pool_backward(const __grid_constant__ PoolBackward<T, I, Kind> a) {
  const Pool<T, I>& p = a.pool;
  for_each_index(p.threads, [&](I index) {
    const Place<I> place = locate<Side::kIn>(p.slide, index);
    const Repeats<I> planes(place.outer, p.outer);
    const I own = place.offset / p.slide.inner;
    T sums[kRepeats] = {};
    for_each_output(p.slide, place.at, [&](I offset, Unsigned<I> tap, const I(&o)[3]) {
      const T weight = Kind == Pooling::kAverage ? 1 / divisor_of(p, o) : 1;
      PO_EACH_REPEAT(r) {
        const I at = planes[r] * p.slide.out_block + offset * p.slide.inner.value + place.inner;
        // Loaded either way, so that it does not wait for the position.
        const T upstream = p.from[at];
        if (Kind == Pooling::kAverage || (p.taps ? p.taps[at] == tap : p.indices[at] == own)) {
          sums[r] += weight * upstream;
        }
      }
    });
    PO_EACH_REPEAT(r) {
      if (r < planes.count) p.to[planes[r] * p.slide.in_block + place.offset] = sums[r];
    }
  });
}

// The adjoint of max pooling's gradient: reads each window at its stored position.
template <class T>
__global__ void __launch_bounds__(kThreads) pool_select(const __grid_constant__ PoolSelect<T> a) {
  const Pool<T, i64>& p = a.pool;
  for_each_index(p.threads, [&](i64 index) {
    const Place<i64> place = locate<Side::kOut>(p.slide, index);
    i64 tap = p.taps ? p.taps[index] : 0;
    unsigned long offset = 0, pitch = 1;
#pragma unroll
    for (int d = 2; d >= 0; --d) {
      const Axis<i64>& axis = p.slide.axes[d];
      offset +=
          (start_of(axis, place.at[d]) + peel(tap, axis.kernel) * axis.dilation.value) * pitch;
      pitch *= axis.in.value;
    }
    if (p.indices) offset = p.indices[index];
    // The positions are an input, and may hold anything.
    const T* plane = p.from + place.outer * p.slide.in_block + place.inner;
    p.to[index] = offset < pitch ? plane[offset * p.slide.inner.value] : 0;
  });
}

}  // namespace po::cuda

#else
#include "common_src/ops/pool.h"
#include "cuda_src/ops/pool/square.h"

namespace po::cuda {
namespace {

// Above this many real taps, a warp takes an output. Positions are then indices, not taps.
constexpr i64 kMostTapsPerThread = 256;

bool start_square(Session& session, const Pool<float, int>& p, Pooling kind, bool backward) {
  const auto& [z, y, x] = p.slide.axes;
  if (p.indices || z.in.value != 1 || z.out.value != 1 || z.kernel != 1) return false;
  return launch_square_pool(session,
                            {p.from, p.to, p.taps, y, x, p.outer, p.slide.inner.value,
                             kind == Pooling::kAverage, p.count_padding, p.summed},
                            backward);
}

// Whether a faster kernel has taken the place of the one with these arguments.
template <class Arguments>
bool start_faster(Session&, const Arguments&, const Window&) {
  return false;
}

template <Pooling Kind>
bool start_faster(Session& session, const PoolForward<float, int, Kind>& a, const Window& window) {
  return start_square(session, a.pool, Kind, false) ||
         launch_disjoint_forward(session, a.pool, window, Kind);
}

template <Pooling Kind>
bool start_faster(Session& session, const PoolBackward<float, int, Kind>& a, const Window& window) {
  return start_square(session, a.pool, Kind, true) ||
         launch_disjoint_backward(session, a.pool, window, Kind);
}

// `x` is the larger array's shape: the input, or for a gradient the output.
class Layer {
 public:
  Layer(Session& session, const po_call& call, const Shape& x)
      : session_(session),
        call_(call),
        problem_(pool::problem_of(pool::Params(call), x)),
        inner_(problem_.channels_last ? problem_.channels : 1),
        outer_(problem_.batch * (problem_.channels_last ? 1 : problem_.channels)) {}

  template <class T, Pooling Kind>
  void forward() const {
    if constexpr (std::is_floating_point_v<T>) {
      i64 taps = 1;
      for (const WindowAxis& axis : problem_.window) taps *= std::min(axis.kernel, axis.in);
      if (taps > kMostTapsPerThread) {
        const Window joined = with_rows_joined(problem_.window);
        return pool_large_windows<T, Kind>(session_, describe<T, i64>(joined, 0), taps);
      }
      if (narrow()) return start<PoolForward<T, int, Kind>, T, int>(repeated(&WindowAxis::out));
    }
    start<PoolForward<T, i64, Kind>, T, i64>(repeated(&WindowAxis::out));
  }

  template <class T, Pooling Kind>
  void backward() const {
    narrow() ? start<PoolBackward<T, int, Kind>, T, int>(repeated(&WindowAxis::in))
             : start<PoolBackward<T, i64, Kind>, T, i64>(repeated(&WindowAxis::in));
  }

  template <class T>
  void select() const {
    start<PoolSelect<T>, T, i64>(outer_ * block(&WindowAxis::out));
  }

 private:
  i64 block(i64 WindowAxis::* size) const { return inner_ * volume(problem_.window, size); }
  i64 repeated(i64 WindowAxis::* size) const { return ceil_div(outer_, kRepeats) * block(size); }
  bool narrow() const { return fits_int(problem_.window, outer_ * inner_); }

  // The positions are output 1, or input 1 unless that is a shape.
  template <class P>
  P* positions() const {
    if (call_.n_outputs > 1) {
      return call_.outputs[1].dtype == kDtype<P> ? session_.output<P>(1) : nullptr;
    }
    const bool given = call_.n_inputs > 1 && call_.inputs[1].ndim > 1;
    return given && call_.inputs[1].dtype == kDtype<P> ? const_cast<P*>(session_.input<P>(1))
                                                       : nullptr;
  }

  template <class T, class I>
  Pool<T, I> describe(const Window& window, i64 threads) const {
    return {session_.input<T>(0),
            session_.output<T>(0),
            positions<std::uint8_t>(),
            positions<i64>(),
            slide_of<I>(window, inner_),
            I(outer_),
            I(threads),
            problem_.count == pool::Count::kPadded,
            problem_.count == pool::Count::kOne};
  }

  template <class Arguments, class T, class I>
  void start(i64 threads) const {
    const Arguments arguments{describe<T, I>(problem_.window, threads)};
    if (start_faster(session_, arguments, problem_.window)) return;
    launch(session_, blocks_for(threads), arguments);
  }

  Session& session_;
  const po_call& call_;
  const pool::Problem problem_;
  const i64 inner_, outer_;
};

void maximum(Session& session, const po_call& call) {
  pool::with_compared_type(call.inputs[0], [&](auto zero) {
    Layer(session, call, call.inputs[0]).forward<decltype(zero), Pooling::kMax>();
  });
}

void average(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    Layer(session, call, call.inputs[0]).forward<decltype(zero), Pooling::kAverage>();
  });
}

template <Pooling Kind>
void gradient(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    Layer(session, call, call.outputs[0]).backward<decltype(zero), Kind>();
  });
}

void select(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    Layer(session, call, call.inputs[0]).select<decltype(zero)>();
  });
}

const Launcher launchers[] = {{"max_pool", maximum},
                              {"max_pool_grad", gradient<Pooling::kMax>},
                              {"max_pool_select", select},
                              {"avg_pool", average},
                              {"avg_pool_grad", gradient<Pooling::kAverage>}};

}  // namespace
}  // namespace po::cuda
#endif
