#include "cuda_src/ops/conv/strips.h"

#include "cuda_src/host/aligned.h"
#include "cuda_src/ops/channel_sum.h"

namespace po::cuda {
namespace {

using conv::Problem;

// Strips for each thread of the weight gradient: enough to pay for the warp's reduction, and few
// enough for a running sum in float32.
constexpr i64 kLeastStrips = 4, kMostStrips = 64;
// With channels last, this many threads read a whole line of the cache.
constexpr int kMostWidth = 8;

StripImages images_of(const Problem& p, i64 WindowAxis::* size) {
  const int height = p.window[1].*size, width = p.window[2].*size, channels = p.groups;
  const int column = p.channels_last ? channels : 1, channel = p.channels_last ? 1 : height * width;
  return {height, width, 0, 0, channels * height * width, channel, width * column, column};
}

// Where the first strip begins in the source and in the target, along one axis.
struct Origin {
  i64 from, to;
};

Origin origin_of(const WindowAxis& axis, bool backward) {
  if (!backward) return {-axis.before, 0};
  // This is the forward pass with the filter reversed.
  if (axis.stride == 1) return {axis.before - (axis.kernel - 1), 0};
  // A strip owns the inputs from its first output's middle tap on. Without padding, the first
  // input is before that of output 0.
  const i64 output = axis.before > 0 ? 0 : -1;
  return {output, axis.start(output) + 1};
}

StripConv describe(const Problem& p, bool backward, const StripSize& size,
                   const Operands<float>& arrays) {
  StripConv conv{};
  conv.source = arrays.source, conv.other = arrays.other;
  conv.result = arrays.result, conv.epilogue = arrays.epilogue;
  conv.from = images_of(p, backward ? &WindowAxis::out : &WindowAxis::in);
  conv.to = images_of(p, backward ? &WindowAxis::in : &WindowAxis::out);
  const Origin y = origin_of(p.window[1], backward), x = origin_of(p.window[2], backward);
  conv.from.top = y.from, conv.from.left = x.from, conv.to.top = y.to, conv.to.left = x.to;
  const int stride = p.window[2].stride, scale = backward ? stride : 1;
  conv.down = divisor<int>(ceil_div(conv.to.height - y.to, size.rows * scale));
  conv.across = divisor<int>(ceil_div(conv.to.width - x.to, size.columns * scale));
  conv.deep = divisor<int>(p.groups / size.channels);
  const int taps = volume(p.window, &WindowAxis::kernel);
  conv.w_channel = p.channels_last ? 1 : taps, conv.w_tap = p.channels_last ? p.groups : 1;
  if (p.flip != (backward && stride == 1)) {
    conv.w_origin = (taps - 1) * conv.w_tap, conv.w_tap = -conv.w_tap;
  }
  return conv;
}

template <int Form, int Taps, int Stride>
void sum_weights(Session& session, const Problem& p, StripConv conv) {
  const int width = Form == kChannels ? std::min(columns_for(conv.deep.value), kMostWidth) : 1;
  const int strips = p.batch * conv.down.value * conv.across.value, at_once = kWarp / width;
  const i64 teams = ceil_div(conv.deep.value, width), size = p.groups * Taps * Taps;
  const i64 wanted = teams * ceil_div(strips, at_once) / (kEnoughBlocks * kThreads / kWarp);
  const int part_size = at_once * std::clamp(wanted, kLeastStrips, kMostStrips);
  const i64 parts = ceil_div(strips, part_size), warps = parts * teams;
  float* const dw = conv.result;
  if (parts > 1) conv.result = session.workspace<float>(parts * size);
  launch(session, blocks_for(warps * kWarp),
         StripWeight<Form, Taps, Stride>{conv, divisor<int>(width), divisor<int>(teams), strips,
                                         part_size, int(warps)});
  if (parts > 1) sum_channels<float>(session, conv.result, parts, size, 1, dw);
}

template <int Form, int Taps, int Stride>
void run(Session& session, const Problem& p, Direction direction, const Operands<float>& arrays) {
  const bool backward = direction == Direction::kInput;
  const StripConv conv = describe(p, backward, strip_size(Form, Stride), arrays);
  if (direction == Direction::kWeight) return sum_weights<Form, Taps, Stride>(session, p, conv);
  const int strips = p.batch * conv.deep.value * conv.down.value * conv.across.value;
  backward
      ? launch(session, blocks_for(strips),
               StripData<Form, Taps, Stride, (Stride > 1)>{conv, strips})
      : launch(session, blocks_for(strips), StripData<Form, Taps, Stride, false>{conv, strips});
}

template <int Form>
void run_form(Session& session, const Problem& p, Direction direction,
              const Operands<float>& arrays) {
  if constexpr (Form != kChannels) {
    if (p.window[2].kernel == 5) return run<Form, 5, 1>(session, p, direction, arrays);
  }
  p.window[2].stride == 1 ? run<Form, 3, 1>(session, p, direction, arrays)
                          : run<Form, 3, 2>(session, p, direction, arrays);
}

}  // namespace

bool suits_strips(const Problem& p) {
  const WindowAxis &y = p.window[1], &x = p.window[2];
  const auto is_usual = [&](const WindowAxis& axis) {
    return axis.kernel == x.kernel && axis.stride == x.stride && axis.dilation == 1 &&
           axis.in > 0 && axis.out > 0 && 0 <= axis.before && axis.before < axis.kernel;
  };
  const bool has_kernel = x.kernel == 3 ? x.stride <= 2 && (!p.channels_last || p.groups % 4 == 0)
                                        : x.kernel == 5 && x.stride == 1 && !p.channels_last;
  return p.out_channels == 1 && is_flat(p) && is_usual(y) && is_usual(x) && has_kernel;
}

void convolve_by_strips(Session& session, const Problem& p, Direction direction,
                        Operands<float> arrays) {
  const WindowAxis& x = p.window[2];
  const bool rows_are_packs = x.before == x.kernel / 2 && x.in % 4 == 0 && x.in == x.out * x.stride;
  if (!p.channels_last && !rows_are_packs) return run_form<kColumn>(session, p, direction, arrays);

  const i64 in = p.batch * p.groups * volume(p.window, &WindowAxis::in);
  const i64 out = p.batch * p.groups * volume(p.window, &WindowAxis::out);
  arrays.source = aligned_or_copied<kPack<float>>(session, arrays.source,
                                                  direction == Direction::kInput ? out : in);
  arrays.epilogue.added = aligned_or_copied<kPack<float>>(session, arrays.epilogue.added, out);
  if (direction == Direction::kWeight)
    arrays.other = aligned_or_copied<kPack<float>>(session, arrays.other, out);
  if (!p.channels_last) return run_form<kColumns>(session, p, direction, arrays);
  if (direction != Direction::kWeight)
    arrays.other = aligned_or_copied<kPack<float>>(session, arrays.other, 9 * p.groups);
  arrays.epilogue.bias = aligned_or_copied<kPack<float>>(session, arrays.epilogue.bias, p.groups);
  run_form<kChannels>(session, p, direction, arrays);
}

}  // namespace po::cuda
