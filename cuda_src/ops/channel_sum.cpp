#include "cuda_src/ops/channel_sum.h"

#include <numeric>

#include "common_src/ops/channel_sum.h"
#include "cuda_src/host/aligned.h"
#include "cuda_src/host/window.h"
#include "cuda_src/ops/team_sum.h"

namespace po::cuda {
namespace {

// Fewer would not pay for a thread's start and its share of the reduction.
constexpr i64 kLeastItems = 8;
// A second launch pays only if each thread would otherwise have twice this many.
constexpr i64 kItemsOfAPart = 16;

template <class T>
void walk_channels(SumByChannel<T>& a, i64 outer, i64 channels) {
  const bool packed = channels % kPack<T> == 0;
  a.walk = packed ? SumWalk::kChannelPacks : SumWalk::kChannels;
  a.columns = packed ? channels / kPack<T> : channels, a.items = outer;
  // Packs fill a line of the cache with fewer threads, which leaves more blocks.
  a.width_bits = bits_for(a.columns, packed ? kWarp / kPack<T> : kWarp);
  // With few items, threads are better spent on columns.
  while (1 << a.width_bits < std::min<i64>(kThreads, a.columns) &&
         2 * a.items << a.width_bits < kLeastItems * kThreads) {
    ++a.width_bits;
  }
  a.rows = kThreads >> a.width_bits;
}

template <class T>
void walk_planes(SumByChannel<T>& a, i64 outer, i64 channels, i64 inner) {
  constexpr i64 N = kPack<T>;
  a.size = outer * channels * inner, a.inner = inner, a.columns = channels;
  a.walk =
      a.size <= kMostIntElements / N && !overrides.wide ? SumWalk::kPlanes : SumWalk::kPlanesOfMany;
  // A plane may start this far into a pack.
  const i64 lead = N - std::gcd(inner, N);
  a.packs = ceil_div(lead + inner, N), a.items = outer * a.packs;
  a.narrow_packs = divisor<int>(std::min(a.packs, kMostIntElements));
  // A small array needs more threads to keep the card busy, so each gets half the items. Ragged
  // planes have too much fixed work for that.
  const bool small = lead == 0 && channels * a.items < kEnoughBlocks * kThreads * kLeastItems / 2;
  a.rows = 1 << bits_for(a.items / (small ? kLeastItems : 2 * kLeastItems), kThreads);
  a.width_bits = __builtin_ctz(kThreads / a.rows);
  a.inner_step = a.rows % a.packs * N, a.carry_step = channels * inner - a.packs * N;
  a.step = a.rows / a.packs * channels * inner + a.inner_step;
}

template <class T>
void sum_parts(Session& session, const T* x, i64 outer, i64 channels, i64 inner, i64 most_parts,
               T* sums) {
  if (channels == 0) return;
  if (channels == 1) inner *= outer, outer = 1;
  if (inner == 0) outer = 0, inner = 1;
  SumByChannel<T> a{};
  inner == 1 ? walk_channels(a, outer, channels) : walk_planes(a, outer, channels, inner);
  a.rows_bits = __builtin_ctz(a.rows);
  const i64 size = outer * channels * inner;
  a.x =
      a.walk == SumWalk::kChannels || size == 0 ? x : aligned_or_copied<kPack<T>>(session, x, size);
  const i64 blocks = ceil_div(a.columns, 1 << a.width_bits);
  const i64 parts =
      std::clamp<i64>(a.items / (a.rows * kItemsOfAPart), 1, ceil_div(most_parts, blocks));
  a.part_size = ceil_div(a.items, parts);
  a.sums = parts > 1 ? session.workspace<T>(parts * channels) : sums;
  Launch how = one_block_each(session, blocks);
  how.grid.y = parts;
  launch(session, how, a);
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
