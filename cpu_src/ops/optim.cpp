// An optimiser's step: one pass over a parameter, its gradient and its state.
#include "common_src/ops/optim.h"

#include "cpu_src/operation.h"
#include "cpu_src/simd/vector.h"

namespace po::optim {
namespace {

void pass_settings(const po_call& call) {
  std::copy_n(Contiguous<double>(call, 0).get(), call.inputs[0].shape[0],
              output_data<double>(call, 0));
}

template <class T, Rule rule, int slots>
void step(const po_call& call) {
  i64 count = 0;
  if (rule == Rule::kAdam) {
    count = *output_data<i64>(call, 1 + slots) = *Contiguous<i64>(call, 3 + slots).get() + 1;
  }
  const Coefficients<T> c =
      coefficients<T>(Contiguous<double>(call, 0).get(), call.inputs[0].shape[0], count);
  const Contiguous<T> gradients(call, 1);
  Contiguous<T> given[1 + slots];
  const T* from[1 + slots];
  T* to[1 + slots];
  for (int s = 0; s <= slots; ++s) {
    given[s] = Contiguous<T>(call, 2 + s);
    from[s] = given[s].get(), to[s] = output_data<T>(call, s);
  }
  const T* const gradient = gradients.get();
  map_vectors<T>(Shape(call.inputs[1]).elements(), 1 + slots, [=](i64 i, auto lanes) {
    // Across page boundaries, where the hardware's prefetcher stops.
    constexpr i64 kAhead = 1024 / sizeof(T);
    __builtin_prefetch(gradient + i + kAhead);
    PO_UNROLL for (int s = 0; s <= slots; ++s) __builtin_prefetch(from[s] + i + kAhead);
    Vec<T> values[1 + kMostSlots];
    PO_UNROLL for (int s = 0; s <= slots; ++s) values[s] = load(from[s] + i, lanes);
    update(rule, slots, c, load(gradient + i, lanes), values,
           [](Vec<T> v) { return square_root<T>(v); });
    PO_UNROLL for (int s = 1; s <= slots; ++s) values[s] = without_subnormals<T>(values[s]);
    PO_UNROLL for (int s = 0; s <= slots; ++s) store(to[s] + i, values[s], lanes);
  });
}

void run_step(const po_call& call) {
  const Params params(call);
  with_float_type(call.inputs[1], [&](auto zero) {
#define PO_RUN_IF(name, count)                            \
  if (params.rule == Rule::name && params.slots == count) \
  return step<decltype(zero), Rule::name, count>(call)
    PO_RUN_IF(kSgd, 0);
    PO_RUN_IF(kSgd, 1);
    PO_RUN_IF(kNesterov, 1);
    PO_RUN_IF(kAdagrad, 1);
    PO_RUN_IF(kAdadelta, 2);
    PO_RUN_IF(kRmsprop, 1);
    PO_RUN_IF(kRmsprop, 2);
    PO_RUN_IF(kCentredRmsprop, 2);
    PO_RUN_IF(kCentredRmsprop, 3);
    PO_RUN_IF(kAdam, 2);
    fail(PO_TYPE_ERROR, "the state has the wrong number of arrays");
  });
}

const CpuKernel kernels[] = {{"check_gradients", pass_settings}, {"optimiser_step", run_step}};

}  // namespace
}  // namespace po::optim
