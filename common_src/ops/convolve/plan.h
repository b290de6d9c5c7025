// Turns a batched convolution of two signals or images into a layer's.
//
// Which operand is the filter depends on their sizes, so this happens at each call. Where the
// filter is larger than the result, as in a gradient, the layer's weight gradient does the work.
#pragma once

#include "common_src/ops/conv.h"
#include "common_src/ops/convolve.h"
#include "common_src/strides.h"

namespace po::convolve {

// A tensor with its leading axes sorted by role. Those of other roles have size 1.
struct Arranged : po_tensor {
  Arranged(const po_tensor& from, const Params& params, std::initializer_list<Role> order,
           bool reversed)
      : po_tensor{from.data, from.dtype, 0, own_shape, own_strides} {
    const auto take = [&](int d) {
      own_shape[ndim] = from.shape[d], own_strides[ndim] = from.strides ? from.strides[d] : 0;
      source[ndim++] = d;
    };
    for (const Role role : order) {
      for (int d = 0; d < params.leading; ++d) {
        if (params.roles[d] == role) take(d);
      }
    }
    for (int d = params.leading; d < from.ndim; ++d) {
      take(d);
      if (!reversed) continue;
      data = static_cast<char*>(data) + (from.shape[d] - 1) * from.strides[d];
      own_strides[ndim - 1] = -from.strides[d];
    }
  }
  Arranged(const Arranged&) = delete;

  i64 own_shape[kMostAxes], own_strides[kMostAxes];
  int source[kMostAxes];
};

class Plan {
 public:
  // Results with fewer products than `least_for_weights` always take the forward form.
  Plan(const po_call& call, const Params& params, double least_for_weights)
      : call_(call), params_(params) {
    const po_tensor &a = call.inputs[0], &b = call.inputs[1];
    const auto area = [&](const po_tensor& t) {
      return t.shape[t.ndim - 1] * (params_.rank > 1 ? t.shape[t.ndim - 2] : 1);
    };
    const bool swapped = area(b) > area(a);
    image_ = swapped ? &b : &a, filter_ = swapped ? &a : &b;
    of_image_ = swapped ? kOfSecond : kOfFirst, of_filter_ = swapped ? kOfFirst : kOfSecond;
    sizes = {count(*image_, of_image_),
             count(a, kShared),
             count(a, kSummed),
             count(*filter_, of_filter_),
             {1, 1},
             {1, 1},
             {1, 1},
             *static_cast<const bool*>(call.inputs[2].data),
             true,
             params_.rank > 1};
    for (int d = 1; d <= params_.rank; ++d) {
      sizes.in[2 - d] = image_->shape[a.ndim - d], sizes.taps[2 - d] = filter_->shape[a.ndim - d];
      sizes.out[2 - d] = call.outputs[0].shape[a.ndim - d];
    }
    products = 1.0 * planes() * sizes.channels * area(call.outputs[0]) * area(*filter_);
    for_weights =
        !sizes.full && products >= least_for_weights && area(call.outputs[0]) < area(*filter_);
    // An operand that was reversed, as gradients' are, is turned back rather than copied.
    const po_tensor& turned = for_weights ? *image_ : *filter_;
    const bool backwards = turned.strides[a.ndim - 1] < 0;
    sizes.flip = for_weights == backwards;
    reverse_image_ = for_weights && backwards, reverse_filter_ = for_weights != backwards;
  }

  i64 planes() const { return sizes.samples * sizes.groups * sizes.filters; }
  i64 result_size() const { return planes() * sizes.out[0] * sizes.out[1]; }

  Arranged image() const {
    if (for_weights) return {*image_, params_, {kSummed, kShared, of_image_}, reverse_image_};
    return {*image_, params_, {of_image_, kShared, kSummed}, false};
  }

  Arranged filter() const {
    if (for_weights) return {*filter_, params_, {kSummed, kShared, of_filter_}, reverse_filter_};
    return {*filter_, params_, {kShared, of_filter_, kSummed}, reverse_filter_};
  }

  // The copy from the layer's result to the output, by the output's axes. Returns whether the
  // two differ in order.
  bool to_output(CopyAxis* axes) const {
    const po_tensor& output = call_.outputs[0];
    const Arranged result =
        for_weights ? Arranged{output, params_, {kShared, of_filter_, of_image_}, false}
                    : Arranged{output, params_, {of_image_, kShared, of_filter_}, false};
    for (i64 d = output.ndim - 1, stride = 1; d >= 0; stride *= output.shape[d--]) {
      axes[d] = {output.shape[d], stride, stride};
    }
    bool differ = false;
    for (i64 d = result.ndim - 1, stride = 1; d >= 0; stride *= result.shape[d--]) {
      CopyAxis& axis = axes[result.source[d]];
      differ |= axis.size > 1 && axis.to_stride != stride;
      axis.from_stride = stride;
    }
    return differ;
  }

  conv::Problem problem() const {
    Window window;
    for (int d = 0; d < 2; ++d) {
      const i64 padding = sizes.full * (sizes.taps[d] - 1);
      window[d + 1] = {sizes.in[d], sizes.out[d], sizes.taps[d], 1, 1, padding, padding};
      if (for_weights) std::swap(window[d + 1].out, window[d + 1].kernel);
    }
    return {for_weights ? sizes.channels : sizes.samples,
            sizes.groups,
            for_weights ? sizes.samples : sizes.channels,
            sizes.filters,
            window,
            sizes.flip,
            false,
            params_.may_transform && scipy_would_transform() ? conv::Method::kAuto
                                                             : conv::Method::kDirect,
            Activation::kNone};
  }

  Sizes sizes;
  double products;
  bool for_weights;

 private:
  // Users rely on exact zeros wherever the original gave them, and that convolves each pair of
  // images with SciPy. This is its rule for two dimensions, with the seconds that it has fitted.
  bool scipy_would_transform() const {
    const Sizes& s = sizes;
    const double points = 1.0 * (s.in[0] + s.taps[0] - 1) * (s.in[1] + s.taps[1] - 1);
    const double by_fft = 3 * points * std::log(points) * (s.full ? 1.99817e-9 : 1.85927e-9);
    const double directly =
        1.0 * s.taps[0] * s.taps[1] * s.out[0] * s.out[1] * (s.full ? 1.66174e-8 : 2.11242e-8);
    return by_fft < directly - 1e-4;
  }

  i64 count(const po_tensor& tensor, Role role) const {
    i64 product = 1;
    for (int d = 0; d < params_.leading; ++d) {
      if (params_.roles[d] == role) product *= tensor.shape[d];
    }
    return product;
  }

  const po_call& call_;
  const Params& params_;
  const po_tensor *image_, *filter_;
  Role of_image_, of_filter_;
  bool reverse_image_, reverse_filter_;
};

}  // namespace po::convolve
