// An optimiser's step: a thread for each element of a parameter and of its state.
#include "common_src/ops/optim.h"
#include "cuda_src/operation.h"

namespace po::cuda {

template <class T>
struct OptimiserStep {
  PO_KERNEL("optim.cu", optimiser_step);
  const double* settings;
  i64 settings_length;
  const i64* step;  // Adam's count, this step included.
  const T* gradient;
  const T* from[4];  // The parameter and its slots.
  T* to[4];
  i64 size;
  optim::Rule rule;
  int slots;
};

// A launch of its own advances the count, as blocks could not both read and overwrite it.
template <class T>
struct CopyAndAdd {
  PO_KERNEL("optim.cu", copy_and_add);
  const T* from;
  T* to;
  int size, increment;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
namespace po::cuda {

template <class T>
__global__ void __launch_bounds__(kThreads)
    optimiser_step(const __grid_constant__ OptimiserStep<T> a) {
  // By one thread, since most cards are slow at float64.
  __shared__ optim::Coefficients<T> c;
  if (threadIdx.x == 0)
    c = optim::coefficients<T>(a.settings, a.settings_length, a.step ? *a.step : 0);
  __syncthreads();
  for_each_index(a.size, [&](i64 i) {
    T values[1 + optim::kMostSlots];
#pragma unroll
    for (int s = 0; s <= optim::kMostSlots; ++s) values[s] = s <= a.slots ? a.from[s][i] : 0;
    optim::update(a.rule, a.slots, c, a.gradient[i], values, [](T v) { return sqrt(v); });
#pragma unroll
    for (int s = 0; s <= optim::kMostSlots; ++s) {
      if (s <= a.slots) a.to[s][i] = s ? optim::without_subnormals<T>(values[s]) : values[s];
    }
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads) copy_and_add(const __grid_constant__ CopyAndAdd<T> a) {
  for_each_index(a.size, [&](int i) { a.to[i] = a.from[i] + a.increment; });
}

}  // namespace po::cuda

#else
namespace po::cuda {
namespace {

void pass_settings(Session& session, const po_call& call) {
  launch(session, 1,
         CopyAndAdd<double>{session.input<double>(0), session.output<double>(0),
                            int(call.inputs[0].shape[0]), 0});
}

void step(Session& session, const po_call& call) {
  const optim::Params params(call);
  const int arrays = 1 + params.slots;
  i64* count = arrays < call.n_outputs ? session.output<i64>(arrays) : nullptr;
  if (count) launch(session, 1, CopyAndAdd<i64>{session.input<i64>(2 + arrays), count, 1, 1});
  with_float_type(call.inputs[1], [&](auto zero) {
    using T = decltype(zero);
    const i64 size = Shape(call.inputs[1]).elements();
    OptimiserStep<T> a{session.input<double>(0),
                       call.inputs[0].shape[0],
                       count,
                       session.input<T>(1),
                       {},
                       {},
                       size,
                       params.rule,
                       params.slots};
    for (int s = 0; s < arrays; ++s)
      a.from[s] = session.input<T>(2 + s), a.to[s] = session.output<T>(s);
    launch(session, blocks_for(size), a);
  });
}

const Launcher launchers[] = {{"check_gradients", pass_settings}, {"optimiser_step", step}};

}  // namespace
}  // namespace po::cuda
#endif
