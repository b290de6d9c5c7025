// PyTensor's convolve1d and convolve2d, with any broadcasting and a sum over leading axes.
#pragma once

#include "common_src/base.h"

namespace po::convolve {

// The image is (samples, groups, channels, *in), the filter (groups, filters, channels, *taps) and
// the result (samples, groups, filters, *out). A signal has one row.
struct Sizes {
  i64 samples, groups, channels, filters;
  i64 in[2], taps[2], out[2];
  bool full;
  bool flip;  // Whether the filter is still to be reversed.
  // In two dimensions SciPy multiplies the padding too, which spreads a filter's NaN.
  bool multiplies_padding;
};

// One output, by its definition.
template <class T>
inline T element(const Sizes& s, const T* image, const T* filter, i64 plane, i64 row, i64 column) {
  const i64 area = s.taps[0] * s.taps[1];
  const i64 top = row - s.full * (s.taps[0] - 1), left = column - s.full * (s.taps[1] - 1);
  const i64 begin = left < 0 && !s.multiplies_padding ? -left : 0;
  const i64 end = s.in[1] - left < s.taps[1] && !s.multiplies_padding ? s.in[1] - left : s.taps[1];
  if (plane > 0) {
    image += plane / s.filters * s.channels * s.in[0] * s.in[1];
    filter += plane % (s.groups * s.filters) * s.channels * area;
  }
  double sum = 0;
  for (i64 c = 0; c < s.channels; ++c, image += s.in[0] * s.in[1], filter += area) {
    for (i64 i = 0; i < s.taps[0]; ++i) {
      for (i64 j = begin; j < end; ++j) {
        const i64 y = top + i, x = left + j, tap = i * s.taps[1] + j;
        const bool real = y >= 0 && y < s.in[0] && x >= 0 && x < s.in[1];
        sum += (real ? image[y * s.in[1] + x] : 0) * filter[s.flip ? area - 1 - tap : tap];
      }
    }
  }
  return sum;
}

}  // namespace po::convolve

#ifndef __CUDACC_RTC__
#include "common_src/operation.h"

namespace po::convolve {

// What a leading axis is to the two operands.
enum Role : char { kShared, kSummed, kOfFirst, kOfSecond };
inline constexpr const char* kRoleNames[] = {"shared", "summed", "first", "second"};

struct Params {
  explicit Params(const Options& options)
      : rank(options.integer("rank")), may_transform(options.flag("may_transform")) {
    const OptionValues given = options.values("roles");
    leading = given.size();
    for (int d = 0; d < leading; ++d) roles[d] = given.choice<Role>(d, kRoleNames);
  }

  int rank, leading;  // The axes that are convolved, and those before them.
  bool may_transform;
  Role roles[kMostAxes];
};

// Inputs: the two operands, and whether the mode is "full".
inline void infer(const po_call& call) {
  const Params params(call);
  const po_tensor &a = call.inputs[0], &b = call.inputs[1], &mode = call.inputs[2];
  require_type(a, "in1", a.dtype, params.leading + params.rank);
  require_type(b, "in2", a.dtype, a.ndim);
  require_type(mode, "the mode", kDtype<bool>, 0);
  Shape result;
  for (int d = 0; d < params.leading; ++d) {
    const Role role = params.roles[d];
    const i64 n = a.shape[d], k = b.shape[d];
    if (!(role == kOfFirst ? may_equal(k, 1) : may_equal(n, role == kOfSecond ? 1 : k))) {
      fail(PO_VALUE_ERROR, "in1 and in2 must agree on axis ", d,
           " unless it has a static size of 1, got shapes ", Shape(a), " and ", Shape(b));
    }
    result.append(role == kSummed     ? 1
                  : role == kOfFirst  ? n
                  : role == kOfSecond ? k
                                      : merged(n, k));
  }
  const bool full = mode.data && *static_cast<const bool*>(mode.data);
  bool longer = false, shorter = false;
  for (int d = params.leading; d < a.ndim; ++d) {
    const i64 n = a.shape[d], k = b.shape[d];
    if (n == 0 || k == 0) {
      fail(PO_VALUE_ERROR, "in1 and in2 must not be empty, got shapes ", Shape(a), " and ",
           Shape(b));
    }
    const bool certain = known(n) && known(k) && mode.data;
    result.append(!certain ? kUnknown : full ? n + k - 1 : std::abs(n - k) + 1);
    longer |= certain && n > k, shorter |= certain && n < k;
  }
  if (!full && longer && shorter) {
    fail(PO_VALUE_ERROR, "in 'valid' mode, one of in1 and in2 must be at least as large as the ",
         "other in every dimension, got shapes ", Shape(a), " and ", Shape(b));
  }
  set_output(call, 0, a.dtype, result);
}

PO_VALIDATION("convolve", infer);

}  // namespace po::convolve
#endif
