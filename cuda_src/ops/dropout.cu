// Dropout: a thread for each random block, which serves two elements.
#include "common_src/ops/dropout.h"
#include "cuda_src/operation.h"

namespace po::cuda {

template <class T>
struct Dropout {
  PO_KERNEL("dropout.cu", apply_dropout);
  const T *x, *rate;
  const int* key;
  T* y;
  i64 size, blocks;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
namespace po::cuda {

template <class T>
__global__ void __launch_bounds__(kThreads) apply_dropout(const __grid_constant__ Dropout<T> a) {
  using dropout::kBlocks;
  const dropout::Rule<T> rule(*a.rate);
  const auto apply = [&](i64 i, unsigned word) {
    if (i < a.size) a.y[i] = int(word & rule.kLowBits) > rule.limit ? a.x[i] * rule.scale : 0;
  };
  for_each_index(a.blocks, [&](i64 block) {
    unsigned first[] = {unsigned(block)}, second[] = {unsigned(block >> 32)};
    dropout::threefry(a.key, first, second);
    const i64 i = block / kBlocks * dropout::kGroup + block % kBlocks;
    apply(i, first[0]), apply(i + kBlocks, second[0]);
  });
}

}  // namespace po::cuda

#else
namespace po::cuda {
namespace {

const Launcher launcher("dropout", [](Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const i64 size = Shape(call.inputs[0]).elements();
    const i64 blocks = ceil_div(size, dropout::kGroup) * dropout::kBlocks;
    launch(session, blocks_for(blocks),
           Dropout<T>{session.input<T>(0), session.input<T>(1), session.input<int>(2),
                      session.output<T>(0), size, blocks});
  });
});

}  // namespace
}  // namespace po::cuda
#endif
