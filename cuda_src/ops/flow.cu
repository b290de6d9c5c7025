// Horn-Schunck optical flow and its gradient; common_src/ops/flow.h has the mathematics. Each step
// is one launch, with a thread for each pixel.
#include "common_src/ops/flow.h"
#include "cuda_src/operation.h"

namespace po::cuda {

struct Frames {
  i64 size;  // Of all the images.
  Divisor<i64> height, width;
};

// `brightness` is four arrays, one after the other, in the order of flow::Brightness.
template <class T>
struct FlowBrightness {
  PO_KERNEL("flow.cu", flow_brightness);
  Frames frames;
  const T *frame0, *frame1;
  T* brightness;
  T weight;  // alpha squared.
};

enum class FlowAction { kStep, kAverage, kCopy };

// A null `from` is a flow of zero, and a null `to` is not wanted.
template <class T>
struct FlowStep {
  PO_KERNEL("flow.cu", flow_step);
  Frames frames;
  const T* brightness;
  const T* from[2];
  T* to[2];
  FlowAction action;
};

template <class T>
struct FlowStepBack {
  PO_KERNEL("flow.cu", flow_step_back);
  Frames frames;
  const T* brightness;
  const T* flow[2];  // Before the step.
  const T* from[2];
  T* to[2];
  T* sums[3];  // Of -dIt, and unless they are null, of -dIx and -dIy.
  bool last;
};

template <class T>
struct FlowFrameGradient {
  PO_KERNEL("flow.cu", flow_frame_gradient);
  Frames frames;
  const T* sums[3];
  T* d_frame1;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
namespace po::cuda {

struct Pixel {
  i64 index, y, x, height, width;

  // The index of a neighbour, with replicated edges.
  PO_DEVICE i64 near(int dy, int dx) const {
    return index + (flow::clamped(y + dy, height) - y) * width + flow::clamped(x + dx, width) - x;
  }

  template <class T>
  PO_DEVICE T average(const T* array) const {
    if (!array) return 0;
    const auto sides = [&](int dy) { return array[near(dy, -1)] + array[near(dy, 1)]; };
    const auto whole = [&](int dy) { return sides(dy) + 2 * array[near(dy, 0)]; };
    return flow::average<T>(whole(-1), sides(0), whole(1));
  }
};

template <class Body>
PO_DEVICE void for_each_pixel(const Frames& frames, const Body& body) {
  for_each_index(frames.size, [&](i64 index) {
    i64 rest = index;
    const i64 x = peel(rest, frames.width), y = peel(rest, frames.height);
    body(index, Pixel{index, y, x, frames.height.value, frames.width.value});
  });
}

template <class T>
PO_DEVICE flow::Brightness<T> brightness_at(const T* b, i64 size) {
  return {b[0], b[size], b[2 * size], b[3 * size]};
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    flow_brightness(const __grid_constant__ FlowBrightness<T> a) {
  for_each_pixel(a.frames, [&](i64 i, const Pixel& pixel) {
    const T ix = flow::slope<T>([&](int o) { return a.frame1[pixel.near(0, o)]; });
    const T iy = flow::slope<T>([&](int o) { return a.frame1[pixel.near(o, 0)]; });
    const i64 size = a.frames.size;
    a.brightness[i] = ix, a.brightness[size + i] = iy;
    a.brightness[2 * size + i] = a.frame1[i] - a.frame0[i];
    a.brightness[3 * size + i] = 1 / (ix * ix + iy * iy + a.weight);
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads) flow_step(const __grid_constant__ FlowStep<T> a) {
  for_each_pixel(a.frames, [&](i64 i, const Pixel& pixel) {
    const auto given = [&](const T* array) {
      return array && a.action == FlowAction::kCopy ? array[i] : pixel.average(array);
    };
    flow::Corrected<T> next{given(a.from[0]), given(a.from[1]), 0};
    if (a.action == FlowAction::kStep)
      next = flow::correct(brightness_at(a.brightness + i, a.frames.size), next.u, next.v);
    if (a.to[0]) a.to[0][i] = next.u;
    if (a.to[1]) a.to[1][i] = next.v;
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    flow_step_back(const __grid_constant__ FlowStepBack<T> a) {
  for_each_pixel(a.frames, [&](i64 i, const Pixel& pixel) {
    const flow::Brightness<T> b = brightness_at(a.brightness + i, a.frames.size);
    // No average follows the very last correction.
    const auto given = [&](int k) { return a.last ? a.from[k][i] : pixel.average(a.from[k]); };
    const auto back = flow::correct<T>({b.ix, b.iy, 0, b.inverse}, given(0), given(1));
    a.to[0][i] = back.u, a.to[1][i] = back.v;
    const auto add = [&](T* sum, T term) { sum[i] = a.last ? term : sum[i] + term; };
    add(a.sums[0], back.t);
    if (!a.sums[1]) return;
    const auto then = flow::correct(b, pixel.average(a.flow[0]), pixel.average(a.flow[1]));
    add(a.sums[1], then.t * back.u + back.t * then.u);
    add(a.sums[2], then.t * back.v + back.t * then.v);
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    flow_frame_gradient(const __grid_constant__ FlowFrameGradient<T> a) {
  for_each_pixel(a.frames, [&](i64 i, const Pixel& p) {
    a.d_frame1[i] = -a.sums[0][i] - flow::slope_adjoint(a.sums[1] + i - p.x, 1, p.x, p.width) -
                    flow::slope_adjoint(a.sums[2] + i - p.y * p.width, p.width, p.y, p.height);
  });
}

}  // namespace po::cuda

#else
#include "common_src/python.h"

namespace po::cuda {
namespace {

template <class T>
class Solver {
 public:
  Solver(Session& session, const po_call& call)
      : session_(session), iterations_(flow::Params(call).iterations) {
    const Shape shape = call.inputs[0];
    frames_ = {shape.elements(), divisor<i64>(shape[shape.rank() - 2]),
               divisor<i64>(shape[shape.rank() - 1])};
    const double alpha = flow::Params(call).alpha;
    if (flow::Params(call).has_initial) {
      initial_ = {session.input<T>(flow::kInitialU), session.input<T>(flow::kInitialV)};
    }
    brightness_ = planes(4);
    start(FlowBrightness<T>{frames_, session.input<T>(0), session.input<T>(1), brightness_,
                            T(alpha * alpha)});
  }

  void solve() {
    const Pair result{session_.output<T>(0), session_.output<T>(1)};
    if (iterations_ == 0) return advance(initial_, result, FlowAction::kCopy);
    const Pair spare = pair_at(planes(2), 0);
    Source from = initial_;
    for (i64 left = iterations_; left > 0; --left) {
      const Pair to = left % 2 ? result : spare;
      advance(from, to);
      from = to;
    }
  }

  void differentiate(const po_call& call) {
    const auto wanted =
        flow::wanted_gradients<T>(call, [&](int i) { return session_.output<T>(i); });
    T *const d_frame0 = wanted[flow::kFrame0], *const d_frame1 = wanted[flow::kFrame1];
    Source upstream{session_.input<T>(call.n_inputs - 2), session_.input<T>(call.n_inputs - 1)};
    if (iterations_ == 0) {
      advance({}, {d_frame0, d_frame1}, FlowAction::kCopy);
    } else {
      run_backwards(upstream, d_frame0 ? d_frame0 : planes(1), d_frame1);
    }
    const Pair d_initial{wanted[flow::kInitialU], wanted[flow::kInitialV]};
    if (d_initial.u || d_initial.v)
      advance(upstream, d_initial, iterations_ ? FlowAction::kAverage : FlowAction::kCopy);
  }

 private:
  struct Source {
    const T *u, *v;
  };
  struct Pair {
    operator Source() const { return {u, v}; }

    T *u, *v;
  };

  // Takes `upstream` back to the starting flow, and gives the frames their gradients.
  void run_backwards(Source& upstream, T* d_frame0, T* d_frame1) {
    const Pair slopes = d_frame1 ? pair_at(planes(2), 0) : Pair{};
    T* const adjoints = planes(4);
    const auto retreat = [&](i64 step, Source flow) {
      const Pair to = pair_at(adjoints, step % 2);
      start(FlowStepBack<T>{frames_,
                            brightness_,
                            {flow.u, flow.v},
                            {upstream.u, upstream.v},
                            {to.u, to.v},
                            {d_frame0, slopes.u, slopes.v},
                            step == iterations_ - 1});
      upstream = to;
    };
    if (!d_frame1) {
      // The flow is linear in frame0, so that gradient does not need it.
      for (i64 step = iterations_ - 1; step >= 0; --step) retreat(step, {});
      return;
    }
    const flow::Reversal reversal(iterations_);
    T* const flows = planes(2 * (reversal.slots() - 1));
    const auto flow = [&](i64 slot) -> Source {
      return slot ? pair_at(flows, slot - 1) : initial_;
    };
    reversal.run([&](i64 before, i64 after) { advance(flow(before), pair_at(flows, after - 1)); },
                 [&](i64 step, i64 slot) { retreat(step, flow(slot)); });
    start(FlowFrameGradient<T>{frames_, {d_frame0, slopes.u, slopes.v}, d_frame1});
  }

  T* planes(i64 count) { return session_.workspace<T>(checked_product(count, frames_.size)); }
  Pair pair_at(T* data, i64 index) const {
    return {data + 2 * index * frames_.size, data + (2 * index + 1) * frames_.size};
  }
  template <class Arguments>
  void start(const Arguments& arguments) {
    check_interrupt();
    launch(session_, blocks_for(frames_.size), arguments);
  }
  void advance(Source from, Pair to, FlowAction action = FlowAction::kStep) {
    start(FlowStep<T>{frames_, brightness_, {from.u, from.v}, {to.u, to.v}, action});
  }

  Session& session_;
  const i64 iterations_;
  Frames frames_;
  T* brightness_;
  Source initial_{};
};

template <bool kGradient>
void run_flow(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    Solver<decltype(zero)> solver(session, call);
    kGradient ? solver.differentiate(call) : solver.solve();
  });
}

const Launcher launchers[] = {{"horn_schunck", run_flow<false>},
                              {"horn_schunck_grad", run_flow<true>}};

}  // namespace
}  // namespace po::cuda
#endif
