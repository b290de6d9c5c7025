#include "cpu_src/ops/conv/algorithm.h"

#include "cpu_src/ops/conv/magnitudes.h"
#include "cpu_src/ops/conv/remembered.h"
#include "cpu_src/ops/conv/spanned.h"
#include "cpu_src/simd/copy.h"

namespace po::conv {
namespace {

// Below this, no other algorithm can repay its setting up.
constexpr double kLeastCyclesToChoose = 15e3;

template <class T>
Choice<T> cheapest(const Problem& problem, Direction direction) {
  const auto weigh = [&](Method method, const Algorithm<T>& algorithm) {
    return Choice<T>{method, algorithm, algorithm.cycles(problem, direction)};
  };
  Choice<T> best = weigh(Method::kImplicitGemm, implicit_gemm<T>());
  const bool free = problem.method == Method::kAuto || problem.method == Method::kDirect;
  if (free && best.cycles < kLeastCyclesToChoose) return best;
  const std::pair<Method, Algorithm<T>> others[] = {
      {Method::kPointwise, pointwise<T>()}, {Method::kPlanar, planar<T>()},
      {Method::kDepthwise, depthwise<T>()}, {Method::kPolyphase, polyphase<T>()},
      {Method::kWinograd, winograd<T>()},   {Method::kFft, fft<T>()}};
  for (const auto& [method, algorithm] : others) {
    // Polyphase pads the filter with zeros, which would spread a NaN.
    const bool allowed = problem.method == Method::kAuto ||
                         (free ? sums_plain_products(method) : method == problem.method);
    if (!allowed) continue;
    const Choice<T> other = weigh(method, algorithm);
    if (other.cycles < (free ? best.cycles : kUnsuitable)) best = other;
  }
  return best;
}

template <class T>
Method run_cheapest(Problem problem, Direction direction, const T* first, const T* second,
                    const T* bias, T* result) {
  const auto run = [&](const Choice<T>& choice) {
    const Algorithm<T>& algorithm = choice.algorithm;
    if (direction == Direction::kWeight) {
      algorithm.backward_weight(problem, first, second, result);
    } else {
      (direction == Direction::kInput ? algorithm.backward_input : algorithm.forward)(
          problem, first, second, bias, result);
    }
    return choice.method;
  };
  const Choice<T> cheapest = choose<T>(problem, direction);
  if (sums_plain_products(cheapest.method)) return run(cheapest);
  // A transform's values are up to billions of times larger or smaller than its operands', so near
  // either end of the type's range only plain products will do.
  const Magnitudes<T> operands(problem, direction, first, second);
  if (!operands.are_tiny() && !(overflows([&] { run(cheapest); }) && operands.are_huge())) {
    return cheapest.method;
  }
  problem.method = Method::kDirect;
  return run(choose<T>(problem, direction));
}

}  // namespace

template <class T>
Choice<T> choose(const Problem& problem, Direction direction) {
  return remembered(problem, direction, [&] { return cheapest<T>(problem, direction); });
}

template <class T>
Method compute(const Problem& problem, Direction direction, const T* first, const T* second,
               const T* bias, T* result) {
  Problem joined = with_spanned_axes_as_channels(problem);
  const i64 copies = joined.in_channels / problem.in_channels;
  const bool reverses = problem.flip != joined.flip, of_weights = direction == Direction::kWeight;
  Buffer<T> reversed, repeated;
  if (reverses && !of_weights) {
    const i64 size = problem.groups * problem.out_channels * problem.in_channels *
                     volume(problem.window, &WindowAxis::kernel);
    reversed = Buffer<T>(size);
    std::copy_n(std::exchange(second, reversed.get()), size, reversed.get());
    reverse_filters(problem, reversed.get());
  }
  // A transposed convolution's bias is over the channels that have been multiplied.
  if (bias && copies > 1 && direction == Direction::kInput) {
    const i64 channels = problem.groups * problem.in_channels;
    repeated = Buffer<T>(channels * copies);
    copy_strided(repeated.get(), bias, {{channels, copies, 1}, {copies, 1, 0}});
    bias = repeated.get();
  }
  joined.constant_weights = !of_weights && is_constant(second);
  const Method method = run_cheapest(joined, direction, first, second, bias, result);
  if (reverses && of_weights) reverse_filters(problem, result);
  return method;
}

template Method compute(const Problem&, Direction, const float*, const float*, const float*,
                        float*);
template Method compute(const Problem&, Direction, const double*, const double*, const double*,
                        double*);
template Choice<float> choose(const Problem&, Direction);
template Choice<double> choose(const Problem&, Direction);

}  // namespace po::conv
