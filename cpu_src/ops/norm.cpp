// The norms' entry points. The work is in norm/slabs.cpp and norm/rows.cpp.
#include "cpu_src/ops/norm/rows.h"
#include "cpu_src/ops/norm/slabs.h"

namespace po::norm {
namespace {

class Arrays {
 public:
  explicit Arrays(const po_call& call) : call_(call) {}

  template <class T>
  const T* input(int index) {
    if (index >= call_.n_inputs) return nullptr;
    return static_cast<const T*>(in_c_order(call_.inputs[index], copies_[index]));
  }

  template <class T>
  T* output(int index) {
    return output_data<T>(call_, index);
  }

 private:
  const po_call& call_;
  Buffer<char> copies_[8];
};

template <class T>
void run_on_nothing(const Problem<T>& p) {
  for (T* statistic : {p.mean, p.variance, p.remainder}) {
    if (p.measures) std::fill_n(statistic, p.view.sets(), T{});
  }
  for (T* gradient : {p.dweight, p.dbias}) {
    if (gradient) std::fill_n(gradient, p.view.stacks * p.view.channels, T{});
  }
}

template <Pass kPass>
void run(const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    Arrays arrays(call);
    const auto p = problem_of<decltype(zero)>(kPass, call, arrays);
    if (p.view.elements() == 0) return run_on_nothing(p);
    if (kPass == Pass::kGradient) return suits_rows(p.view) ? rows_backward(p) : slabs_backward(p);
    suits_rows(p.view) ? rows_forward(p) : slabs_forward(p);
  });
}

void run_running_averages(const po_call& call) {
  const RunningWeights weights = running_weights(call);
  const i64 size = Shape(call.outputs[0]).elements();
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    for (int k : {0, 1}) {
      const Contiguous<T> old(call, k), batch(call, 2 + k);
      const double share = k ? weights.variance : weights.mean;
      T* const result = output_data<T>(call, k);
      for (i64 c = 0; c < size; ++c)
        result[c] = weights.old * old.get()[c] + share * batch.get()[c];
    }
  });
}

const CpuKernel kernels[] = {{"moments", run<Pass::kMoments>},
                             {"normalize", run<Pass::kApply>},
                             {"measure_and_normalize", run<Pass::kBoth>},
                             {"normalize_grad", run<Pass::kGradient>},
                             {"running_averages", run_running_averages}};

}  // namespace
}  // namespace po::norm
