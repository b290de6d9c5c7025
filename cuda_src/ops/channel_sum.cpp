#include "cuda_src/ops/channel_sum.h"

#include "common_src/ops/channel_sum.h"
#include "cuda_src/host/launch.h"

namespace po::cuda {
namespace {

// Fewer would not pay for the block's own reduction.
constexpr i64 kLeastTermsPerThread = 64;

template <class T>
void sum_parts(Session& session, const T* x, i64 outer, i64 channels, i64 inner, i64 most_parts,
               T* sums) {
  const i64 positions = outer * inner;
  int width = inner == 1 ? columns_for(channels) : 1;
  // With few positions, threads are better spent on channels.
  while (inner == 1 && width < kThreads && width < channels && positions * width < 4 * kThreads) {
    width *= 2;
  }
  const i64 columns = ceil_div(channels, width);
  const i64 parts = std::clamp<i64>(positions * width / (kThreads * kLeastTermsPerThread), 1,
                                    ceil_div(most_parts, columns));
  T* partial = parts > 1 ? session.workspace<T>(parts * channels) : sums;
  launch(session, columns * parts,
         SumByChannel<T>{x, partial, channels, positions, parts, ceil_div(positions, parts),
                         divisor<i64>(inner), width});
  if (parts > 1) sum_parts<T>(session, partial, parts, channels, 1, 1, sums);
}

const Launcher launcher("channel_sum", [](Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    const ChannelView view(call.inputs[0], channel_sum::Params(call).channels_last);
    sum_channels(session, session.input<T>(0), view.outer, view.channels, view.inner,
                 session.output<T>(0));
  });
});

}  // namespace

template <class T>
void sum_channels(Session& session, const T* x, i64 outer, i64 channels, i64 inner, T* sums) {
  sum_parts(session, x, outer, channels, inner, kEnoughBlocks, sums);
}

template void sum_channels(Session&, const float*, i64, i64, i64, float*);
template void sum_channels(Session&, const double*, i64, i64, i64, double*);

}  // namespace po::cuda
