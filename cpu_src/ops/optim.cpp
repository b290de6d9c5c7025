// An optimiser's step: one pass over a parameter, its gradient and its state.
#include "common_src/ops/optim.h"

#include "cpu_src/operation.h"
#include "cpu_src/simd/vector.h"

namespace po::optim {
namespace {

Rule rule_of(const po_call& call) { return static_cast<Rule>(call.integers[0]); }
int slots_of(const po_call& call) { return call.n_outputs - 1 - (rule_of(call) == Rule::kAdam); }

void require_settings(const po_tensor& settings) {
  require_like(settings, "the settings", kDtype<double>, {kSettings});
}

// Inputs: the settings, the first parameter's number, and then pairs of an array with a
// parameter's shape and its gradient.
void infer_check(const po_call& call) {
  require_settings(call.inputs[0]);
  require_type(call.inputs[1], "the parameter's number", kDtype<i64>, 0);
  const i64* first = static_cast<const i64*>(call.inputs[1].data);
  for (i64 i = 2; i + 1 < call.n_inputs; i += 2) {
    const std::string name =
        first ? "the gradient of params[" + to_text(*first + i / 2 - 1) + "]" : "a gradient";
    require_like(call.inputs[i + 1], name.c_str(), call.inputs[i].dtype, call.inputs[i]);
  }
  set_output(call, 0, kDtype<double>, {kSettings});
}

void pass_settings(const po_call& call) {
  std::copy_n(Contiguous<double>(call, 0).get(), kSettings, output_data<double>(call, 0));
}

// Inputs: the settings, the gradient, and then what the outputs replace: the parameter, its
// slots, and Adam's count of steps.
void infer_step(const po_call& call) {
  require_settings(call.inputs[0]);
  const po_tensor& parameter = call.inputs[2];
  const int arrays = 1 + slots_of(call);
  Shape shape = require_like(call.inputs[1], "the gradient", parameter.dtype, parameter);
  for (int i = 1; i < arrays; ++i) {
    shape = require_like(call.inputs[2 + i], "the state", parameter.dtype, shape);
  }
  for (int i = 0; i < arrays; ++i) set_output(call, i, parameter.dtype, shape);
  if (arrays == call.n_outputs) return;
  require_type(call.inputs[2 + arrays], "the step", kDtype<i64>, 0);
  set_output(call, arrays, kDtype<i64>, {});
}

template <class T, Rule rule, int slots>
void step(const po_call& call) {
  i64 count = 0;
  if (rule == Rule::kAdam) {
    count = *output_data<i64>(call, 1 + slots) = *Contiguous<i64>(call, 3 + slots).get() + 1;
  }
  const Coefficients<T> c = coefficients<T>(Contiguous<double>(call, 0).get(), count);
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
    values[0] -= c.rate * direction(rule, slots, c, load(gradient + i, lanes), values + 1,
                                    [](Vec<T> v) { return square_root<T>(v); });
    PO_UNROLL for (int s = 1; s <= slots; ++s) values[s] = without_subnormals<T>(values[s]);
    PO_UNROLL for (int s = 0; s <= slots; ++s) store(to[s] + i, values[s], lanes);
  });
}

void run_step(const po_call& call) {
  with_float_type(call.inputs[1], [&](auto zero) {
#define PO_RUN_IF(rule, slots)                                \
  if (rule_of(call) == Rule::rule && slots_of(call) == slots) \
  return step<decltype(zero), Rule::rule, slots>(call)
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

const Registration kernels[] = {{"check_gradients", infer_check, pass_settings},
                                {"optimiser_step", infer_step, run_step}};

}  // namespace
}  // namespace po::optim
