#include "cuda_src/ops/conv/depthwise.h"

#include "cuda_src/host/window.h"
#include "cuda_src/ops/channel_sum.h"

namespace po::cuda {
namespace {

// With more output channels per input, the matrix product reuses its loads better.
constexpr i64 kMostMultiplier = 4;
// Positions for each thread of the weight gradient: enough to pay for the block's reduction,
// and few enough for a running sum in float32.
constexpr i64 kLeastPositions = 16, kMostPositions = 1024;

template <class T>
Depthwise<T> describe(const conv::Problem& p, bool backward, const Operands<T>& arrays) {
  const bool last = p.channels_last;
  const int inputs = p.groups, outputs = p.groups * p.out_channels;
  const int in = volume(p.window, &WindowAxis::in), out = volume(p.window, &WindowAxis::out);
  const int written = backward ? inputs : outputs;
  Depthwise<T> conv{};
  conv.source = arrays.source, conv.other = arrays.other;
  conv.epilogue = arrays.epilogue, conv.result = arrays.result;
  conv.slide = slide_of<int>(p.window, last ? written : 1);
  conv.batch = p.batch, conv.taps = volume(p.window, &WindowAxis::kernel);
  conv.multiplier = divisor<int>(p.out_channels), conv.planes = divisor<int>(last ? 1 : written);
  conv.in_sample = inputs * in, conv.in_channel = last ? 1 : in, conv.in_place = last ? inputs : 1;
  conv.out_sample = outputs * out, conv.out_channel = last ? 1 : out;
  conv.out_place = last ? outputs : 1;
  conv.w_channel = last ? 1 : conv.taps, conv.w_tap = last ? outputs : 1;
  if (p.flip) conv.w_origin = (conv.taps - 1) * conv.w_tap, conv.w_tap = -conv.w_tap;
  return conv;
}

template <class T>
void sum_weights(Session& session, const conv::Problem& p, Depthwise<T> conv) {
  const int channels = p.groups * p.out_channels, size = channels * conv.taps;
  const int positions = p.batch * volume(p.window, &WindowAxis::out);
  const int width = p.channels_last ? columns_for(channels) : 1, rows = kThreads / width;
  const i64 per_part = ceil_div(channels, width) * ceil_div(conv.taps, kDepthwiseTaps);
  const i64 wanted = ceil_div(positions, ceil_div(kEnoughBlocks, per_part) * rows);
  // A huge filter's partial sums take no more memory than the largest int array.
  const i64 least = std::max(kLeastPositions, ceil_div(positions, kMostIntElements / size * rows));
  const int part_size = rows * std::max(std::min(wanted, kMostPositions), least);
  const int parts = std::max<i64>(ceil_div(positions, part_size), 1), tasks = parts * per_part;
  T* const dw = conv.result;
  if (parts > 1) conv.result = session.workspace<T>(i64{parts} * size);
  launch(session, tasks, DepthwiseWeight<T>{conv, channels, width, positions, part_size, tasks});
  if (parts > 1) sum_channels<T>(session, conv.result, parts, size, 1, dw);
}

}  // namespace

bool is_depthwise(const conv::Problem& p) {
  return p.batch > 0 && p.in_channels == 1 && 1 <= p.out_channels &&
         p.out_channels <= kMostMultiplier;
}

template <class T>
void convolve_depthwise(Session& session, const conv::Problem& p, Direction direction,
                        const Operands<T>& arrays) {
  const bool backward = direction == Direction::kInput;
  const Depthwise<T> conv = describe(p, backward, arrays);
  if (direction == Direction::kWeight) return sum_weights(session, p, conv);
  const int threads = ceil_div(p.batch, kRepeats) * (backward ? conv.in_sample : conv.out_sample);
  backward ? launch(session, blocks_for(threads), DepthwiseData<T, true>{conv, threads})
           : launch(session, blocks_for(threads), DepthwiseData<T, false>{conv, threads});
}

template void convolve_depthwise(Session&, const conv::Problem&, Direction, const Operands<float>&);
template void convolve_depthwise(Session&, const conv::Problem&, Direction,
                                 const Operands<double>&);

}  // namespace po::cuda
