#include "cuda_src/ops/conv/epilogue.h"

#include "cuda_src/host/launch.h"

namespace po::cuda {

template <class T>
void finish_sums(Session& session, const T* sums, i64 parts, const ChannelView& view,
                 const ConvEpilogue<T>& epilogue, T* result) {
  const i64 size = view.outer * view.channels * view.inner;
  const bool packed =
      are_aligned(sums, result, epilogue.added) && (parts == 1 || size % kPack<T> == 0);
  const bool packed_bias =
      are_aligned(epilogue.bias) && view.inner == 1 && view.channels % kPack<T> == 0;
  launch(session, blocks_for(ceil_div(size, kPack<T>)),
         FinishConv<T>{sums, result, epilogue, parts, size, divisor<i64>(view.channels),
                       divisor<i64>(view.inner), packed, packed_bias});
}

template void finish_sums(Session&, const float*, i64, const ChannelView&,
                          const ConvEpilogue<float>&, float*);
template void finish_sums(Session&, const double*, i64, const ChannelView&,
                          const ConvEpilogue<double>&, double*);

}  // namespace po::cuda
