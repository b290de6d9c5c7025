// im2col and its adjoint. A thread takes one output position, or one input, of a few planes and
// walks its taps, so that neighbouring threads touch neighbouring elements of the columns.
#include "cuda_src/operation.h"

namespace po::cuda {

// The image is (planes, *in), and the columns are (planes, taps, *out).
template <class T, class I, bool ToColumns>
struct Unfold {
  PO_KERNEL("im2col.cu", unfold);
  const T* from;
  T* to;
  Slide<I> slide;
  I planes, taps, threads;
};

}  // namespace po::cuda

#ifdef __CUDACC_RTC__
namespace po::cuda {

template <class T, class I, bool ToColumns>
__global__ void __launch_bounds__(kThreads, 2)
    unfold(const __grid_constant__ Unfold<T, I, ToColumns> a) {
  using U = Unsigned<I>;
  const Slide<I>& slide = a.slide;
  const I columns_block = a.taps * slide.out_block;
  for_each_index(a.threads, [&](I index) {
    const Place<I> place = locate<ToColumns ? Side::kOut : Side::kIn>(slide, index);
    const Repeats<I> planes(place.outer, a.planes);
    I from[kRepeats];
    PO_EACH_REPEAT(r) from[r] = planes[r] * (ToColumns ? slide.in_block : columns_block);
    if constexpr (ToColumns) {
      I to[kRepeats];
      PO_EACH_REPEAT(r) to[r] = planes[r] * columns_block + place.offset;
      // Calls body(the input's offset so far, whether it is real so far) for one axis's taps.
      const auto for_each_tap = [&](int d, U offset, bool real, const auto& body) {
        const Axis<I>& axis = slide.axes[d];
        U i = start_of(axis, place.at[d]);
#pragma unroll 1
        for (I tap = 0; tap < axis.kernel; ++tap, i += axis.dilation.value) {
          body(offset * axis.in.value + i, real && i < U(axis.in.value));
        }
      };
      const auto copy = [&](U input, bool real) {
        T values[kRepeats] = {};
        if (real) PO_EACH_REPEAT(r) values[r] = a.from[from[r] + I(input)];
        // Past the last plane, the thread writes that one's value again.
        PO_EACH_REPEAT(r) a.to[to[r]] = values[r], to[r] += slide.out_block;
      };
      for_each_tap(0, 0, true, [&](U slab, bool real_slab) {
        for_each_tap(1, slab, real_slab,
                     [&](U row, bool real) { for_each_tap(2, row, real, copy); });
      });
    } else {
      T sums[kRepeats] = {};
      for_each_output(slide, place.at, [&](I output, I tap, auto&) {
        PO_EACH_REPEAT(r) sums[r] += a.from[from[r] + tap * slide.out_block + output];
      });
      PO_EACH_REPEAT(r) {
        if (r < planes.count) a.to[planes[r] * slide.in_block + place.offset] = sums[r];
      }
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
  const i64 threads =
      ceil_div(planes, kRepeats) * volume(window, ToColumns ? &WindowAxis::out : &WindowAxis::in);
  with_float_type(call.inputs[0], [&](auto zero) {
    const auto start = [&](auto index) {
      using T = decltype(zero);
      using I = decltype(index);
      launch(session, blocks_for(threads),
             Unfold<T, I, ToColumns>{session.input<T>(0), session.output<T>(0),
                                     slide_of<I>(window, 1), I(planes), I(taps), I(threads)});
    };
    fits_int(window, planes * taps) ? start(int{}) : start(i64{});
  });
}

const Launcher launchers[] = {{"im2col", unfold<true>}, {"col2im", unfold<false>}};

}  // namespace
}  // namespace po::cuda
#endif
