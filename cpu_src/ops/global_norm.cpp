// The norm of several arrays: a task for each stretch.
#include "common_src/ops/global_norm.h"

#include "cpu_src/operation.h"

namespace po::global_norm {
namespace {

template <class T>
T sum_of_squares(Stretch<T> stretch, T scale) {
  Vec<T> sums[kStrip] = {};
  for_each_strip<T>(stretch.size, [&](i64 i, auto vectors, auto count) {
    constexpr int N = vectors;
    // Across page boundaries, where the hardware's prefetcher stops.
    prefetch_strip<N>(stretch.data + i + 2048 / sizeof(T));
    PO_EACH(v) {
      const Vec<T> value = scale * load_strip<N>(stretch.data + i, v, count);
      sums[v] += value * value;
    }
  });
  return sum_lanes<T>((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

template <class T>
void run(const po_call& call) {
  Contiguous<T> arrays[kMostArrays];
  Stretches<T> stretches;
  for (int i = 1; i < call.n_inputs; ++i) {
    arrays[i - 1] = Contiguous<T>(call, i);
    stretches.add(arrays[i - 1].get(), Shape(call.inputs[i]).elements());
  }
  std::vector<double> norms(stretches.count);
  parallel_for(stretches.count, threads_for(0.25 * kStretch * stretches.count), [&](i64 s, int) {
    norms[s] = norm_from<T>([&](T scale) { return sum_of_squares(stretches[s], scale); });
  });
  double norm = *Contiguous<double>(call, 0).get();
  for (const double part : norms) norm = joined(norm, part);
  *output_data<double>(call, 0) = norm;
}

const CpuKernel kernel("global_norm", [](const po_call& call) {
  with_float_type(call.inputs[1], [&](auto zero) { run<decltype(zero)>(call); });
});

}  // namespace
}  // namespace po::global_norm
