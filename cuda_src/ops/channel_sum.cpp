#include "cuda_src/ops/channel_sum.h"

#include "common_src/ops/channel_sum.h"
#include "cuda_src/host/aligned.h"

namespace po::cuda {
namespace {

// Fewer would not pay for the block's own reduction.
constexpr i64 kLeastTermsPerThread = 64;

template <class T>
void sum_parts(Session& session, const T* x, i64 outer, i64 channels, i64 inner, i64 most_parts,
               T* sums) {
  SumByChannel<T> a{};
  const bool packed = outer * inner > 0 && (inner == 1 ? channels : inner) % kPack<T> == 0;
  a.x = packed ? aligned_or_copied<kPack<T>>(session, x, outer * channels * inner) : x;
  a.item = !packed ? SumItem::kOne : inner == 1 ? SumItem::kChannels : SumItem::kPositions;
  a.columns = a.item == SumItem::kChannels ? channels / kPack<T> : channels;
  const i64 items = a.item == SumItem::kPositions ? inner / kPack<T> : inner;
  a.positions = outer * items;

  // Packs fill a line of the cache with fewer threads, which leaves more blocks.
  const int line = packed ? kWarp / kPack<T> : kWarp;
  int width = items == 1 ? std::min(columns_for(a.columns), line) : 1;
  // With few positions, threads are better spent on channels.
  while (items == 1 && width < kThreads && width < a.columns &&
         a.positions * width < 4 * kThreads) {
    width *= 2;
  }
  a.width = divisor<int>(width), a.rows = kThreads / width, a.rows_shift = __builtin_ctz(a.rows);
  const i64 teams = ceil_div(a.columns, width), terms = a.positions * (packed ? kPack<T> : 1);
  const i64 parts =
      std::clamp<i64>(terms / (a.rows * kLeastTermsPerThread), 1, ceil_div(most_parts, teams));
  a.part_size = ceil_div(a.positions, parts), a.tasks = teams * parts;
  a.inner = divisor<i64>(items), a.teams = divisor<i64>(teams);
  if (items > 0) {
    a.inner_step = a.rows % items, a.carry_step = (a.columns - 1) * items;
    a.item_step = a.rows / items * a.columns * items + a.inner_step;
  }
  a.sums = parts > 1 ? session.workspace<T>(parts * channels) : sums;
  launch(session, a.tasks, a);
  if (parts > 1) sum_parts<T>(session, a.sums, parts, channels, 1, 1, sums);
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
