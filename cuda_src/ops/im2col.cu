// im2col and its adjoint. A thread takes one output position of a plane, or one input, and walks
// its taps, so that neighbouring threads touch neighbouring elements of the columns.
#include "cuda_src/operation.h"

namespace po::cuda {

// The image is (planes, *in), and the columns are (planes, taps, *out).
template <class T, class I, bool ToColumns>
struct Unfold {
  PO_KERNEL("im2col.cu", unfold);
  const T* from;
  T* to;
  Slide<I> slide;
  I planes, taps;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
namespace po::cuda {

template <class T, class I, bool ToColumns>
__global__ void __launch_bounds__(kThreads, 2)
    unfold(const __grid_constant__ Unfold<T, I, ToColumns> a) {
  const Slide<I>& slide = a.slide;
  for_each_index(a.planes * (ToColumns ? slide.out_block : slide.in_block), [&](I index) {
    const Place<I> place = locate<ToColumns ? Side::kOut : Side::kIn>(slide, index);
    if constexpr (ToColumns) {
      const T* image = a.from + place.outer * slide.in_block;
      T* column = a.to + place.outer * a.taps * slide.out_block + place.offset;
      I done = 0;
      // The taps that the walk skips are padding.
      const auto pad_until = [&](I tap) {
#pragma unroll 1
        for (; done < tap; ++done) column[done * slide.out_block] = 0;
      };
      for_each_input(slide, place.at, [&](I input, I tap) {
        pad_until(tap);
        column[done++ * slide.out_block] = image[input];
      });
      pad_until(a.taps);
    } else {
      const T* columns = a.from + place.outer * a.taps * slide.out_block;
      T sum = 0;
      for_each_output(slide, place.at, [&](I output, I tap, auto&) {
        sum += columns[tap * slide.out_block + output];
      });
      a.to[index] = sum;
    }
  });
}

}  // namespace po::cuda

#else
#include "common_src/ops/im2col.h"

namespace po::cuda {
namespace {

template <bool ToColumns>
void unfold(Session& session, const po_call& call) {
  const Shape x = ToColumns ? call.inputs[0] : call.outputs[0];
  const Window window = columns::Params(call).window(x);
  const i64 planes = x[0] * x[1], taps = volume(window, &WindowAxis::kernel);
  const i64 threads = planes * volume(window, ToColumns ? &WindowAxis::out : &WindowAxis::in);
  with_float_type(call.inputs[0], [&](auto zero) {
    const auto start = [&](auto index) {
      using T = decltype(zero);
      using I = decltype(index);
      launch(session, blocks_for(threads),
             Unfold<T, I, ToColumns>{session.input<T>(0), session.output<T>(0),
                                     slide_of<I>(window, 1), I(planes), I(taps)});
    };
    fits_int(window, planes * taps) ? start(int{}) : start(i64{});
  });
}

const Launcher launchers[] = {{"im2col", unfold<true>}, {"col2im", unfold<false>}};

}  // namespace
}  // namespace po::cuda
#endif
