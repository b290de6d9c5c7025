// The norm of several arrays: a block for each stretch, and then one warp that joins their norms.
#include "common_src/ops/global_norm.h"
#include "cuda_src/operation.h"

namespace po::cuda {

template <class T>
struct StretchNorms {
  PO_KERNEL("global_norm.cu", stretch_norms);
  global_norm::Stretches<T> stretches;
  double* norms;
};

struct JoinNorms {
  PO_KERNEL("global_norm.cu", join_norms);
  const double *so_far, *norms;
  i64 count;
  double* result;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
#include "cuda_src/ops/elementwise.cuh"

namespace po::cuda {

template <class T>
__global__ void __launch_bounds__(kThreads)
    stretch_norms(const __grid_constant__ StretchNorms<T> a) {
  constexpr int kStep = kThreads * kPack<T>;
  __shared__ T scratch[kThreads], total;
  for (i64 s = blockIdx.x; s < a.stretches.count; s += gridDim.x) {
    const global_norm::Stretch<T> stretch = a.stretches[s];
    const int packed = reinterpret_cast<Unsigned<i64>>(stretch.data) % 16 ? 0 : stretch.size;
    const double norm = global_norm::norm_from<T>([&](T scale) {
      T sum = 0;
      const auto add = [&](const Pack<T, kPack<T>>& values) {
        PO_EACH(k, kPack<T>) sum += (scale * values.at[k]) * (scale * values.at[k]);
      };
      // The first loop has several loads in flight. The second adds in the same order.
      int i = threadIdx.x * kPack<T>;
#pragma unroll 4
      for (; i + kPack<T> <= packed; i += kStep) add(load_pack<kPack<T>>(stretch.data + i));
#pragma unroll 1
      for (; i < stretch.size; i += kStep)
        add(PackAt<T>(i, stretch.size, false).load(stretch.data));
      sum = column_sum(sum, 1, scratch);
      // Every thread needs the sum, to agree on whether it is taken again.
      if (threadIdx.x == 0) total = sum;
      __syncthreads();
      return total;
    });
    if (threadIdx.x == 0) a.norms[s] = norm;
  }
}

__global__ void __launch_bounds__(kThreads) join_norms(const __grid_constant__ JoinNorms a) {
  double norm = 0;
  for (i64 s = threadIdx.x; s < a.count; s += kWarp) norm = global_norm::joined(norm, a.norms[s]);
  for (int apart = kWarp / 2; apart > 0; apart /= 2) {
    norm = global_norm::joined(norm, __shfl_down_sync(kAllLanes, norm, apart));
  }
  if (threadIdx.x == 0) *a.result = global_norm::joined(*a.so_far, norm);
}

}  // namespace po::cuda

#else
namespace po::cuda {
namespace {

template <class T>
void launch_norm(Session& session, const po_call& call) {
  global_norm::Stretches<T> stretches{};
  for (int i = 1; i < call.n_inputs; ++i) {
    stretches.add(session.input<T>(i), Shape(call.inputs[i]).elements());
  }
  double* const norms = session.workspace<double>(stretches.count);
  if (stretches.count) launch(session, stretches.count, StretchNorms<T>{stretches, norms});
  launch(session, session.looping(1, kWarp),
         JoinNorms{session.input<double>(0), norms, stretches.count, session.output<double>(0)});
}

const Launcher launcher("global_norm", [](Session& session, const po_call& call) {
  with_float_type(call.inputs[1], [&](auto zero) { launch_norm<decltype(zero)>(session, call); });
});

}  // namespace
}  // namespace po::cuda
#endif
