// Softmax and cross-entropy: the rows that common_src/ops/softmax.h computes on.
//
// The data is (outer, classes, inner). A team of threads shares a row, and a block holds as many
// teams as fit. Neighbouring threads are in one team if rows are contiguous, else in different
// ones.
#include "common_src/ops/softmax.h"
#include "cuda_src/operation.h"

namespace po::cuda {

template <class T>
struct SoftmaxRows {
  PO_KERNEL("softmax.cu", softmax_rows);
  const T *first, *second, *upstream;
  const i64* labels;
  T *result, *loss;
  i64 rows, classes;
  Divisor<i64> inner;
  int team;  // A power of two.
  softmax::Formula formula;
  softmax::Labelling<T> labelling;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
namespace po::cuda {

template <class T>
struct TeamRow {
  using Real = T;
  using Value = T;

  const SoftmaxRows<T>& a;
  const softmax::Labelling<T>& labelling;
  T* scratch;
  int member, apart;  // This thread's number in its team, and the threads from one to the next.
  bool real;          // A team past the last row only takes part in the barriers.
  i64 row, origin, label;

  PO_DEVICE i64 offset(i64 c) const { return origin + c * a.inner.value; }
  PO_DEVICE T first(i64 c) const { return a.first[offset(c)]; }
  PO_DEVICE T second(i64 c) const { return a.second[offset(c)]; }
  PO_DEVICE T written(i64 c) const { return a.result[offset(c)]; }
  PO_DEVICE void write(i64 c, T value) const { a.result[offset(c)] = value; }
  // Labels that start on the device have not been validated. A bad one makes its row NaN.
  PO_DEVICE bool valid() const { return real && label >= 0 && label < a.classes; }
  PO_DEVICE T if_label(i64 c, T value) const {
    return !valid() ? not_a_number<T>() : c == label ? value : 0;
  }
  PO_DEVICE T at_label() const { return valid() ? first(label) : not_a_number<T>(); }
  PO_DEVICE T unless_ignored(T value) const { return labelling.ignores(label) ? 0 : value; }
  PO_DEVICE T upstream() const { return real ? a.upstream[row] : 0; }
  PO_DEVICE void write_loss(T value) const {
    if (real && member == 0) a.loss[row] = value;
  }
  static PO_DEVICE T exp(T x) { return ::exp(x); }
  static PO_DEVICE T log(T x) { return ::log(x); }

  template <class F>
  PO_DEVICE void each(const F& f) const {
#pragma unroll 2
    for (i64 c = real ? member : a.classes; c < a.classes; c += a.team) f(c);
  }

  template <class F, class Combine>
  PO_DEVICE T reduce(const F& f, T value, const Combine& combine) const {
    each([&](i64 c) { value = combine(value, f(c)); });
    if (a.team == 1) return value;
    scratch[threadIdx.x] = value;
    __syncthreads();
    for (int half = a.team / 2; half > 0; half /= 2) {
      if (member < half) {
        scratch[threadIdx.x] = value = combine(value, scratch[threadIdx.x + half * apart]);
      }
      __syncthreads();
    }
    value = scratch[threadIdx.x - member * apart];
    __syncthreads();
    return value;
  }

  template <class F>
  PO_DEVICE T sum(const F& f) const {
    return reduce(f, T(0), [](T p, T q) { return p + q; });
  }
  template <class F>
  PO_DEVICE T max(const F& f) const {
    return reduce(f, -infinity<T>(), [](T p, T q) { return greater(p, q); });
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    softmax_rows(const __grid_constant__ SoftmaxRows<T> a) {
  __shared__ T scratch[kThreads];
  const int teams = kThreads / a.team, apart = a.inner.value == 1 ? 1 : teams;
  const int member = threadIdx.x / apart % a.team;
  const int own = a.inner.value == 1 ? threadIdx.x / a.team : threadIdx.x % teams;
  for (i64 first = i64(blockIdx.x) * teams; first < a.rows; first += i64(gridDim.x) * teams) {
    const i64 row = first + own;
    const bool real = row < a.rows;
    i64 outer = row;
    const i64 inner = peel(outer, a.inner), origin = outer * a.classes * a.inner.value + inner;
    const i64 label = real && a.labels ? a.labels[row] : 0;
    softmax::compute(a.formula,
                     TeamRow<T>{a, a.labelling, scratch, member, apart, real, row, origin, label});
  }
}

}  // namespace po::cuda

#else
namespace po::cuda {
namespace {

// A team grows until its threads have about this many elements each. Where rows are not
// contiguous, a larger team means shorter stretches of memory for a warp, so it grows later.
constexpr i64 kElementsAlong = 4, kElementsAcross = 64;

const Launcher launcher("softmax", [](Session& session, const po_call& call) {
  const softmax::Params params(call);
  const softmax::Formula formula = params.formula;
  const po_tensor& x = call.inputs[0];
  const ChannelView view = params.view(x);
  const i64 outer = view.outer, classes = view.channels, inner = view.inner;
  int team = 1;
  while (team < kThreads && team * (inner == 1 ? kElementsAlong : kElementsAcross) < classes) {
    team *= 2;
  }
  with_float_type(x, [&](auto zero) {
    using T = decltype(zero);
    T* const result = session.output<T>(0);
    T* const loss = call.n_outputs > 1 ? session.output<T>(1) : result;
    launch(
        session, blocks_for(outer * inner * team),
        SoftmaxRows<T>{session.input<T>(0), has_second(formula) ? session.input<T>(1) : nullptr,
                       session.input<T>(2), has_labels(formula) ? session.input<i64>(1) : nullptr,
                       result, loss, outer * inner, classes, divisor<i64>(inner), team, formula,
                       params.labelling<T>(classes)});
  });
});

}  // namespace
}  // namespace po::cuda
#endif
