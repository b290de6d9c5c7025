// Fills a dense float64 array with uniform draws. The input is the generator's key, two uint64.
#include "common_src/philox.h"
#include "cpu_src/operation.h"

namespace po::graph {
namespace {

const CpuKernel kernel("uniform", [](const po_call& call) {
  using Word = Philox::Word;
  constexpr i64 kStretch = 1 << 12;
  const Word* const key = static_cast<const Word*>(call.inputs[0].data);
  double* const draws = output_data<double>(call, 0);
  const i64 size = Shape(call.outputs[0]).elements();
  const auto high = [](Word a, Word b) {
    return Word(static_cast<unsigned __int128>(a) * b >> 64);
  };
  parallel_for(ceil_div(size, kStretch), threads_for(10.0 * size), [&](i64 task, int) {
    const Range own = piece(task, kStretch, size);
    for (i64 i = own.begin; i < own.end; i += 4) {
      const Philox block(key[0], key[1], i / 4, high);
      PO_UNROLL for (int k = 0; k < 4; ++k) {
        if (i + k < own.end) draws[i + k] = block.uniform(k);
      }
    }
  });
});

}  // namespace
}  // namespace po::graph
