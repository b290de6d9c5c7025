// A stem's operands on their way to shared memory.
#pragma once

#include "cuda_src/device/common.cuh"
#include "cuda_src/ops/conv/stem.h"
#include "cuda_src/ops/conv/unrolled.cuh"

namespace po::cuda {

// A tile's first output.
struct StemTile {
  PO_DEVICE StemTile(const Stem& p, int number) {
    left = peel(number, p.columns.tiles) * p.columns.tile.value;
    top = peel(number, p.rows.tiles) * p.rows.tile.value;
    sample = number;
  }

  int sample, top, left;
};

// The patch is (channel, y, x). Within a row, columns a stride apart are neighbours, so that
// neighbouring outputs read distinct banks.
PO_DEVICE int patch_column(const Stem& p, int x) {
  const int phase = peel(x, p.columns.stride);
  return phase * (p.columns.patch.value / p.columns.stride) + x;
}

// An output of the tile reads the patch at its own offset plus each step's.
PO_DEVICE int offset_of_output(const Stem& p, int row, int column) {
  return row * p.rows.stride.value * p.columns.patch.value + column;
}

// Steps are in the order of the weights in memory.
PO_DEVICE int offset_of_step(const Stem& p, int step) {
  const int inner = p.channels_last ? peel(step, p.in_channels) : 0;
  int x = peel(step, p.columns.kernel), y = peel(step, p.rows.kernel);
  if (p.flip) y = p.rows.kernel.value - 1 - y, x = p.columns.kernel.value - 1 - x;
  const int row = (step + inner) * p.rows.patch.value + y * p.rows.dilation;
  return row * p.columns.patch.value + patch_column(p, x * p.columns.dilation);
}

// With zeros for the padding. Each thread goes down a column, so that it finds its place once.
PO_DEVICE void copy_patch(const Stem& p, const StemTile& tile, float* patch) {
  const int height = p.rows.patch.value, width = p.columns.patch.value;
  const int channels = p.in_channels.value, plane = p.rows.in * p.columns.in;
  const int x_stride = p.channels_last ? channels : 1, y_stride = x_stride * p.columns.in;
  const int top = tile.top * p.rows.stride.value - p.rows.before;
  const int left = tile.left * p.columns.stride.value - p.columns.before;
  const int at_once = greater(int(blockDim.x) / p.columns.patch, 1);
#pragma unroll 1
  for (int i = threadIdx.x; i < at_once * width; i += blockDim.x) {
    int first_row = i;
    const int column = peel(first_row, p.columns.patch);
    const unsigned x = left + column, rows = x < unsigned(p.columns.in) ? p.rows.in : 0;
    float* to = patch + patch_column(p, column);
    unsigned from = tile.sample * channels * plane + x * x_stride;
#pragma unroll 1
    for (int c = 0; c < channels; ++c, to += height * width, from += p.channels_last ? 1 : plane) {
#pragma unroll 1
      for (int row = first_row; row < height; row += 2 * at_once) {
        // Two at a time, so that their loads are in flight together.
        const int next = row + at_once < height ? row + at_once : row;
        const unsigned y = top + row, next_y = top + next;
        const float value = y < rows ? p.x[from + y * y_stride] : 0;
        const float next_value = next_y < rows ? p.x[from + next_y * y_stride] : 0;
        to[row * width] = value, to[next * width] = next_value;
      }
    }
  }
}

// Copies four output channels from `channel` on. `from` is at channel 0. Those past the last repeat
// an earlier one, and their sums are never stored.
PO_DEVICE void copy_quad(const Stem& p, const float* from, int channel, int channel_stride,
                         float* to) {
  if (p.channels_last)
    return store_pack(to, load_pack<4>(from + lesser(channel, p.out_channels - 4)));
  Pack<float, 4> quad;
  PO_UNROLLED(k, 4) quad.at[k] = from[lesser(channel + k, p.out_channels - 1) * channel_stride];
  store_pack(to, quad);
}

}  // namespace po::cuda
