// Max and average pooling.
//
// Threads follow the array that they write, in memory order, so either layout is coalesced. The
// backward pass gathers: an input visits the windows that hold it, and needs no atomics.
//
// pool/square.cu takes the usual 2-D windows in float32, and these kernels all others.
#include "cuda_src/operation.h"

namespace po::cuda {

template <class T, class I>
struct Pool {
  const T* from;
  T* to;
  // Where each maximum is: its tap's number, or its offset in the plane. At most one is set.
  unsigned char* taps;
  i64* indices;
  Slide<I> slide;
  I outer;
  I threads;  // That the grid would have without its loop.
  bool count_padding, summed;
};

enum class Pooling { kMax, kAverage };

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

// For windows that neither overlap nor leave gaps, with channels first and rows of whole packs.
struct PoolDisjointBackward {
  PO_KERNEL("pool.cu", pool_disjoint_backward);
  Pool<float, int> pool;
  float weight;  // Of an average.
};

template <class T, Pooling Kind>
struct PoolByWarp {
  PO_KERNEL("pool.cu", pool_by_warp);
  Pool<T, i64> pool;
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

template <class T, class I>
PO_DEVICE T divisor_of(const Pool<T, I>& p, const I (&o)[3]) {
  T count = 1;
  if (p.summed) return count;
#pragma unroll
  for (int d = 0; d < 3; ++d) {
    const Axis<I>& axis = p.slide.axes[d];
    const I before = p.count_padding ? axis.before : 0, after = p.count_padding ? axis.after : 0;
    count *= T(taps_within(axis, o[d], -before, axis.in.value + after).size());
  }
  return count;
}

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

// Each input is in one window at most, so a thread writes a pack and adds nothing.
__global__ void __launch_bounds__(kThreads)
    pool_disjoint_backward(const __grid_constant__ PoolDisjointBackward a) {
  const Pool<float, int>& p = a.pool;
  const Axis<int>&z = p.slide.axes[0], &y = p.slide.axes[1], &x = p.slide.axes[2];
  for_each_index(p.threads, [&](int pack) {
    int plane = 4 * pack;
    int ox = peel(plane, x.in), oy = peel(plane, y.in), oz = peel(plane, z.in);
    const int column = peel(ox, x.stride), row = peel(oy, y.stride), slab = peel(oz, z.stride);
    const int out_row = (plane * z.out.value + oz) * y.out.value + oy;
    const int end = oy < y.out.value && oz < z.out.value ? x.out.value : 0;
    Pack<float, 4> result{};
    // Calls body(the window's offset, the place of the pack's first input in its row).
    const auto for_each_window = [&](const auto& body) {
#pragma unroll 1
      for (int place = column; place > -4 && ox < end; ++ox, place -= x.kernel) {
        body(out_row * x.out.value + ox, place);
      }
    };
    // `winner` counts from the pack's first input, and may be in another row.
    const auto route = [&](int at, int place, auto winner) {
      const float upstream = p.from[at];
      const int lane = winner < 4 && is_below(place + int(winner), x.kernel) ? int(winner) : -1;
      PO_EACH(l, 4) result.at[l] = lane == l ? upstream : result.at[l];
    };
    if (p.taps) {
      const int row_tap = (slab * y.kernel + row) * x.kernel;
      for_each_window(
          [&](int at, int place) { route(at, place, unsigned(p.taps[at] - row_tap - place)); });
    } else if (p.indices) {
      const unsigned long own = 4 * pack - plane * p.slide.in_block;
      for_each_window([&](int at, int place) { route(at, place, p.indices[at] - own); });
    } else {
      for_each_window([&](int at, int place) {
        const float share = a.weight * p.from[at];
        PO_EACH(l, 4) result.at[l] = is_below(place + l, x.kernel) ? share : result.at[l];
      });
    }
    store_pack(p.to + 4 * pack, result);
  });
}

// For large windows, as in global pooling: a warp shares each output's taps.
template <class T, Pooling Kind>
__global__ void __launch_bounds__(kThreads)
    pool_by_warp(const __grid_constant__ PoolByWarp<T, Kind> a) {
  const Pool<T, i64>& p = a.pool;
  for_each_index(p.threads, [&](i64 thread) {
    const i64 index = thread / kWarp;
    const Place<i64> place = locate<Side::kOut>(p.slide, index);
    const T* plane = p.from + place.outer * p.slide.in_block + place.inner;
    i64 first[3], counts[3];
#pragma unroll
    for (int d = 0; d < 3; ++d) {
      const Axis<i64>& axis = p.slide.axes[d];
      const Span<i64> taps = real_taps(axis, place.at[d]);
      first[d] = start_of(axis, place.at[d]) + taps.begin * axis.dilation.value;
      counts[d] = taps.size();
    }
    double sum = 0;
    T best = 0;
    i64 winner = -1;
    for (i64 tap = thread % kWarp; tap < counts[0] * counts[1] * counts[2];) {
      i64 rest = tap, offset = 0, pitch = 1, left_in_row = 0;
#pragma unroll
      for (int d = 2; d >= 0; --d) {
        const i64 coordinate = peel(rest, counts[d]);
        if (d == 2) left_in_row = counts[d] - coordinate;
        offset += (first[d] + coordinate * p.slide.axes[d].dilation.value) * pitch;
        pitch *= p.slide.axes[d].in.value;
      }
      // The lane's other taps in this row need no division.
      const int steps = lesser<i64>((left_in_row - 1) / kWarp + 1, 1 << 30);
      const auto apart = Unsigned<i64>(p.slide.axes[2].dilation.value) * kWarp;
      const auto value_at = [&](int i) {
        return plane[i64(offset + i * apart) * p.slide.inner.value];
      };
      int row_winner = -1;
      if (Kind == Pooling::kMax && winner < 0) best = value_at(0), row_winner = 0;
#pragma unroll 4
      for (int i = 0; i < steps; ++i) {
        const T value = value_at(i);
        sum += value;
        if (beats(value, best)) best = value, row_winner = i;
      }
      if (row_winner >= 0) winner = offset + row_winner * apart;
      tap += i64{steps} * kWarp;
    }
    for (int apart = kWarp / 2; apart > 0; apart /= 2) {
      if constexpr (Kind == Pooling::kAverage) {
        sum += __shfl_down_sync(kAllLanes, sum, apart);
      } else {
        const T value = __shfl_down_sync(kAllLanes, best, apart);
        const i64 offset = __shfl_down_sync(kAllLanes, winner, apart);
        // A lane without taps has only such lanes above it.
        const bool wins = offset < winner ? !beats(best, value) : beats(value, best);
        if (offset >= 0 && wins) best = value, winner = offset;
      }
    }
    if (thread % kWarp != 0) return;
    p.to[index] = Kind == Pooling::kAverage ? T(sum / divisor_of(p, place.at)) : best;
    if (p.indices) p.indices[index] = winner;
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

bool start_disjoint_backward(Session& session, Pool<float, int> p, Pooling kind) {
  double taps = 1;
  for (const Axis<int>& axis : p.slide.axes) {
    if (axis.stride.value != axis.kernel || axis.dilation.value != 1) return false;
    if (axis.before != 0 || axis.after < 0 || axis.out.value * axis.kernel > axis.in.value)
      return false;
    taps *= axis.kernel;
  }
  if (p.slide.inner.value > 1 || p.slide.axes[2].in.value % 4) return false;
  p.threads = p.outer * p.slide.in_block / 4;
  const float weight = kind == Pooling::kAverage && !p.summed ? 1 / taps : 1;
  launch(session, blocks_for(p.threads), PoolDisjointBackward{p, weight});
  return true;
}

// Whether a faster kernel has taken the place of the one with these arguments.
template <class Arguments>
bool start_faster(Session&, const Arguments&) {
  return false;
}

template <Pooling Kind>
bool start_faster(Session& session, const PoolForward<float, int, Kind>& a) {
  return start_square(session, a.pool, Kind, false);
}

template <Pooling Kind>
bool start_faster(Session& session, const PoolBackward<float, int, Kind>& a) {
  return start_square(session, a.pool, Kind, true) ||
         start_disjoint_backward(session, a.pool, Kind);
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
        return start<PoolByWarp<T, Kind>, T, i64>(outer_ * kWarp * block(&WindowAxis::out));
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

  template <class Arguments, class T, class I>
  void start(i64 threads) const {
    const Pool<T, I> p{session_.input<T>(0),
                       session_.output<T>(0),
                       positions<std::uint8_t>(),
                       positions<i64>(),
                       slide_of<I>(problem_.window, inner_),
                       I(outer_),
                       I(threads),
                       problem_.count == pool::Count::kPadded,
                       problem_.count == pool::Count::kOne};
    const Arguments arguments{p};
    if (!start_faster(session_, arguments)) launch(session_, blocks_for(threads), arguments);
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
