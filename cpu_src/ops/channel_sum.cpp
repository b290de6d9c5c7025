// The sum over all but the channel axis, which is a bias's gradient.
#include "common_src/ops/channel_sum.h"

#include "cpu_src/operation.h"
#include "cpu_src/simd/vector.h"

namespace po::channel_sum {
namespace {

// Adds the sum of each channel over some of the outer axis to `sums`. Short stretches are
// summed in T and the stretches in double.
template <class T>
void add_channel_sums(const T* data, const ChannelView& view, Range outer, double* sums) {
  constexpr i64 kStretch = 64;
  if (view.inner > 1) {
    for (i64 row = outer.begin * view.channels; row < outer.end * view.channels; ++row) {
      for (i64 i = 0; i < view.inner; i += kStretch * kLanes<T>) {
        Vec<T> sum{};
        const T* first = data + row * view.inner + i;
        for_each_vector<T>(std::min(kStretch * kLanes<T>, view.inner - i),
                           [&](i64 j, auto count) { sum += load(first + j, count); });
        sums[row % view.channels] += sum_lanes<T>(sum);
      }
    }
    return;
  }
  for (i64 begin = outer.begin; begin < outer.end; begin += kStretch) {
    for_each_vector<T>(view.channels, [&](i64 c, auto count) {
      Vec<T> sum{};
      for (i64 row = begin; row < std::min(begin + kStretch, outer.end); ++row) {
        sum += load(data + row * view.channels + c, count);
      }
      for (i64 i = 0; i < std::min<i64>(kLanes<T>, view.channels - c); ++i) sums[c + i] += sum[i];
    });
  }
}

// The parts do not depend on the thread count, and so neither do the bits.
void run_channel_sum(const po_call& call) {
  constexpr i64 kMostParts = 64;
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const ChannelView view(call.inputs[0], Params(call).channels_last);
    const Contiguous<T> data(call.inputs[0]);
    const i64 step = std::max<i64>(ceil_div(view.outer, kMostParts), 1);
    const i64 parts = ceil_div(view.outer, step), pitch = round_up(view.channels, 8);
    std::vector<double> sums(parts * pitch);
    const int threads = threads_for(0.25 * view.outer * view.channels * view.inner);
    parallel_for(parts, threads, [&](i64 part, int) {
      add_channel_sums(data.get(), view, piece(part, step, view.outer), &sums[part * pitch]);
    });
    for (i64 c = 0; c < view.channels; ++c) {
      double total = 0;
      for (i64 part = 0; part < parts; ++part) total += sums[part * pitch + c];
      output_data<T>(call, 0)[c] = total;
    }
  });
}

const CpuKernel kernel("channel_sum", run_channel_sum);

}  // namespace
}  // namespace po::channel_sum
