// Horn-Schunck optical flow and its gradient; common_src/ops/flow.h has the mathematics. Each step
// is one launch, with a thread for each pixel, or in float32 for four where rows are whole packs.
#include "common_src/ops/flow.h"
#include "cuda_src/operation.h"

namespace po::cuda {

struct Frames {
  i64 size;  // Of all the images.
  Divisor<i64> height, width;
  bool packs;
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
#include "cuda_src/device/unroll.cuh"

namespace po::cuda {

// N neighbours in a row. Past the last ones, a thread repeats them and stores nothing.
template <class T, int N>
struct Pixels {
  static constexpr int kCount = N;
  using Values = Pack<T, N>;

  PO_DEVICE Values load(const T* array) const { return load_pack<N>(array + index); }
  PO_DEVICE void store(T* array, const Values& values) const {
    if (real) store_pack(array + index, values);
  }

  // The offsets of neighbours, with replicated edges.
  PO_DEVICE i64 down(int dy) const { return (flow::clamped(y + dy, height) - y) * width; }
  PO_DEVICE int across(int dx) const { return flow::clamped(x + dx, width) - x; }

  // The whole warp must call this.
  PO_DEVICE Values average(const T* array) const {
    if (!array) return {};
    const T *const own = array + index, *const above = y > 0 ? own - width : own;
    const T* const below = y + 1 < height ? own + width : own;
    // What a column adds to the average of a pixel beside it.
    const auto beside = [](T up, T middle, T down) { return fma(T(2), middle, up + down); };
    const auto column = [&](int dx) { return beside(above[dx], own[dx], below[dx]); };
    const Values up = load_pack<N>(above), middle = load_pack<N>(own), down = load_pack<N>(below);
    T columns[N + 2];
    PO_EACH(l, N) columns[l + 1] = beside(up.at[l], middle.at[l], down.at[l]);
    const int lane = threadIdx.x % kWarp;
    if constexpr (N > 1) {
      columns[0] = __shfl_up_sync(kAllLanes, columns[N], 1);
      columns[N + 1] = __shfl_down_sync(kAllLanes, columns[1], 1);
    }
    if (x == 0) {
      columns[0] = columns[1];
    } else if (N == 1 || lane == 0) {
      columns[0] = column(-1);
    }
    if (x + N == width) {
      columns[N + 1] = columns[N];
    } else if (N == 1 || lane == kWarp - 1) {
      columns[N + 1] = column(N);
    }
    Values result;
    PO_EACH(l, N) {
      result.at[l] = flow::average<T>(columns[l], up.at[l] + down.at[l], columns[l + 2]);
    }
    return result;
  }

  i64 index, y, x, height, width;
  bool real;
};

template <class T, int N, class Body>
PO_DEVICE void for_each_run(const Frames& frames, const Body& body) {
  const i64 runs = frames.size / N;
  for_each_index(N > 1 ? (runs + kWarp - 1) & -kWarp : runs, [&](i64 run) {
    const i64 index = lesser(run, runs - 1) * N;
    i64 rest = index;
    const i64 x = peel(rest, frames.width), y = peel(rest, frames.height);
    body(Pixels<T, N>{index, y, x, frames.height.value, frames.width.value, run < runs});
  });
}

template <class T, class Body>
PO_DEVICE void for_each_pixels(const Frames& frames, const Body& body) {
  if constexpr (kSame<T, float>) {
    if (frames.packs) return for_each_run<T, kPack<T>>(frames, body);
  }
  for_each_run<T, 1>(frames, body);
}

template <class Values>
struct Brightnesses {
  template <class Own, class T>
  PO_DEVICE Brightnesses(const Own& pixels, const T* from, i64 size) {
    PO_EACH(k, 4) of[k] = pixels.load(from + k * size);
  }

  template <class T>
  PO_DEVICE flow::Brightness<T> at(int l) const {
    return {of[0].at[l], of[1].at[l], of[2].at[l], of[3].at[l]};
  }

  Values of[4];
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    flow_brightness(const __grid_constant__ FlowBrightness<T> a) {
  for_each_pixels<T>(a.frames, [&](auto pixels) {
    constexpr int N = decltype(pixels)::kCount;
    Pack<T, N> rows[5], ix, iy, it = pixels.load(a.frame0), inverse;
    PO_EACH(k, 5) rows[k] = pixels.load(a.frame1 + pixels.down(k - 2));
    T row[N + 4];
    PO_EACH(l, N) row[l + 2] = rows[2].at[l];
    PO_EACH(k, 2) {
      row[1 - k] = a.frame1[pixels.index + pixels.across(-1 - k)];
      row[N + 2 + k] = a.frame1[pixels.index + pixels.across(N + k)];
    }
    PO_EACH(l, N) {
      ix.at[l] = flow::slope<T>([&](int o) { return row[l + 2 + o]; });
      iy.at[l] = flow::slope<T>([&](int o) { return rows[2 + o].at[l]; });
      it.at[l] = row[l + 2] - it.at[l];
      inverse.at[l] = 1 / (ix.at[l] * ix.at[l] + iy.at[l] * iy.at[l] + a.weight);
    }
    const i64 size = a.frames.size;
    pixels.store(a.brightness, ix), pixels.store(a.brightness + size, iy);
    pixels.store(a.brightness + 2 * size, it), pixels.store(a.brightness + 3 * size, inverse);
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 3) flow_step(const __grid_constant__ FlowStep<T> a) {
  for_each_pixels<T>(a.frames, [&](auto pixels) {
    const auto given = [&](const T* array) {
      return array && a.action == FlowAction::kCopy ? pixels.load(array) : pixels.average(array);
    };
    auto u = given(a.from[0]), v = given(a.from[1]);
    if (a.action == FlowAction::kStep) {
      const Brightnesses<decltype(u)> b(pixels, a.brightness, a.frames.size);
      PO_EACH(l, decltype(pixels)::kCount) {
        const auto next = flow::correct(b.template at<T>(l), u.at[l], v.at[l]);
        u.at[l] = next.u, v.at[l] = next.v;
      }
    }
    if (a.to[0]) pixels.store(a.to[0], u);
    if (a.to[1]) pixels.store(a.to[1], v);
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    flow_step_back(const __grid_constant__ FlowStepBack<T> a) {
  for_each_pixels<T>(a.frames, [&](auto pixels) {
    constexpr int N = decltype(pixels)::kCount;
    using Values = Pack<T, N>;
    const Brightnesses<Values> b(pixels, a.brightness, a.frames.size);
    // No average follows the very last correction.
    const auto given = [&](const T* from) {
      return a.last ? pixels.load(from) : pixels.average(from);
    };
    const auto add = [&](T* sum, Values terms) {
      if (!a.last && pixels.real) {
        const Values old = pixels.load(sum);
        PO_EACH(l, N) terms.at[l] += old.at[l];
      }
      pixels.store(sum, terms);
    };
    Values p = given(a.from[0]), q = given(a.from[1]), s;
    Values u = pixels.average(a.flow[0]), v = pixels.average(a.flow[1]);
    PO_EACH(l, N) {
      const flow::Brightness<T> own = b.template at<T>(l);
      const auto back = flow::correct<T>({own.ix, own.iy, 0, own.inverse}, p.at[l], q.at[l]);
      const auto then = flow::correct(own, u.at[l], v.at[l]);
      p.at[l] = back.u, q.at[l] = back.v, s.at[l] = back.t;
      u.at[l] = then.t * back.u + back.t * then.u, v.at[l] = then.t * back.v + back.t * then.v;
    }
    pixels.store(a.to[0], p), pixels.store(a.to[1], q);
    add(a.sums[0], s);
    if (a.sums[1]) add(a.sums[1], u), add(a.sums[2], v);
  });
}

// As flow::slope_adjoint, where `at(offset)` gives the neighbours, and 0 beyond the line. An end
// also gets the taps that were clamped to it.
template <class T, class At>
PO_DEVICE T adjoint_of_slope(const At& at, bool is_first, bool is_last) {
  const T ends = (is_first ? at(1) - 7 * at(0) : 0) + (is_last ? 7 * at(0) - at(-1) : 0);
  return ends * T(1.0 / 12) - flow::slope<T>(at);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    flow_frame_gradient(const __grid_constant__ FlowFrameGradient<T> a) {
  for_each_pixels<T>(a.frames, [&](auto p) {
    constexpr int N = decltype(p)::kCount;
    Pack<T, N> rows[5] = {}, own = p.load(a.sums[1]), result = p.load(a.sums[0]);
    PO_EACH(k, 5) {
      if (p.y + k >= 2 && p.y + k - 2 < p.height) rows[k] = p.load(a.sums[2] + (k - 2) * p.width);
    }
    T row[N + 4] = {};
    PO_EACH(l, N) row[l + 2] = own.at[l];
    PO_EACH(k, 2) {
      if (p.x > k) row[1 - k] = a.sums[1][p.index - 1 - k];
      if (p.x + N + k < p.width) row[N + 2 + k] = a.sums[1][p.index + N + k];
    }
    PO_EACH(l, N) {
      const auto across = [&](int o) { return row[l + 2 + o]; };
      const auto down = [&](int o) { return rows[2 + o].at[l]; };
      result.at[l] = -result.at[l] -
                     adjoint_of_slope<T>(across, p.x + l == 0, p.x + l + 1 == p.width) -
                     adjoint_of_slope<T>(down, p.y == 0, p.y + 1 == p.height);
    }
    p.store(a.d_frame1, result);
  });
}

}  // namespace po::cuda

#else
#include "common_src/python.h"
#include "cuda_src/host/aligned.h"

namespace po::cuda {
namespace {

template <class T>
class Solver {
 public:
  Solver(Session& session, const po_call& call)
      : session_(session), iterations_(flow::Params(call).iterations) {
    const Shape shape = call.inputs[0];
    frames_ = {shape.elements(), divisor<i64>(shape[shape.rank() - 2]),
               divisor<i64>(shape[shape.rank() - 1]),
               kSame<T, float> && shape[shape.rank() - 1] % kPack<T> == 0};
    const double alpha = flow::Params(call).alpha;
    if (flow::Params(call).has_initial) {
      initial_ = {input(flow::kInitialU), input(flow::kInitialV)};
    }
    brightness_ = planes(4);
    start(FlowBrightness<T>{frames_, input(0), input(1), brightness_, T(alpha * alpha)});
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
    Source upstream{input(call.n_inputs - 2), input(call.n_inputs - 1)};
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

  const T* input(int index) {
    const T* const data = session_.input<T>(index);
    return frames_.packs ? aligned_or_copied<kPack<T>>(session_, data, frames_.size) : data;
  }
  T* planes(i64 count) { return session_.workspace<T>(checked_product(count, frames_.size)); }
  Pair pair_at(T* data, i64 index) const {
    return {data + 2 * index * frames_.size, data + (2 * index + 1) * frames_.size};
  }
  template <class Arguments>
  void start(const Arguments& arguments) {
    check_interrupt();
    launch(session_, blocks_for(frames_.size / (frames_.packs ? kPack<T> : 1)), arguments);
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
