// Dropout: a random block serves two elements, so a thread makes enough for two packs.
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
  bool aligned;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
#include "cuda_src/ops/elementwise.cuh"

namespace po::cuda {

template <class T>
__global__ void __launch_bounds__(kThreads) apply_dropout(const __grid_constant__ Dropout<T> a) {
  using dropout::kBlocks;
  const dropout::Rule<T> rule(*a.rate);
  const int key[] = {a.key[0], a.key[1]};
  const auto apply = [&](T x, unsigned word) -> T {
    return int(word & rule.kLowBits) > rule.limit ? x * rule.scale : 0;
  };
  for_each_pack<T>(a.blocks, true, [&](const PackAt<T>& blocks) {
    const Unsigned<i64> block = blocks.first,
                        i = block / kBlocks * dropout::kGroup + block % kBlocks;
    const PackAt<T> low(i, a.size, a.aligned), high(i + kBlocks, a.size, a.aligned);
    const auto low_x = low.load(a.x), high_x = high.load(a.x);
    Pack<unsigned, kPack<T>> first, second;
    PO_EACH(k, kPack<T>) first.at[k] = unsigned(block) + k, second.at[k] = block >> 32;
    dropout::threefry(key, first.at, second.at);
    low.store(a.y, map_pack(apply, low_x, first)), high.store(a.y, map_pack(apply, high_x, second));
  });
}

}  // namespace po::cuda

#else
#include "cuda_src/host/elementwise.h"

namespace po::cuda {
namespace {

const Launcher launcher("dropout", [](Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const i64 size = Shape(call.inputs[0]).elements();
    const i64 blocks = ceil_div(size, dropout::kGroup) * dropout::kBlocks;
    const T* const x = session.input<T>(0);
    T* const y = session.output<T>(0);
    launch(session, blocks_for_packs<T>(blocks),
           Dropout<T>{x, session.input<T>(1), session.input<int>(2), y, size, blocks,
                      are_aligned(x, y)});
  });
});

}  // namespace
}  // namespace po::cuda
#endif
