#include "cuda_src/ops/conv.h"

#include <numeric>

#include "common_src/ops/fused_conv.h"
#include "cuda_src/host/window.h"
#include "cuda_src/ops/channel_sum.h"
#include "cuda_src/ops/conv/depthwise.h"
#include "cuda_src/ops/conv/layer.h"
#include "cuda_src/ops/conv/stem.h"
#include "cuda_src/ops/conv/strips.h"
#include "cuda_src/ops/conv/tiled.h"

namespace po::cuda {
namespace {

using conv::Problem;

// Blocks that a large card holds at once. A constant, so that bits do not depend on the card.
constexpr double kResidentBlocks = 256;
// A split of the sum is a whole number of the kernel's step tables.
constexpr i64 kSplitUnit = kThreads;
// Beyond this, a thread's running sum would lose too much in float32.
constexpr i64 kLongestSplit = 4096;
constexpr i64 kMostSplitElements = 16 << 20;
constexpr i64 kMostBlocks = (i64{1} << 31) - 1;  // In a grid.
// What fetching an element of A or B costs, in multiply-adds.
constexpr double kFetchCost = 16;

struct Plan {
  int tile;
  i64 row_tiles, column_tiles, splits, split_steps;
  double cost;
};

// `products` separate matrix products, which together fill `c_size` elements.
struct Size {
  i64 products, rows, columns, steps, c_size;
};

Plan plan_with(int index, const Size& size) {
  const Tile& tile = kTiles[index];
  const i64 rows = ceil_div(size.rows, tile.rows), columns = ceil_div(size.columns, tile.columns);
  const i64 tiles = size.products * rows * columns, units = ceil_div(size.steps, kSplitUnit);
  const i64 wanted = std::max<i64>(tiles < kResidentBlocks ? 2 * kResidentBlocks / tiles : 1,
                                   size.steps / kLongestSplit);
  const i64 most = std::max<i64>(std::min(units, kMostSplitElements / size.c_size), 1);
  const i64 steps = std::max<i64>(ceil_div(units, std::min(wanted, most)), 1) * kSplitUnit;
  const i64 splits = std::max<i64>(ceil_div(size.steps, steps), 1);
  const double per_step = tile.rows * tile.columns + kFetchCost * (tile.rows + tile.columns);
  const double blocks = std::max<double>(tiles * splits, kResidentBlocks);
  return {index, rows, columns, splits, steps, blocks * per_step * std::min(steps, size.steps + 1)};
}

template <class T, class I>
constexpr bool has_tile(int index) {
  return sizeof(I) == 8 ? index == kWideTile : index > 0 || sizeof(T) == 4;
}

template <class T, class I>
Plan choose_plan(const Size& size) {
  const int forced = overrides.conv_tile;
  if (forced >= 0 && forced < int(std::size(kTiles)) && has_tile<T, I>(forced)) {
    return plan_with(forced, size);
  }
  Plan best = plan_with(kWideTile, size);
  for (int index = 0; index < int(std::size(kTiles)); ++index) {
    const Plan plan = plan_with(index, size);
    if (has_tile<T, I>(index) && plan.cost < best.cost) best = plan;
  }
  return best;
}

template <int Index = 0, class T, class I>
void launch_tile(Session& session, int index, const Launch& how, const Conv<T, I>& conv) {
  if constexpr (has_tile<T, I>(Index)) {
    if (index == Index) {
      return (conv.direction == Direction::kWeight) == conv.channels_last
                 ? launch(session, how, ConvProduct<T, I, Index, true>{conv})
                 : launch(session, how, ConvProduct<T, I, Index, false>{conv});
    }
  }
  if constexpr (Index + 1 < std::size(kTiles)) launch_tile<Index + 1>(session, index, how, conv);
}

// A block for each tile. With a loop over tiles, the largest would spill its registers.
template <class T, class I>
void launch_tiles(Session& session, int index, i64 tiles, Conv<T, I> conv) {
  for (Launch how = session.looping(1); conv.first_tile < tiles; conv.first_tile += how.grid.x) {
    how.grid.x = std::min(tiles - conv.first_tile, kMostBlocks);
    launch_tile(session, index, how, conv);
  }
}

template <class I>
DataStrides<I> data_strides(const Problem& p, i64 channels, i64 WindowAxis::* size) {
  DataStrides<I> strides{};
  i64 pitch = p.channels_last ? p.groups * channels : 1;
  for (int d = 2; d >= 0; --d) strides.axes[d] = pitch, pitch *= p.window[d].*size;
  strides.channel = p.channels_last ? 1 : pitch;
  strides.group = channels * strides.channel;
  strides.sample = p.channels_last ? pitch : p.groups * strides.group;
  return strides;
}

template <class I>
WeightStrides<I> weight_strides(const Problem& p, bool backward) {
  WeightStrides<I> strides{};
  const i64 all_out = p.groups * p.out_channels;
  i64 pitch = p.channels_last ? all_out * p.in_channels : 1;
  for (int d = 2; d >= 0; --d) {
    strides.axes[d] = p.flip ? -pitch : pitch;
    if (p.flip) strides.origin += (p.window[d].kernel - 1) * pitch;
    pitch *= p.window[d].kernel;
  }
  const i64 in = p.channels_last ? all_out : pitch;
  const i64 out = p.channels_last ? 1 : pitch * p.in_channels;
  strides.group = out * p.out_channels;
  strides.source_channel = backward ? out : in;
  strides.target_channel = backward ? in : out;
  return strides;
}

template <class I>
ConvAxis<I> axis_of(const WindowAxis& w, bool backward) {
  const I in = w.in, out = w.out, kernel = w.kernel, stride = w.stride, dilation = w.dilation,
          before = w.before;
  if (!backward) {
    return {in, out, kernel, stride, dilation, before, 1, divisor<I>(out), 1, stride, 1, dilation};
  }
  const I common = std::gcd(stride, dilation), phases = std::min(stride, in);
  const Divisor<I> members = divisor<I>(ceil_div(in, stride));
  return {out,    in,      kernel, stride, dilation,        before,
          phases, members, stride, 1,      stride / common, -dilation / common};
}

template <class I, class T>
void multiply(Session& session, const Problem& p, Direction direction, const Operands<T>& arrays) {
  const bool backward = direction == Direction::kInput, swapped = direction == Direction::kWeight;
  Conv<T, I> conv{};
  conv.a = arrays.source, conv.b = arrays.other;
  conv.direction = direction, conv.channels_last = p.channels_last;
  conv.source = data_strides<I>(p, p.in_channels, &WindowAxis::in);
  conv.target = data_strides<I>(p, p.out_channels, &WindowAxis::out);
  conv.weights = weight_strides<I>(p, backward);
  conv.batch = p.batch, conv.source_channels = p.in_channels, conv.columns = p.out_channels;
  if (backward) std::swap(conv.source, conv.target), std::swap(conv.source_channels, conv.columns);
  conv.b_group = conv.weights.group, conv.b_column = conv.weights.target_channel;
  conv.c_group = conv.target.group, conv.c_column = conv.target.channel;

  Size size{p.groups, p.batch, conv.columns, conv.source_channels, arrays.result_size};
  for (int d = 0; d < kSpatialAxes; ++d) {
    const ConvAxis<I>& axis = conv.axes[d] = axis_of<I>(p.window[d], backward);
    size.products *= axis.phases;
    size.rows *= axis.members.value;
    size.steps *= ceil_div(axis.kernel, axis.tap_step);
  }
  if (swapped) {
    std::swap(size.rows, size.steps);
    std::swap(conv.b_group, conv.c_group), std::swap(conv.b_column, conv.c_column);
  }

  const Plan plan = choose_plan<T, I>(size);
  conv.row_tiles = plan.row_tiles, conv.column_tiles = plan.column_tiles;
  conv.splits = plan.splits, conv.split_steps = plan.split_steps, conv.c_size = size.c_size;
  const i64 tiles = size.products * plan.row_tiles * plan.column_tiles * plan.splits;
  if (plan.splits == 1) {
    conv.c = arrays.result, conv.epilogue = arrays.epilogue;
    return launch_tiles(session, plan.tile, tiles, conv);
  }
  conv.c = session.workspace<T>(plan.splits * size.c_size);
  launch_tiles(session, plan.tile, tiles, conv);
  const auto& [bias, added, activation] = arrays.epilogue;
  if (!bias && !added && activation.kind == activations::Kind::kNone) {
    return sum_channels<T>(session, conv.c, plan.splits, size.c_size, 1, arrays.result);
  }
  const i64 channels = p.groups * conv.columns, inner = conv.target.channel;
  const Shape shape{size.c_size / (channels * inner), channels, inner};
  finish_sums(session, conv.c, plan.splits, ChannelView(shape, false), arrays.epilogue,
              arrays.result);
}

activations::Function rectifier_of(const po_call& call) {
  return {Options(call).choice<activations::Kind>("activation", activations::kKindNames), 0};
}

// The inputs from `first` on are an optional bias, and optionally an array that is added.
template <class T>
ConvEpilogue<T> epilogue_of(Session& session, const po_call& call, int first,
                            const activations::Function& activation) {
  const bool has_bias = first < call.n_inputs && call.inputs[first].ndim == 1;
  return {has_bias ? session.input<T>(first) : nullptr, session.input<T>(first + has_bias),
          activation};
}

// Inputs 0 and 1 are the source and the other operand. A layer's epilogue follows them.
void run_layer(Session& session, const po_call& call, Direction direction, bool is_layer,
               const activations::Function& activation = {}) {
  const bool transposed = is_layer && direction == Direction::kInput;
  const Shape x = direction == Direction::kInput && !transposed ? call.outputs[0] : call.inputs[0];
  const Shape w = direction == Direction::kWeight ? call.outputs[0] : call.inputs[1];
  const Problem p = conv::problem_of(conv::Params(call), x, w, transposed);
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    Operands<T> arrays{session.input<T>(0), session.input<T>(1), session.output<T>(0),
                       Shape(call.outputs[0]).elements()};
    if (is_layer) arrays.epilogue = epilogue_of<T>(session, call, 2, activation);
    convolve_layer(session, p, direction, arrays);
  });
}

void run_forward(Session& session, const po_call& call, const activations::Function& activation) {
  run_layer(session, call, Direction::kForward, true, activation);
}

// Input 0 is the sums, and the epilogue follows it.
void run_epilogue(Session& session, const po_call& call, const activations::Function& activation) {
  with_float_type(call.inputs[0], [&](auto zero) {
    using T = decltype(zero);
    finish_sums(session, session.input<T>(0), 1,
                ChannelView(call.inputs[0], conv::Params(call).channels_last),
                epilogue_of<T>(session, call, 1, activation), session.output<T>(0));
  });
}

const Launcher launchers[] = {
    {"conv", [](auto& s, auto& call) { run_forward(s, call, rectifier_of(call)); }},
    {"fused_conv",
     [](auto& s, auto& call) { run_forward(s, call, conv::Fusion(call).activation); }},
    {"conv_transpose", [](auto& s, auto& call) { run_layer(s, call, Direction::kInput, true); }},
    {"conv_grad_input", [](auto& s, auto& call) { run_layer(s, call, Direction::kInput, false); }},
    {"conv_grad_weight",
     [](auto& s, auto& call) { run_layer(s, call, Direction::kWeight, false); }},
    {"conv_epilogue", [](auto& s, auto& call) { run_epilogue(s, call, rectifier_of(call)); }},
    {"fused_conv_epilogue",
     [](auto& s, auto& call) { run_epilogue(s, call, conv::Fusion(call).activation); }},
};

}  // namespace

template <class T>
void convolve_layer(Session& session, const Problem& p, Direction direction,
                    const Operands<T>& arrays) {
  const double weights =
      1.0 * p.groups * p.in_channels * p.out_channels * volume(p.window, &WindowAxis::kernel);
  const bool narrow =
      fits_int(p.window, p.batch * p.groups * std::max(p.in_channels, p.out_channels)) &&
      weights <= kMostIntElements;
  if constexpr (kSame<T, float>) {
    if (narrow && is_depthwise(p) && suits_strips(p)) {
      return convolve_by_strips(session, p, direction, arrays);
    }
    const bool may_be_tiled = narrow && (is_depthwise(p) || overrides.conv_tile < 0);
    if (may_be_tiled && convolve_by_tiles(session, p, direction, arrays)) return;
    const bool may_be_stem = narrow && !is_depthwise(p) && overrides.conv_tile < 0;
    if (may_be_stem && convolve_stem(session, p, direction, arrays)) return;
  }
  if (narrow && is_depthwise(p)) return convolve_depthwise(session, p, direction, arrays);
  narrow ? multiply<int>(session, p, direction, arrays)
         : multiply<i64>(session, p, direction, arrays);
}

template void convolve_layer(Session&, const Problem&, Direction, const Operands<float>&);
template void convolve_layer(Session&, const Problem&, Direction, const Operands<double>&);

}  // namespace po::cuda
