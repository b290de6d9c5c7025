// PyTensor's convolve1d and convolve2d, with any broadcasting and a sum over leading axes.
#include "cpu_src/operation.h"
#include "cpu_src/ops/conv/algorithm.h"
#include "cpu_src/ops/convolve/plan.h"
#include "cpu_src/ops/convolve/rows.h"

namespace po::convolve {
namespace {

// Up to this many products, setting up a layer's algorithm costs more than scalar loops.
constexpr double kMostScalarProducts = 400;
// The same for plain vector loops along signals.
constexpr double kMostRowProducts = 1 << 15;
// Signals that meet one short filter each share no loads, so a layer gains less on them.
constexpr double kMostPairedProducts = 1 << 19;
constexpr i64 kMostPairedTaps = 1 << 12;

double few_products(const po_call& call) {
  const Options options(call);
  if (options.rank > 1) return kMostScalarProducts;
  const i64 n = call.inputs[0].shape[options.leading], k = call.inputs[1].shape[options.leading];
  const bool full = *static_cast<const bool*>(call.inputs[2].data);
  const bool paired = std::all_of(options.roles, options.roles + options.leading,
                                  [](i64 role) { return role == kShared; });
  const bool is_short = std::min(n, k) <= (full ? std::max(n, k) / 16 : kMostPairedTaps);
  return paired && is_short ? kMostPairedProducts : kMostRowProducts;
}

void infer(const po_call& call) {
  const Options options(call);
  const po_tensor &a = call.inputs[0], &b = call.inputs[1], &mode = call.inputs[2];
  require_type(a, "in1", a.dtype, std::max<i64>(a.ndim, options.rank));
  require_type(b, "in2", a.dtype, a.ndim);
  require_type(mode, "the mode", 256 * 'b' + 1, 0);
  Shape result;
  for (int d = 0; d < options.leading; ++d) {
    const i64 role = options.roles[d], n = a.shape[d], k = b.shape[d];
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
  for (int d = options.leading; d < a.ndim; ++d) {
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

template <class T>
bool all_finite(const T* values, i64 size) {
  Vec<T> zeros{};
  for_each_vector<T>(size, [&](i64 i, auto count) { zeros += load(values + i, count) * 0; });
  return sum_lanes<T>(zeros) == 0;
}

template <class T>
void by_definition(const Plan& plan, const T* image, const T* filter, T* result) {
  const Sizes& s = plan.sizes;
  for (i64 plane = 0; plane < plan.planes(); ++plane) {
    for (i64 row = 0; row < s.out[0]; ++row) {
      for (i64 column = 0; column < s.out[1]; ++column) {
        *result++ = element(s, image, filter, plane, row, column);
      }
    }
  }
}

template <class T>
void as_layer(const Plan& plan, const T* image, const T* filter, T* result) {
  conv::Problem problem = plan.problem();
  const auto attempt = [&] {
    const auto direction = plan.for_weights ? conv::Direction::kWeight : conv::Direction::kForward;
    const conv::Method used = conv::compute<T>(problem, direction, image, filter, nullptr, result);
    return used < conv::Method::kPolyphase || all_finite(result, plan.result_size());
  };
  // A transform spreads a NaN, which the original may have kept in its window.
  if (!attempt()) problem.method = conv::Method::kPlain, attempt();
}

template <class T>
void run(const po_call& call) {
  const bool is_signal = Options(call).rank == 1;
  const double few = few_products(call);
  const Plan plan(call, few);
  const Sizes& s = plan.sizes;
  const Contiguous<T> image(plan.image()), filter(plan.filter());
  CopyAxis axes[kMostAxes];
  const Buffer<T> unordered = plan.to_output(axes) ? Buffer<T>(plan.result_size()) : Buffer<T>();
  T *const output = output_data<T>(call, 0), *const result =
                                                 unordered.get() ? unordered.get() : output;
  if (is_signal && plan.products < few) {
    along_rows(plan, image.get(), filter.get(), result);
    // A layer leaves the product of a non-finite weight with padding unspecified.
  } else if (plan.products < few ||
             (s.full && !all_finite(filter.get(),
                                    s.groups * s.filters * s.channels * s.taps[0] * s.taps[1]))) {
    by_definition(plan, image.get(), filter.get(), result);
  } else if (is_signal && s.full && s.channels == 1 && 4 * s.taps[1] > s.in[1]) {
    by_overlap(plan, image.get(), filter.get(), result);
  } else {
    as_layer(plan, image.get(), filter.get(), result);
  }
  if (result != output) copy_strided(output, result, axes, call.outputs[0].ndim);
}

const Registration kernel("convolve", infer, [](const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) { run<decltype(zero)>(call); });
});

}  // namespace
}  // namespace po::convolve
