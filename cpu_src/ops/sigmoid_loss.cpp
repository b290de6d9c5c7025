// Sigmoid cross-entropy and its gradient: one pass over flat arrays.
#include "common_src/ops/sigmoid_loss.h"

#include "cpu_src/operation.h"
#include "cpu_src/simd/math.h"

namespace po::sigmoid_loss {
namespace {

template <class T>
void run(const po_call& call) {
  const Contiguous<T> logits(call, 0), targets(call, 1), upstream(call, 2);
  const T *const x = logits.get(), *const t = targets.get(), *const dy = upstream.get();
  T* const result = output_data<T>(call, 0);
  const auto exp = [](Vec<T> exponent) { return exp_of_negative<T>(exponent); };
  const auto log1p = [](Vec<T> odds) {
    // The second term puts back what rounding takes from the sum.
    const Vec<T> sum = 1 + odds;
    return log_of_normal<T>(sum) + (odds - (sum - 1)) / sum;
  };
  map_vectors<T>(Shape(call.inputs[0]).elements(), 3, [=](i64 i, auto count) {
    const Vec<T> own = load(x + i, count), target = load(t + i, count);
    store(result + i,
          dy ? load(dy + i, count) * slope(own, target, exp) : value(own, target, exp, log1p),
          count);
  });
}

const CpuKernel kernel("sigmoid_loss", [](const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) { run<decltype(zero)>(call); });
});

}  // namespace
}  // namespace po::sigmoid_loss
