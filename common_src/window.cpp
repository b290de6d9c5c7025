#include "common_src/window.h"

namespace po {
namespace {

// Python holds the options to this too, so that sums of a few lengths cannot overflow.
constexpr i64 kLongest = i64{1} << 50;

}  // namespace

WindowParams::WindowParams(const Options& options)
    : channels_last(options.flag("channels_last")),
      padding_(options.choice<Padding>("padding_mode", kPaddingNames)),
      stride_(options.values("stride")),
      dilation_(options.values("dilation")),
      before_(options.values("pad_before")),
      after_(options.values("pad_after")) {
  rank = stride_.size();
}

Shape WindowParams::data_shape(i64 batch, i64 channels, const Window& window,
                               i64 WindowAxis::* size) const {
  Shape shape{batch};
  if (!channels_last) shape.append(channels);
  for (int d = kSpatialAxes - rank; d < kSpatialAxes; ++d) shape.append(window[d].*size);
  if (channels_last) shape.append(channels);
  return shape;
}

WindowAxis WindowParams::read_axis(int d, const Shape& x, const Shape& kernel) const {
  WindowAxis axis{x[spatial_axis(d)], kUnknown, kernel[d]};
  axis.stride = stride_.integer(d), axis.dilation = dilation_.integer(d);
  axis.before = before_.integer(d), axis.after = after_.integer(d);
  require(axis.in != 0, "x must have no empty spatial axis, got shape ", x);
  require(axis.in <= kLongest, "x must have no spatial axis above 2**50, got shape ", x);
  require(axis.kernel != 0, "w must have no empty kernel axis, got a kernel of ", kernel);
  require(axis.kernel - 1 <= kLongest / axis.dilation, "a kernel of ", kernel, " with dilation ",
          axis.dilation, " must span at most 2**50 elements");
  if ((padding_ == kFull || padding_ == kHalf) && known(axis.kernel)) {
    const i64 each_side = padding_ == kFull ? axis.span() - 1 : axis.span() / 2;
    axis.before += each_side;
    axis.after += each_side;
  }
  return axis;
}

Window WindowParams::slide(const Shape& x, const Shape& kernel, bool ceil_mode) const {
  Window window;
  for (int d = 0; d < rank; ++d) {
    WindowAxis& axis = window[kSpatialAxes - rank + d] = read_axis(d, x, kernel);
    if (!known(axis.in)) continue;
    if (padding_ == kSame) axis.out = ceil_div(axis.in, axis.stride);
    if (!known(axis.kernel)) continue;
    if (padding_ == kSame) {
      const i64 total = std::max<i64>(0, (axis.out - 1) * axis.stride + axis.span() - axis.in);
      axis.before = total / 2;
      axis.after = total - axis.before;
      continue;
    }
    const i64 padded = axis.in + axis.before + axis.after;
    axis.out = (ceil_mode ? ceil_div : floor_div)(padded - axis.span(), axis.stride) + 1;
    if (ceil_mode && axis.start(axis.out - 1) >= axis.in) --axis.out;
    if (padding_ == kLenient) axis.out = std::max<i64>(axis.out, ceil_mode);
    require(axis.out > 0 || padding_ == kLenient, "the kernel must fit in x, but on spatial axis ",
            d, " it spans ", axis.span(), " and x has size ", axis.in, " (", padded,
            " with padding)");
  }
  return window;
}

Window WindowParams::slide_back(const Shape& x, const Shape& kernel) const {
  Window window;
  for (int d = 0; d < rank; ++d) {
    WindowAxis& axis = window[kSpatialAxes - rank + d] = read_axis(d, x, kernel);
    std::swap(axis.in, axis.out);
    if (!known(axis.out)) continue;
    if (axis.out > kLongest / axis.stride) {
      fail(PO_MEMORY_ERROR, "cannot allocate the output: x has size ", axis.out,
           " on spatial axis ", d, " and the stride is ", axis.stride);
    }
    if (padding_ == kSame) axis.in = axis.out * axis.stride;
    if (!known(axis.kernel)) continue;
    if (padding_ == kSame) {
      axis.before = std::max<i64>(0, axis.span() - axis.stride) / 2;
      continue;
    }
    axis.in = (axis.out - 1) * axis.stride + axis.span() - axis.before - axis.after;
    require(axis.in > 0, "padding must leave an output, but on spatial axis ", d,
            " it leaves a size of ", axis.in, " for x of shape ", x);
  }
  return window;
}

}  // namespace po
