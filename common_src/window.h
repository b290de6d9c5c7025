// The geometry of a sliding window, shared by convolution and pooling.
#pragma once

#include <array>

#include "common_src/arithmetic.h"
#include "common_src/options.h"
#include "common_src/shape.h"

namespace po {

// Every window has three axes; a lower rank leaves the leading ones trivial.
inline constexpr int kSpatialAxes = 3;

// Output o reads the inputs o * stride + tap * dilation - before, for tap < kernel.
struct WindowAxis {
  i64 in = 1, out = 1, kernel = 1, stride = 1, dilation = 1, before = 0, after = 0;

  i64 span() const { return dilation * (kernel - 1) + 1; }
  i64 start(i64 o) const { return o * stride - before; }
  // The inputs, padding included, from the first to the last that some outputs read.
  Range inputs_of(Range outputs) const {
    return {start(outputs.begin), start(outputs.end - 1) + span()};
  }
  // The outputs, existing or not, whose span overlaps some inputs.
  Range outputs_of(Range inputs) const {
    return steps_within(-before, stride, {inputs.begin - span() + 1, inputs.end});
  }
  // The taps of an output that fall on some inputs.
  Range taps_within(i64 o, Range inputs) const {
    return steps_within(start(o), dilation, inputs) & Range{0, kernel};
  }
};

using Window = std::array<WindowAxis, kSpatialAxes>;

inline i64 volume(const Window& window, i64 WindowAxis::* size) {
  return checked_product(checked_product(window[0].*size, window[1].*size), window[2].*size);
}

// The options of WindowOp in ops/_window.py, which every sliding window has.
class PO_EXPORT WindowParams {
 public:
  explicit WindowParams(const Options& options);

  int rank;
  bool channels_last;

  int channel_axis() const { return channels_last ? rank + 1 : 1; }
  int spatial_axis(int d) const { return d + (channels_last ? 1 : 2); }
  Shape data_shape(i64 batch, i64 channels, const Window& window, i64 WindowAxis::* size) const;

  // Validates the window over data of shape `x`. Unknown sizes give an unknown `out`.
  Window slide(const Shape& x, const Shape& kernel, bool ceil_mode) const;
  // The same for a transposed convolution, where `x` gives `out` and `in` is found.
  Window slide_back(const Shape& x, const Shape& kernel) const;

 private:
  // The last two are Theano's. kHalf pads by half the span. kLenient is explicit, but a window
  // that does not fit gives no output, or with `ceil_mode` one.
  enum Padding { kExplicit, kSame, kFull, kHalf, kLenient };
  static constexpr const char* kPaddingNames[] = {"explicit", "same", "full", "half", "lenient"};

  WindowAxis read_axis(int d, const Shape& x, const Shape& kernel) const;

  Padding padding_;
  OptionValues stride_, dilation_, before_, after_;
};

// The option "kernel_size", of the operations whose window has no weights.
inline Shape kernel_size(const Options& options) {
  const OptionValues sizes = options.values("kernel_size");
  Shape kernel;
  for (int d = 0; d < sizes.size(); ++d) kernel.append(sizes.integer(d));
  return kernel;
}

}  // namespace po
