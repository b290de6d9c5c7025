#include "lrn.h"

#include "host/launch.h"

namespace po::cuda {
namespace {

template <class T>
Lrn<T> describe(Session& session, const po_call& call, bool has_reals) {
  const ChannelView view(call.inputs[0], call.integers[0]);
  const auto real = [&](int i) { return has_reals ? call.reals[i] : 0; };
  return {session.input<T>(0),
          session.input<T>(1),
          session.output<T>(0),
          view.outer * view.channels,
          view.inner,
          divisor<i64>(view.channels),
          std::min(call.integers[1], view.channels - 1),
          std::min(call.integers[2], view.channels - 1),
          T(real(0)),
          T(real(2)),
          T(real(1)),
          T(real(1) - T(real(1)))};
}

template <class T>
void launch_untiled(Session& session, const Lrn<T>& lrn, LrnStep step, T* shares = nullptr) {
  launch(session, blocks_for(lrn.rows * lrn.inner),
         LrnUntiled<T>{lrn, shares, divisor<i64>(lrn.inner), step});
}

template <bool Gradient, class T>
void launch_fused(Session& session, const Lrn<T>& lrn) {
  const i64 halo = (lrn.below + lrn.above) * (Gradient ? 2 : 1);
  // As wide as a warp, unless the halo would then be more than half of the tile.
  for (int width = std::min<i64>(lrn.inner, kWarp); width > 0; width /= 2) {
    const int own_rows = std::max<i64>(kThreads / width * kLrnDepth<T> - halo, 0);
    if (own_rows < halo) continue;
    const i64 columns = ceil_div(lrn.inner, width), tiles = columns * ceil_div(lrn.rows, own_rows);
    return launch(session, tiles, LrnTiled<T, Gradient>{lrn, columns, tiles, width, own_rows});
  }
  if (!Gradient) return launch_untiled(session, lrn, LrnStep::kForward);
  T* shares = session.workspace<T>(lrn.rows * lrn.inner);
  launch_untiled(session, lrn, LrnStep::kShares, shares);
  launch_untiled(session, lrn, LrnStep::kGradient, shares);
}

template <bool Gradient>
void normalise(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    launch_fused<Gradient>(session, describe<decltype(zero)>(session, call, true));
  });
}

void sum_windows(Session& session, const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) {
    launch_untiled(session, describe<decltype(zero)>(session, call, false), LrnStep::kWindowSum);
  });
}

const Launcher launchers[] = {
    {"lrn", normalise<false>}, {"lrn_grad", normalise<true>}, {"channel_window_sum", sum_windows}};

}  // namespace
}  // namespace po::cuda
