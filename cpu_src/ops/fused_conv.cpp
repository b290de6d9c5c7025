// The methods that finish whole rows of channels at a time apply the sum and the activation while
// those are in the cache. After the others, one pass applies both.
#include "common_src/ops/fused_conv.h"

#include "cpu_src/operation.h"
#include "cpu_src/ops/conv/algorithm.h"
#include "cpu_src/ops/matmul/epilogue.h"

namespace po::conv {
namespace {

template <class T>
void run(const po_call& call) {
  const Fusion fusion(call);
  const Problem problem = problem_of(Params(call), call.inputs[0], call.inputs[1], false);
  const Contiguous<T> added(call, fusion.layer.n_inputs);
  gemm::Epilogue<T> epilogue{output_data<T>(call, 0), problem.groups * problem.out_channels};
  epilogue.added = added.get(), epilogue.activation = fusion.activation;
  if (problem.channels_last && problem.groups * problem.in_channels > 0) {
    if (const auto forward = choose<T>(problem, Direction::kForward).algorithm.forward_and_finish) {
      const Contiguous<T> x(call.inputs[0]), w(call.inputs[1]), bias(fusion.layer, 2);
      epilogue.bias = bias.get();
      return forward(problem, x.get(), w.get(), epilogue);
    }
  }
  run_forward(fusion.layer);
  // Without a bias any row will do, and a plane fills vectors even where channels are few.
  if (!problem.channels_last) epilogue.row = volume(problem.window, &WindowAxis::out);
  epilogue.finish_rows(epilogue.result, Shape(call.outputs[0]).elements() / epilogue.row);
}

const CpuKernel kernel("fused_conv", [](const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) { run<decltype(zero)>(call); });
});

}  // namespace
}  // namespace po::conv
