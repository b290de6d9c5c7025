// A large filter is bound by arithmetic. So a block keeps its inputs in shared memory, and a thread
// does 64 multiply-adds for every three packs that it reads there.
//
// The weight gradient is the same sum with the roles changed: dy is the filter, and the taps are
// the outputs.
#include "cuda_src/device/unroll.cuh"
#include "cuda_src/ops/conv/epilogue.cuh"
#include "cuda_src/ops/conv/tiled.h"

namespace po::cuda {

using Square = float[kSquare * kSquare];

struct Lines {
  const float* first;
  int pitch;
};

// sums[r][c] += image[r + i][c + j] * filter[i][j], for i < rows and j < Columns. The image's rows
// pass through a ring in registers, so each is read once.
template <int Columns>
PO_DEVICE void correlate(Square& sums, Lines image, Lines filter, int rows) {
  Pack<float, 4> ring[kSquare][2];
  const auto read_row = [&](int slot) {
    PO_EACH(k, Columns > 1 ? 2 : 1) ring[slot][k] = load_pack<4>(image.first + 4 * k);
    image.first += image.pitch;
  };
  PO_EACH(r, kSquare - 1) read_row(r);
#pragma unroll 1
  while (true) {
    PO_EACH(i, kSquare) {
      read_row((i + kSquare - 1) % kSquare);
      const Pack<float, 4> weights = load_pack<4>(filter.first);
      filter.first += filter.pitch;
      PO_EACH(j, Columns) PO_EACH(r, kSquare) PO_EACH(c, kSquare) {
        sums[r * kSquare + c] +=
            ring[(i + r) % kSquare][(c + j) / 4].at[(c + j) % 4] * weights.at[j];
      }
      if (--rows == 0) return;
    }
  }
}

// The same for up to four columns. Padding the filter with zeros would waste work, and would turn
// an infinity beside it into NaN.
PO_DEVICE void correlate(Square& sums, Lines image, Lines filter, int rows, int columns) {
  if (columns >= 4) return correlate<4>(sums, image, filter, rows);
  if (columns == 3) return correlate<3>(sums, image, filter, rows);
  columns == 2 ? correlate<2>(sums, image, filter, rows) : correlate<1>(sums, image, filter, rows);
}

// The first pack of shared memory is spare, since a staged row starts `phase` words early.
PO_DEVICE float* staged_source() { return dynamic_shared<float>() + 4; }

struct BlockTile {
  PO_DEVICE explicit BlockTile(const TiledConv& p) : p(p) {
    int rest = blockIdx.x;
    channel = peel(rest, p.channels);
    left = peel(rest, p.across) * p.tile_width, top = peel(rest, p.down) * p.tile_height;
    sample = rest * p.samples, samples = lesser(p.samples, p.batch - sample);
  }

  PO_DEVICE void stage(const TiledSource& from, int from_channel, float* to) const {
    const int count = samples * from.rows.value * from.packs.value;
#pragma unroll 2
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      int own_sample = i;
      const int x = left + from.left + 4 * peel(own_sample, from.packs);
      const int y = top + from.top + peel(own_sample, from.rows);
      Pack<float, 4> values{};
      if (is_below(y, from.height) && is_below(x, from.width)) {
        const int plane = (sample + own_sample) * from.channels + from_channel;
        const float* const at = from.data + ((plane * from.height + y) * from.width + x);
        if (from.packed) {
          values = load_pack<4>(at);
        } else {
          PO_EACH(k, 4) if (x + k < from.width) values.at[k] = at[k];
        }
      }
      PO_EACH(k, 4) to[4 * i + k] = values.at[k];
    }
  }

  PO_DEVICE Lines source_at(int own_sample, int row, int column) const {
    const int pitch = 4 * p.source.packs.value;
    return {staged_source() + (own_sample * p.source.rows.value + row) * pitch + column, pitch};
  }

  const TiledConv& p;
  int channel, sample, samples, top, left;
};

__global__ void __launch_bounds__(kThreads, 2)
    depthwise_tiled(const __grid_constant__ TiledData a) {
  const TiledConv& p = a.conv;
  const BlockTile tile(p);
  float* const filter = dynamic_shared<float>() + p.second_words;
  const int pitch = a.filter_pitch.value;
  int sample = threadIdx.x, group = tile.channel;
  const int column = kSquare * peel(sample, a.across), row = kSquare * peel(sample, a.down);
  const int columns = p.width - tile.left - column, rows = p.height - tile.top - row;
  const bool has_square = sample < tile.samples && columns > 0 && rows > 0;
  const int own_target = peel(group, p.targets), first_source = group * p.sources.value;
  int weights = p.w_origin + own_target * p.w_target +
                first_source * p.targets.value * p.filter_height * p.filter_width;
  Square sums = {};
#pragma unroll 1
  for (int source = 0; source < p.sources.value; ++source, weights += p.w_source) {
    if (source > 0) __syncthreads();
    tile.stage(p.source, first_source + source, staged_source() - p.phase);
#pragma unroll 1
    for (int i = threadIdx.x; i < p.filter_height * pitch; i += blockDim.x) {
      int tap_row = i;
      const int tap_column = peel(tap_row, a.filter_pitch),
                tap = tap_row * p.filter_width + tap_column;
      if (tap_column < p.filter_width) filter[i] = a.filter[weights + tap * p.w_tap];
    }
    __syncthreads();
#pragma unroll 1
    for (int j = 0; has_square && j < p.filter_width; j += 4) {
      correlate(sums, tile.source_at(sample, row, column + j), {filter + j, pitch}, p.filter_height,
                p.filter_width - j);
    }
  }
  if (!has_square) return;

  const int plane = (tile.sample + sample) * p.channels.value + tile.channel;
  const int first = (plane * p.height + tile.top + row) * p.width + tile.left + column;
  // Calls body(its offset, its first sum, a Pack of its size) for each pack within the result.
  const auto for_each_pack = [&](const auto& body) {
    PO_EACH(r, kSquare) {
      if (r >= rows) break;
      if (a.packed) {
        body(first + r * p.width, sums + r * kSquare, Pack<float, kSquare>{});
      } else {
        PO_EACH(c, kSquare) {
          if (c < columns) body(first + r * p.width + c, sums + r * kSquare + c, Pack<float, 1>{});
        }
      }
    }
  };
  if (a.epilogue.bias) PO_EACH(i, kSquare * kSquare) sums[i] += a.epilogue.bias[tile.channel];
  if (a.epilogue.added) {
    for_each_pack([&](int at, float* own, auto pack) {
      pack = load_pack<sizeof pack / sizeof(float)>(a.epilogue.added + at);
      PO_EACH(k, int(sizeof pack / sizeof(float))) own[k] += pack.at[k];
    });
  }
  activate_all(a.epilogue.activation, sums);
  for_each_pack([&](int at, const float* own, auto pack) {
    PO_EACH(k, int(sizeof pack / sizeof(float))) pack.at[k] = own[k];
    store_pack(a.result + at, pack);
  });
}

__global__ void __launch_bounds__(kThreads, 2)
    depthwise_tiled_weight(const __grid_constant__ TiledWeight a) {
  const TiledConv& p = a.conv;
  const BlockTile tile(p);
  float* const dy = dynamic_shared<float>() + p.second_words;
  int target = tile.channel;
  const int own_source = peel(target, p.sources);
  tile.stage(p.source, target / p.targets * p.sources.value + own_source,
             staged_source() - p.phase);
  tile.stage(a.dy, target, dy);
  __syncthreads();

  int team = threadIdx.x;
  const int tap_column = kSquare * peel(team, a.across), tap_row = kSquare * peel(team, a.down);
  const int pieces = team < a.teams ? tile.samples * a.bands.value * a.dy.packs.value : 0;
  Square sums = {};
#pragma unroll 1
  for (int piece = team; piece < pieces; piece += a.teams) {
    int sample = piece;
    const int column = 4 * peel(sample, a.dy.packs), row = a.band * peel(sample, a.bands);
    const int rows = lesser(a.band, lesser(p.tile_height, p.height - tile.top) - row);
    const int columns = p.width - tile.left - column;
    if (rows <= 0 || columns <= 0) continue;
    correlate(sums, tile.source_at(sample, row + tap_row, column + tap_column),
              {dy + (sample * p.tile_height + row) * p.tile_width + column, p.tile_width}, rows,
              columns);
  }
  __syncthreads();

  // Each team leaves its filter, in whole squares, where the inputs were.
  float* const filters = dynamic_shared<float>();
  const int pitch = kSquare * a.across.value, size = pitch * kSquare * a.down.value;
  PO_EACH(r, kSquare) {
    Pack<float, kSquare> line;
    PO_EACH(c, kSquare) line.at[c] = sums[r * kSquare + c];
    if (team < a.teams)
      store_pack(filters + team * size + (tap_row + r) * pitch + tap_column, line);
  }
  __syncthreads();
  float* const dw = a.result + blockIdx.x * i64{p.filter_height * p.filter_width} + p.w_origin;
#pragma unroll 1
  for (int i = threadIdx.x; i < p.filter_height * pitch; i += blockDim.x) {
    const int row = i / kSquare / a.across, column = i - row * pitch;
    if (column >= p.filter_width) continue;
    float total = 0;
#pragma unroll 4
    for (int other = 0; other < a.teams; ++other) total += filters[other * size + i];
    dw[(row * p.filter_width + column) * p.w_tap] = total;
  }
}

}  // namespace po::cuda
