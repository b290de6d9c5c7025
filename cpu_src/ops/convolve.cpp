// PyTensor's convolve1d and convolve2d, with any broadcasting and a sum over leading axes.
#include "common_src/ops/convolve/plan.h"
#include "cpu_src/operation.h"
#include "cpu_src/ops/conv/algorithm.h"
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

double few_products(const po_call& call, const Params& params) {
  if (params.rank > 1) return kMostScalarProducts;
  const i64 n = call.inputs[0].shape[params.leading], k = call.inputs[1].shape[params.leading];
  const bool full = *static_cast<const bool*>(call.inputs[2].data);
  const bool paired = std::all_of(params.roles, params.roles + params.leading,
                                  [](Role role) { return role == kShared; });
  const bool is_short = std::min(n, k) <= (full ? std::max(n, k) / 16 : kMostPairedTaps);
  return paired && is_short ? kMostPairedProducts : kMostRowProducts;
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
    return conv::sums_plain_products(used) || all_finite(result, plan.result_size());
  };
  // A transform spreads a NaN, which the original may have kept in its window.
  if (!attempt()) problem.method = conv::Method::kDirect, attempt();
}

template <class T>
void run(const po_call& call) {
  const Params params(call);
  const bool is_signal = params.rank == 1;
  const double few = few_products(call, params);
  const Plan plan(call, params, few);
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

const CpuKernel kernel("convolve", [](const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) { run<decltype(zero)>(call); });
});

}  // namespace
}  // namespace po::convolve
