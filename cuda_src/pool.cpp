#include "pool.h"

#include "host/window.h"

namespace po::cuda {
namespace {

// Above this many real taps, a warp takes an output. Positions are then indices, not taps.
constexpr i64 kMostTapsPerThread = 256;

// `x` is the larger array's shape: the input, or for a gradient the output.
class Layer {
 public:
  Layer(Session& session, const po_call& call, const Shape& x)
      : session_(session),
        call_(call),
        options_(call),
        window_(options_.slide(x, Shape(options_.extra + 2, options_.rank), options_.extra[0])),
        inner_(options_.channels_last ? x[options_.rank + 1] : 1),
        outer_(x[0] * (options_.channels_last ? 1 : x[1])) {}

  template <class T, Pooling Kind>
  void forward() const {
    if constexpr (std::is_floating_point_v<T>) {
      i64 taps = 1;
      for (const WindowAxis& axis : window_) taps *= std::min(axis.kernel, axis.in);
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
  i64 block(i64 WindowAxis::* size) const { return inner_ * volume(window_, size); }
  i64 repeated(i64 WindowAxis::* size) const { return ceil_div(outer_, kRepeats) * block(size); }
  bool narrow() const { return fits_int(window_, outer_ * inner_); }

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

  template <class Kernel, class T, class I>
  void start(i64 threads) const {
    launch(session_, blocks_for(threads),
           Kernel{{session_.input<T>(0), session_.output<T>(0), positions<std::uint8_t>(),
                   positions<i64>(), slide_of<I>(window_, inner_), I(outer_), I(threads),
                   options_.extra[1] != 0}});
  }

  Session& session_;
  const po_call& call_;
  const WindowOptions options_;
  const Window window_;
  const i64 inner_, outer_;
};

void maximum(Session& session, const po_call& call) {
  const po_tensor& x = call.inputs[0];
  const i64 dtype = x.dtype / 256 == 'b' ? kDtype<std::uint8_t> : x.dtype;
#define PO_LAUNCH_IF(T) \
  if (dtype == kDtype<T>) return Layer(session, call, x).forward<T, Pooling::kMax>();
  PO_FOR_EACH_TYPE(PO_LAUNCH_IF)
  fail(PO_TYPE_ERROR, "x must hold integers, float32 or float64");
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
