#include "cuda_src/ops/conv/tiled.h"

#include "cuda_src/host/window.h"
#include "cuda_src/ops/channel_sum.h"
#include "cuda_src/ops/staged_planes.h"

namespace po::cuda {
namespace {

using conv::Problem;

// The squares of a block's tiles, and of a tile's row if the image is tall enough to fill it.
constexpr i64 kSquares = 128, kMostAcross = 16;

// In a group. With more, the matrix product fills its tiles well enough.
constexpr i64 kMostChannels = 4;

// The size of the equal parts, of at most `most`, that cover `size`.
i64 even_share(i64 size, i64 most) { return ceil_div(size, ceil_div(size, most)); }

TiledSource source_of(const float* data, i64 channels, i64 height, i64 width, i64 top, i64 left,
                      i64 rows, i64 packs) {
  return {data,
          int(channels),
          int(height),
          int(width),
          int(top),
          int(left),
          divisor<int>(rows),
          divisor<int>(packs),
          width % 4 == 0 && are_aligned(data)};
}

// Chooses the tiles. `samples` is 0 if even one does not fit in shared memory.
TiledConv describe(const Problem& p, Direction direction, const float* source) {
  const bool backward = direction == Direction::kInput, weights = direction == Direction::kWeight;
  const WindowAxis &y = p.window[1], &x = p.window[2];
  const auto from = backward ? &WindowAxis::out : &WindowAxis::in;
  const auto to = backward ? &WindowAxis::in : &WindowAxis::out;
  const auto start = [&](const WindowAxis& axis) {
    return backward ? axis.before - (axis.kernel - 1) : -axis.before;
  };
  TiledConv conv{};
  conv.batch = p.batch, conv.height = y.*to, conv.width = x.*to;
  conv.filter_height = y.kernel, conv.filter_width = x.kernel;
  const int taps = y.kernel * x.kernel;
  const i64 sources = backward ? p.out_channels : p.in_channels;
  const i64 targets = backward ? p.in_channels : p.out_channels;
  conv.sources = divisor<int>(sources), conv.targets = divisor<int>(targets);
  conv.w_source = taps, conv.w_target = p.in_channels * taps, conv.w_tap = 1;
  if (backward) std::swap(conv.w_source, conv.w_target);
  if (p.flip != backward) conv.w_origin = taps - 1, conv.w_tap = -1;

  const i64 tall = ceil_div(conv.height, kSquare), wide = ceil_div(conv.width, kSquare);
  const i64 across = even_share(wide, std::max(kMostAcross, kSquares / tall));
  const i64 down = even_share(tall, kSquares / across);
  conv.tile_width = kSquare * across, conv.tile_height = kSquare * down;
  conv.channels = divisor<int>(p.groups * targets * (weights ? sources : 1));
  conv.across = divisor<int>(ceil_div(wide, across)),
  conv.down = divisor<int>(ceil_div(tall, down));

  // The squares of taps reach past the filter. What they read there only goes to unused sums.
  conv.phase = start(x) & 3;
  const i64 rows = conv.tile_height + y.kernel - 1,
            packs = across + ceil_div(x.kernel - 1 + conv.phase, 4);
  conv.source = source_of(source, p.groups * sources, y.*from, x.*from, start(y),
                          start(x) - conv.phase, rows, packs);
  const i64 spare = 4 + 4 * packs * (weights ? kSquare - 1 : 0) + 8, each = 4 * rows * packs;
  const i64 filter = weights ? 0 : y.kernel * ceil_div(x.kernel, 4) * 4;
  const i64 dy = weights ? conv.tile_height * conv.tile_width : 0;
  const i64 most =
      std::min((kMostStagedWords - spare - filter) / (each + dy), kSquares / (across * down));
  if (most < 1) return conv;
  conv.samples = even_share(p.batch, most), conv.second_words = spare + conv.samples * each;
  return conv;
}

i64 blocks_of_a_channel(const TiledConv& conv) {
  return ceil_div(conv.batch, conv.samples) * conv.down.value * conv.across.value;
}

template <class Argument>
void start(Session& session, i64 threads, i64 words, const Argument& a) {
  Launch how = one_block_each(session, blocks_of_a_channel(a.conv) * a.conv.channels.value);
  how.block.x = ceil_div(threads, kWarp) * kWarp, how.shared_bytes = words * sizeof(float);
  launch(session, how, a);
}

void fill(Session& session, const TiledConv& conv, const Operands<float>& arrays) {
  const int across = conv.tile_width / kSquare, down = conv.tile_height / kSquare;
  const int pitch = ceil_div(conv.filter_width, 4) * 4;
  const bool packed = conv.width % 4 == 0 && are_aligned(arrays.result, arrays.epilogue.added);
  start(session, conv.samples * down * across, conv.second_words + conv.filter_height * pitch,
        TiledData{conv, arrays.other, arrays.result, arrays.epilogue, divisor<int>(across),
                  divisor<int>(down), divisor<int>(pitch), packed});
}

bool sum_weights(Session& session, const TiledConv& conv, const Operands<float>& arrays) {
  const i64 across = ceil_div(conv.filter_width, kSquare),
            down = ceil_div(conv.filter_height, kSquare);
  const i64 parts = blocks_of_a_channel(conv), members = across * down;
  if (members > kThreads || parts * arrays.result_size > kMostIntElements) return false;
  const i64 packs = conv.tile_width / 4, strips = conv.samples * packs;
  // Large teams would leave a block with too few of them.
  const i64 most_teams = (members > kWarp ? kThreads : kSquares) / members;
  const i64 band = even_share(conv.tile_height,
                              ceil_div(conv.tile_height, std::max<i64>(most_teams / strips, 1)));
  const i64 bands = ceil_div(conv.tile_height, band),
            teams = even_share(strips * bands, most_teams);
  float* const sums =
      parts > 1 ? session.workspace<float>(parts * arrays.result_size) : arrays.result;
  const i64 staged = conv.second_words + conv.samples * conv.tile_height * conv.tile_width;
  start(session, teams * members, std::max(staged, teams * members * kSquare * kSquare),
        TiledWeight{conv,
                    source_of(arrays.other, conv.channels.value / conv.sources.value, conv.height,
                              conv.width, 0, 0, conv.tile_height, packs),
                    sums, divisor<int>(across), divisor<int>(down), divisor<int>(bands), int(band),
                    int(teams)});
  if (parts > 1) sum_channels<float>(session, sums, parts, arrays.result_size, 1, arrays.result);
  return true;
}

}  // namespace

bool convolve_by_tiles(Session& session, const Problem& p, Direction direction,
                       const Operands<float>& arrays) {
  const i64 least = std::min(p.in_channels, p.out_channels),
            most = std::max(p.in_channels, p.out_channels);
  if (p.batch == 0 || least == 0 || most > kMostChannels || !is_flat(p)) return false;
  if (p.groups * most > 1 && p.channels_last) return false;
  if (p.groups == 1 && !is_depthwise(p)) return false;
  for (const WindowAxis& axis : {p.window[1], p.window[2]}) {
    if (axis.stride != 1 || axis.dilation != 1) return false;
    if (axis.in == 0 || axis.out == 0 || axis.kernel == 0) return false;
  }
  const TiledConv conv = describe(p, direction, arrays.source);
  if (conv.samples == 0) return false;
  if (direction == Direction::kWeight) return sum_weights(session, conv, arrays);
  fill(session, conv, arrays);
  return true;
}

}  // namespace po::cuda
