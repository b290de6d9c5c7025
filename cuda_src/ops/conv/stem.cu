// With few input channels the sums are short, and a matrix product spends most of its time finding
// and fetching its operands. Here a block first copies all that its tile needs to shared memory:
// the filters, the patch of the image with its padding, and each step's offset in that patch. The
// loop over the steps then has no bounds to check and no barrier.
#include "cuda_src/ops/conv/epilogue.cuh"
#include "cuda_src/ops/conv/stem.h"
#include "cuda_src/ops/conv/unrolled.cuh"

namespace po::cuda {

// A block's task, and its operands in shared memory.
class StemTile {
 public:
  PO_DEVICE StemTile(const StemConv& p, int task)
      : p_(p),
        pitch(stem_weight_pitch(p.block_channels.value)),
        weights(dynamic_shared<float>()),
        patch(weights + p.steps.value * pitch),
        offsets(reinterpret_cast<int*>(patch + p.patch_size)) {
    channel = peel(task, p.channel_blocks) * p.block_channels.value;
    left = peel(task, p.columns.tiles) * p.columns.tile.value;
    top = peel(task, p.rows.tiles) * p.rows.tile.value;
    sample = task;
  }

  PO_DEVICE void copy_weights() const {
    const int steps = p_.steps.value;
#pragma unroll 2
    for (int i = threadIdx.x; i < steps * p_.block_channels.value; i += blockDim.x) {
      int slow = i;
      const int fast = peel(slow, p_.channels_last ? p_.block_channels : p_.steps);
      const int step = p_.channels_last ? slow : fast, own = p_.channels_last ? fast : slow;
      // Channels past the last repeat it, and are never stored.
      const int c = lesser(channel + own, p_.out_channels - 1);
      weights[step * pitch + own] =
          p_.w[p_.channels_last ? step * p_.out_channels + c : c * steps + step];
    }
  }

  PO_DEVICE void copy_patch() const {
    const StemAxis &rows = p_.rows, &columns = p_.columns;
    const int channels = p_.in_channels.value;
    const float* const image = p_.x + sample * channels * rows.in * columns.in;
#pragma unroll 2
    for (int i = threadIdx.x; i < p_.patch_size; i += blockDim.x) {
      const Coordinates at = split(i, rows.patch, columns.patch);
      const unsigned y = top * rows.stride.value - rows.before + at.y;
      const unsigned x = left * columns.stride.value - columns.before + at.x;
      const unsigned from = p_.channels_last ? (y * columns.in + x) * channels + at.channel
                                             : (at.channel * rows.in + y) * columns.in + x;
      patch[place_of(at)] = y < unsigned(rows.in) && x < unsigned(columns.in) ? image[from] : 0;
    }
  }

  PO_DEVICE void find_offsets() const {
    const StemAxis &rows = p_.rows, &columns = p_.columns;
#pragma unroll 1
    for (int step = threadIdx.x; step < p_.steps.value; step += blockDim.x) {
      Coordinates at = split(step, rows.kernel, columns.kernel);
      if (p_.flip) at.y = rows.kernel.value - 1 - at.y, at.x = columns.kernel.value - 1 - at.x;
      offsets[step] = place_of({at.channel, at.y * rows.dilation, at.x * columns.dilation});
    }
  }

 private:
  struct Coordinates {
    int channel, y, x;
  };

  // In the order of global memory.
  PO_DEVICE Coordinates split(int i, const Divisor<int>& height, const Divisor<int>& width) const {
    const int inner = p_.channels_last ? peel(i, p_.in_channels) : 0;
    const int x = peel(i, width), y = peel(i, height);
    return {i + inner, y, x};
  }

  // Within a row, columns a stride apart are neighbours, so that a warp reads distinct banks.
  PO_DEVICE int place_of(Coordinates at) const {
    const int width = p_.columns.patch.value, phase = peel(at.x, p_.columns.stride);
    return (at.channel * p_.rows.patch.value + at.y) * width + phase * (width / p_.columns.stride) +
           at.x;
  }

  const StemConv& p_;

 public:
  const int pitch;
  float *const weights, *const patch;
  int* const offsets;
  int sample, channel, top, left;  // Of its first output.
};

// A thread's outputs, in registers.
class StemSums {
 public:
  PO_DEVICE StemSums(const StemConv& p, const StemTile& tile) : p_(p) {
    int slot = threadIdx.x / kWarp * kStemChannels;  // Warps run over the channels first.
    own_ = peel(slot, p.block_channels), channel_ = tile.channel + own_;
    const int plane = p.rows.out * p.columns.out;
    PO_UNROLLED(m, kStemPositions) {
      int row = (slot * kStemPositions + m) * kWarp + threadIdx.x % kWarp;
      const int column = peel(row, p.columns.tile), y = tile.top + row, x = tile.left + column;
      const bool exists = row < p.rows.tile.value && y < p.rows.out && x < p.columns.out;
      const int place = exists ? y * p.columns.out + x : 0;
      const int first = p.channels_last ? place * p.out_channels : place;
      inputs_[m] =
          tile.patch + (exists ? row * p.rows.stride.value * p.columns.patch.value + column : 0);
      outputs_[m] = exists ? tile.sample * p.out_channels * plane + first : -1;
    }
  }

  PO_DEVICE bool has_work() const {
    bool any = false;
    PO_UNROLLED(m, kStemPositions) any |= outputs_[m] >= 0;
    return any && channel_ < p_.out_channels;
  }

  PO_DEVICE void multiply(const StemTile& tile) {
    const float* weights = tile.weights + own_;
#pragma unroll 3
    for (int step = 0; step < p_.steps.value; ++step, weights += tile.pitch) {
      const int offset = tile.offsets[step];
      float x[kStemPositions];
      PO_UNROLLED(m, kStemPositions) x[m] = inputs_[m][offset];
      PO_UNROLLED(q, kQuads) {
        const Pack<float, 4> w = load_pack<4>(weights + 4 * q);
        PO_UNROLLED(m, kStemPositions) PO_UNROLLED(k, 4) sum(m, 4 * q + k) += x[m] * w.at[k];
      }
    }
  }

  PO_DEVICE void finish() {
    const ConvEpilogue<float>& epilogue = p_.epilogue;
    if (epilogue.bias) {
      PO_UNROLLED(n, kStemChannels) {
        const float bias = epilogue.bias[lesser(channel_ + n, p_.out_channels - 1)];
        PO_UNROLLED(m, kStemPositions) sum(m, n) += bias;
      }
    }
    if (epilogue.added) {
      for_each_pack([&](int at, float* sums, auto pack) {
        pack = load_pack<sizeof pack / sizeof(float)>(epilogue.added + at);
        PO_UNROLLED(k, int(sizeof pack / sizeof(float))) sums[k] += pack.at[k];
      });
    }
    activate_all(epilogue.activation, sums_);
    for_each_pack([&](int at, const float* sums, auto pack) {
      PO_UNROLLED(k, int(sizeof pack / sizeof(float))) pack.at[k] = sums[k];
      store_pack(p_.y + at, pack);
    });
  }

 private:
  static constexpr int kQuads = kStemChannels / 4;

  PO_DEVICE float& sum(int m, int n) { return sums_[m * kStemChannels + n]; }

  // Calls body(offset in y, sums, a Pack of their number) for the sums that are neighbours in y.
  template <class Body>
  PO_DEVICE void for_each_pack(const Body& body) {
    const int plane = p_.rows.out * p_.columns.out, count = p_.out_channels - channel_;
    PO_UNROLLED(m, kStemPositions) {
      if (outputs_[m] < 0) continue;
      if (p_.channels_last) {
        PO_UNROLLED(q, kQuads) {
          if (4 * q < count) body(outputs_[m] + channel_ + 4 * q, &sum(m, 4 * q), Pack<float, 4>{});
        }
      } else {
        PO_UNROLLED(n, kStemChannels) {
          if (n < count) body(outputs_[m] + (channel_ + n) * plane, &sum(m, n), Pack<float, 1>{});
        }
      }
    }
  }

  const StemConv& p_;
  int own_, channel_;  // Its first channel: among the block's, and among all.
  const float* inputs_[kStemPositions];
  int outputs_[kStemPositions];  // Offsets of channel 0 in y, or -1 where there is no output.
  float sums_[kStemPositions * kStemChannels] = {};
};

__global__ void __launch_bounds__(kThreads, 2) conv_stem(const __grid_constant__ StemConv p) {
  for (int task = blockIdx.x; task < p.tasks; task += gridDim.x) {
    const StemTile tile(p, task);
    tile.copy_weights(), tile.copy_patch(), tile.find_offsets();
    __syncthreads();
    if (StemSums sums(p, tile); sums.has_work()) sums.multiply(tile), sums.finish();
    __syncthreads();
  }
}

}  // namespace po::cuda
