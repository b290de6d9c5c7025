// A convolution's epilogue as a pass of its own, after split sums or cuDNN: a thread for each pack.
#include "cuda_src/ops/conv/epilogue.cuh"

namespace po::cuda {

// Past the `count` values that exist, the last one is repeated.
template <class T>
PO_DEVICE Pack<T, kPack<T>> load_up_to(const T* from, int count, bool packed) {
  if (packed) return load_pack<kPack<T>>(from);
  Pack<T, kPack<T>> values;
#pragma unroll
  for (int k = 0; k < kPack<T>; ++k) values.at[k] = from[lesser(k, count - 1)];
  return values;
}

template <class T>
PO_DEVICE Pack<T, kPack<T>> load_biases(const FinishConv<T>& a, i64 first) {
  i64 place = peel(first, a.inner), channel = peel(first, a.channels);
  if (a.packed_bias) return load_pack<kPack<T>>(a.epilogue.bias + channel);
  Pack<T, kPack<T>> biases;
  T bias = a.epilogue.bias[channel];
#pragma unroll
  for (int k = 0; k < kPack<T>; ++k) biases.at[k] = bias;
  if (place + kPack<T> <= a.inner.value) return biases;
#pragma unroll
  for (int k = 1; k < kPack<T>; ++k) {
    if (++place == a.inner.value) {
      place = 0, channel = channel + 1 == a.channels.value ? 0 : channel + 1;
      bias = a.epilogue.bias[channel];
    }
    biases.at[k] = bias;
  }
  return biases;
}

template <class T>
__global__ void __launch_bounds__(kThreads) finish_conv(const __grid_constant__ FinishConv<T> a) {
  constexpr int N = kPack<T>;
  for_each_index((a.size + N - 1) / N, [&](i64 index) {
    const i64 first = index * N;
    const int count = lesser<i64>(a.size - first, N);
    const bool packed = a.packed && count == N;
    Pack<T, N> total = load_up_to(a.sums + first, count, packed);
    const auto add = [&](const Pack<T, N>& terms) {
#pragma unroll
      for (int k = 0; k < N; ++k) total.at[k] += terms.at[k];
    };
#pragma unroll 2
    for (i64 part = 1; part < a.parts; ++part) {
      add(load_up_to(a.sums + part * a.size + first, count, packed));
    }
    if (a.epilogue.bias) add(load_biases(a, first));
    if (a.epilogue.added) add(load_up_to(a.epilogue.added + first, count, packed));
    activate_all(a.epilogue.activation, total.at);
    if (packed) return store_pack(a.result + first, total);
#pragma unroll
    for (int k = 0; k < N; ++k) {
      if (k < count) a.result[first + k] = total.at[k];
    }
  });
}

}  // namespace po::cuda
