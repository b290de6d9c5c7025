// Dropout: one pass, which makes a group's random words in registers just before it uses them.
#include "common_src/ops/dropout.h"

#include "cpu_src/operation.h"

namespace po::dropout {
namespace {

using Words = Vec<unsigned>;

PO_INLINE void draw(const int* key, i64 group, unsigned* words) {
  constexpr int N = 4, lanes = kLanes<unsigned>;
  for (int i = 0; i < kBlocks; i += N * lanes) {
    const i64 block = group * kBlocks + i;
    Words first[N], second[N];
    PO_EACH(n) {
      first[n] = lane_numbers<unsigned>() + unsigned(block + n * lanes);
      second[n] = splat(unsigned(block >> 32));
    }
    threefry(key, first, second);
    PO_EACH(n) {
      store(words + i + n * lanes, first[n]), store(words + kBlocks + i + n * lanes, second[n]);
    }
  }
}

template <class T>
void run(const po_call& call) {
  constexpr i64 kStretch = 64 * kGroup;
  const Contiguous<T> input(call, 0), rate(call, 1);
  const Contiguous<int> given_key(call, 2);
  const i64 size = Shape(call.inputs[0]).elements();
  parallel_for(ceil_div(size, kStretch), threads_for(1.5 * size), [&](i64 task, int) {
    const Rule<T> rule(*rate.get());
    const int key[] = {given_key.get()[0], given_key.get()[1]};
    const Range own = piece(task, kStretch, size);
    alignas(kCacheLine) unsigned words[kGroup];
    for (i64 first = own.begin; first < own.end; first += kGroup) {
      const T* const x = input.get() + first;
      T* const y = output_data<T>(call, 0) + first;
      draw(key, first / kGroup, words);
      for_each_vector<T>(std::min<i64>(own.end - first, kGroup), [&](i64 i, auto count) {
        typename VectorOf<int, kLanes<T>>::type bits;
        std::memcpy(&bits, words + i, sizeof bits);
        const auto survives =
            __builtin_convertvector(bits & rule.kLowBits, Vec<Int<T>>) > Int<T>{rule.limit};
        store(y + i, survives ? load(x + i, count) * rule.scale : Vec<T>{}, count);
      });
    }
  });
}

const CpuKernel kernel("dropout", [](const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) { run<decltype(zero)>(call); });
});

}  // namespace
}  // namespace po::dropout
