// Convolution with one input channel per group, where a matrix product would be nearly empty.
//
// It is bound by memory, so it is laid out like pooling: threads follow the array that they write,
// neighbours share their inputs through L1, and the input gradient gathers. For the weight
// gradient a block sums some taps of some channels over a part of the positions.
#include "cuda_src/device/window.cuh"
#include "cuda_src/ops/conv/depthwise.h"
#include "cuda_src/ops/conv/epilogue.cuh"

namespace po::cuda {

template <class T, bool Backward>
__global__ void __launch_bounds__(kThreads)
    depthwise_data(const __grid_constant__ DepthwiseData<T, Backward> a) {
  const Depthwise<T>& p = a.conv;
  for_each_index(a.threads, [&](int index) {
    Place<int> place = locate<Backward ? Side::kIn : Side::kOut>(p.slide, index);
    const int plane = peel(place.outer, p.planes), channel = plane + place.inner;
    const Repeats<int> samples(place.outer, p.batch);
    T sums[kRepeats] = {};
    const auto add = [&](int out_channel, unsigned tap, int offset) {
      const T weight = p.other[p.w_origin + out_channel * p.w_channel + int(tap) * p.w_tap];
      PO_EACH_REPEAT(r) {
        sums[r] += weight * p.source[samples[r] * (Backward ? p.out_sample : p.in_sample) + offset];
      }
    };
    if constexpr (Backward) {
      for_each_output(p.slide, place.at, [&](int offset, unsigned tap, const int (&)[3]) {
#pragma unroll 1
        for (int m = 0; m < p.multiplier.value; ++m) {
          const int c = channel * p.multiplier.value + m;
          add(c, tap, c * p.out_channel + offset * p.out_place);
        }
      });
    } else {
      const int first = channel / p.multiplier * p.in_channel;
      for_each_input(p.slide, place.at, [&](int offset, unsigned tap) {
        add(channel, tap, first + offset * p.in_place);
      });
    }
    const T bias = p.epilogue.bias ? p.epilogue.bias[channel] : 0;
    const int at = plane * (Backward ? p.in_channel : p.out_channel) + place.offset;
    PO_EACH_REPEAT(r) sums[r] += bias;
    if constexpr (!Backward) {
      if (p.epilogue.added) {
        PO_EACH_REPEAT(r) sums[r] += p.epilogue.added[samples[r] * p.out_sample + at];
      }
      activate_all(p.epilogue.activation, sums);
    }
    PO_EACH_REPEAT(r) {
      if (r >= samples.count) break;
      p.result[samples[r] * (Backward ? p.in_sample : p.out_sample) + at] = sums[r];
    }
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    depthwise_weight(const __grid_constant__ DepthwiseWeight<T> a) {
  __shared__ T scratch[kThreads];
  __shared__ int shifts[kDepthwiseTaps][3];
  const Depthwise<T>& p = a.conv;
  const Axis<int>(&axes)[3] = p.slide.axes;
  const int thread = threadIdx.x;
  for (int task = blockIdx.x; task < a.tasks; task += gridDim.x) {
    int part = task;
    const int first_tap = peel(part, (p.taps - 1) / kDepthwiseTaps + 1) * kDepthwiseTaps;
    const int channel = peel(part, (a.channels - 1) / a.width + 1) * a.width + thread % a.width;
    const int count = lesser(p.taps - first_tap, kDepthwiseTaps);
    if (thread < count) {
      int tap = first_tap + thread;
#pragma unroll
      for (int d = 2; d >= 0; --d) {
        shifts[thread][d] = peel(tap, axes[d].kernel) * axes[d].dilation.value;
      }
    }
    __syncthreads();

    T sums[kDepthwiseTaps] = {};
    const int end = channel < a.channels ? lesser((part + 1) * a.part_size, a.positions) : 0;
    for (int i = part * a.part_size + thread / a.width; i < end; i += kThreads / a.width) {
      int sample = i, start[3];
#pragma unroll
      for (int d = 2; d >= 0; --d) start[d] = start_of(axes[d], peel(sample, axes[d].out));
      const int place = i - sample * (axes[0].out.value * axes[1].out.value * axes[2].out.value);
      const T dy = p.other[sample * p.out_sample + channel * p.out_channel + place * p.out_place];
      const T* x = p.source + sample * p.in_sample + channel / p.multiplier * p.in_channel;
#pragma unroll
      for (int t = 0; t < kDepthwiseTaps; ++t) {
        if (t >= count) break;
        bool inside = true;
        unsigned offset = 0;
#pragma unroll
        for (int d = 0; d < 3; ++d) {
          const unsigned at = start[d] + shifts[t][d];
          inside &= at < unsigned(axes[d].in.value);
          offset = offset * axes[d].in.value + at;
        }
        sums[t] += dy * (inside ? x[offset * p.in_place] : 0);
      }
    }

    T* dw = p.result + i64(part) * a.channels * p.taps + p.w_origin;
#pragma unroll
    for (int t = 0; t < kDepthwiseTaps; ++t) {
      if (t >= count) break;
      const T sum = column_sum(sums[t], a.width, scratch);
      if (thread < a.width && channel < a.channels) {
        dw[channel * p.w_channel + (first_tap + t) * p.w_tap] = sum;
      }
    }
  }
}

}  // namespace po::cuda
