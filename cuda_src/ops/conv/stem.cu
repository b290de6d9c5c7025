// With few input channels, a matrix product spends most of its time finding and fetching its
// operands. Here a block first copies all that a tile needs to shared memory: the patch of the
// image with its padding, and the weights or dy. The sums then have no bounds to check and no
// barrier.
#include "cuda_src/ops/conv/epilogue.cuh"
#include "cuda_src/ops/conv/stem_patch.cuh"

namespace po::cuda {

// Adds to each row of `sums` one value of the patch times a row of channels in shared memory.
template <int Rows>
PO_DEVICE void add_products(const float* const (&inputs)[Rows], int offset, const float* channels,
                            float (&sums)[Rows * kStemChannels]) {
  float x[Rows];
  PO_UNROLLED(m, Rows) x[m] = inputs[m][offset];
  PO_UNROLLED(q, kStemChannels / 4) {
    const Pack<float, 4> quad = load_pack<4>(channels + 4 * q);
    PO_UNROLLED(m, Rows) PO_UNROLLED(k, 4) sums[m * kStemChannels + 4 * q + k] += x[m] * quad.at[k];
  }
}

// A thread's outputs, in registers. Warps run over the channels first, and then over the positions.
template <int Positions>
class StemSums {
 public:
  PO_DEVICE StemSums(const Stem& p, const StemTile& tile, int first_channel, const float* patch)
      : p_(p) {
    int slot = threadIdx.x / kWarp * kStemChannels;
    own_ = peel(slot, p.block_channels), channel_ = first_channel + own_;
    const int plane = p.rows.out * p.columns.out;
    PO_UNROLLED(m, Positions) {
      int row = (slot * Positions + m) * kWarp + threadIdx.x % kWarp;
      const int column = peel(row, p.columns.tile), y = tile.top + row, x = tile.left + column;
      const bool exists = row < p.rows.tile.value && y < p.rows.out && x < p.columns.out;
      const int place = exists ? y * p.columns.out + x : 0;
      const int first = p.channels_last ? place * p.out_channels : place;
      inputs_[m] = patch + (exists ? offset_of_output(p, row, column) : 0);
      outputs_[m] = exists ? tile.sample * p.out_channels * plane + first : -1;
    }
  }

  PO_DEVICE bool has_work() const {
    bool any = false;
    PO_UNROLLED(m, Positions) any |= outputs_[m] >= 0;
    return any && channel_ < p_.out_channels;
  }

  PO_DEVICE void multiply(const float* weights, const int* offsets) {
    const int pitch = stem_pitch(p_.block_channels.value);
#pragma unroll 3
    for (int step = 0; step < p_.steps.value; ++step) {
      add_products(inputs_, offsets[step], weights + own_ + step * pitch, sums_);
    }
  }

  PO_DEVICE void finish(const ConvEpilogue<float>& epilogue) {
    if (epilogue.bias) {
      PO_UNROLLED(n, kStemChannels) {
        const float bias = epilogue.bias[lesser(channel_ + n, p_.out_channels - 1)];
        PO_UNROLLED(m, Positions) sum(m, n) += bias;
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
      store_pack(p_.result + at, pack);
    });
  }

 private:
  PO_DEVICE float& sum(int m, int n) { return sums_[m * kStemChannels + n]; }

  // Calls body(offset in y, sums, a Pack of their number) for the sums that are neighbours in y.
  template <class Body>
  PO_DEVICE void for_each_pack(const Body& body) {
    const int plane = p_.rows.out * p_.columns.out, count = p_.out_channels - channel_;
    PO_UNROLLED(m, Positions) {
      if (outputs_[m] < 0) continue;
      if (p_.channels_last) {
        PO_UNROLLED(q, kStemChannels / 4) {
          if (4 * q < count) body(outputs_[m] + channel_ + 4 * q, &sum(m, 4 * q), Pack<float, 4>{});
        }
      } else {
        PO_UNROLLED(n, kStemChannels) {
          if (n < count) body(outputs_[m] + (channel_ + n) * plane, &sum(m, n), Pack<float, 1>{});
        }
      }
    }
  }

  const Stem& p_;
  int own_, channel_;  // Its first channel: among the block's, and among all.
  const float* inputs_[Positions];
  int outputs_[Positions];  // Offsets of channel 0 in y, or -1 where there is no output.
  float sums_[Positions * kStemChannels] = {};
};

template <int Positions>
__global__ void __launch_bounds__(kThreads, 2)
    conv_stem(const __grid_constant__ StemOutput<Positions> a) {
  const Stem& p = a.stem;
  const int steps = p.steps.value, pitch = stem_pitch(p.block_channels.value);
  float *const weights = dynamic_shared<float>(), *const patch = weights + steps * pitch;
  int* const offsets = reinterpret_cast<int*>(patch + p.patch_size);
  for (int task = blockIdx.x; task < p.tasks; task += gridDim.x) {
    int number = task;
    const int first_channel = peel(number, p.channel_blocks) * p.block_channels.value;
    const StemTile tile(p, number);
#pragma unroll 1
    for (int i = threadIdx.x; i < steps * p.block_channels.value / 4; i += blockDim.x) {
      // In the order of memory.
      int slow = p.channels_last ? 4 * i : i;
      const int fast = peel(slow, p.channels_last ? p.block_channels : p.steps);
      const int step = p.channels_last ? slow : fast, own = p.channels_last ? fast : 4 * slow;
      copy_quad(p, p.other + step * (p.channels_last ? p.out_channels : 1), first_channel + own,
                steps, weights + step * pitch + own);
    }
#pragma unroll 1
    for (int i = threadIdx.x; i < steps; i += blockDim.x) offsets[i] = offset_of_step(p, i);
    copy_patch(p, tile, patch);
    __syncthreads();
    if (StemSums<Positions> sums(p, tile, first_channel, patch); sums.has_work()) {
      sums.multiply(weights, offsets);
      sums.finish(a.epilogue);
    }
    __syncthreads();
  }
}

// Copies a row of channels for each of the tile's outputs that exist, and notes their offsets in
// the patch. Returns their number.
PO_DEVICE int copy_upstream(const Stem& p, const StemTile& tile, int first_channel, float* dy,
                            int* offsets) {
  const int width = lesser(p.columns.tile.value, p.columns.out - tile.left);
  const int count = width * lesser(p.rows.tile.value, p.rows.out - tile.top);
  const int plane = p.rows.out * p.columns.out, pitch = stem_pitch(p.block_channels.value);
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    int row = i;
    const int column = peel(row, width);
    const int place = (tile.top + row) * p.columns.out + tile.left + column;
    const float* const from = p.other + (tile.sample * p.out_channels * plane +
                                         place * (p.channels_last ? p.out_channels : 1));
    offsets[i] = offset_of_output(p, row, column);
#pragma unroll 1
    for (int first = 0; first < p.block_channels.value; first += kStemChannels) {
      PO_UNROLLED(q, kStemChannels / 4) {
        copy_quad(p, from, first_channel + first + 4 * q, plane, dy + i * pitch + first + 4 * q);
      }
    }
  }
  return count;
}

// Warps run over the channels, then over the steps, and then share out each tile's positions.
template <int Steps>
__global__ void __launch_bounds__(kThreads, 2)
    conv_stem_weight(const __grid_constant__ StemWeight<Steps> a) {
  const Stem& p = a.stem;
  const int steps = p.steps.value, pitch = stem_pitch(p.block_channels.value);
  const int positions = p.rows.tile.value * p.columns.tile.value;
  float *const dy = dynamic_shared<float>(), *const patch = dy + positions * pitch;
  int* const offsets = reinterpret_cast<int*>(patch + p.patch_size);
  int share = threadIdx.x / kWarp * kStemChannels;
  const int own_channel = peel(share, p.block_channels);
  share *= Steps * kWarp;
  const int own_step = peel(share, a.block_steps) + threadIdx.x % kWarp;

  for (int task = blockIdx.x; task < p.tasks; task += gridDim.x) {
    int part = task;
    const int first_channel = peel(part, p.channel_blocks) * p.block_channels.value;
    const int first_step = peel(part, a.step_blocks) * a.block_steps.value;
    const float* inputs[Steps];
    PO_UNROLLED(m, Steps) {
      inputs[m] = patch + offset_of_step(p, lesser(first_step + own_step + m * kWarp, steps - 1));
    }
    float sums[Steps * kStemChannels] = {};
    const int end = lesser((part + 1) * a.part_size, a.tiles);
#pragma unroll 1
    for (int number = part * a.part_size; number < end; ++number) {
      const StemTile tile(p, number);
      const int count = copy_upstream(p, tile, first_channel, dy, offsets);
      copy_patch(p, tile, patch);
      __syncthreads();
      const int each = (count + a.position_warps - 1) / a.position_warps;
      const int last = lesser((share + 1) * each, count);
#pragma unroll 4
      for (int i = share * each; i < last; ++i) {
        add_products(inputs, offsets[i], dy + own_channel + i * pitch, sums);
      }
      __syncthreads();
    }

    // The shares meet in shared memory, as (share, channel, step). One more step in each row keeps
    // the channels in different banks.
    float* const shares = dynamic_shared<float>();
    const int row = a.block_steps.value + 1, channels = p.block_channels.value;
    PO_UNROLLED(m, Steps) PO_UNROLLED(n, kStemChannels) {
      shares[(share * channels + own_channel + n) * row + own_step + m * kWarp] =
          sums[m * kStemChannels + n];
    }
    __syncthreads();
    float* const dw = p.result + i64{part} * p.out_channels * steps;
#pragma unroll 1
    for (int i = threadIdx.x; i < channels * a.block_steps.value; i += blockDim.x) {
      int slow = i;
      const int fast = peel(slow, p.channels_last ? p.block_channels : a.block_steps);
      const int n = p.channels_last ? fast : slow, m = p.channels_last ? slow : fast;
      const int channel = first_channel + n, step = first_step + m;
      if (channel >= p.out_channels || step >= steps) continue;
      float total = 0;
#pragma unroll 1
      for (int k = 0; k < a.position_warps; ++k) total += shares[(k * channels + n) * row + m];
      dw[p.channels_last ? step * p.out_channels + channel : channel * steps + step] = total;
    }
    __syncthreads();
  }
}

}  // namespace po::cuda
