#include "conv/algorithm.h"

#include "conv/magnitudes.h"
#include "conv/remembered.h"

namespace po::conv {
namespace {

// Below this, no other algorithm can repay its setting up.
constexpr double kLeastCyclesToChoose = 15e3;

template <class T>
Choice<T> cheapest(const Problem& problem, Direction direction) {
  const auto weigh = [&](Method method, const Algorithm<T>& algorithm) {
    return Choice<T>{method, algorithm, algorithm.cycles(problem, direction)};
  };
  Choice<T> best = weigh(Method::kDirect, direct<T>());
  const bool free = problem.method == Method::kAuto || problem.method == Method::kPlain;
  if (free && best.cycles < kLeastCyclesToChoose) return best;
  const std::pair<Method, Algorithm<T>> others[] = {
      {Method::kPointwise, pointwise<T>()}, {Method::kPlanar, planar<T>()},
      {Method::kDepthwise, depthwise<T>()}, {Method::kPolyphase, polyphase<T>()},
      {Method::kWinograd, winograd<T>()},   {Method::kFft, fft<T>()}};
  for (const auto& [method, algorithm] : others) {
    // Polyphase pads the filter with zeros, which would spread a NaN.
    const bool allowed = problem.method == Method::kAuto ||
                         (free ? method < Method::kPolyphase : method == problem.method);
    if (!allowed) continue;
    const Choice<T> other = weigh(method, algorithm);
    if (other.cycles < (free ? best.cycles : kUnsuitable)) best = other;
  }
  return best;
}

}  // namespace

template <class T>
Choice<T> choose(const Problem& problem, Direction direction) {
  return remembered(problem, direction, [&] { return cheapest<T>(problem, direction); });
}

template <class T>
Method compute(Problem problem, Direction direction, const T* first, const T* second, const T* bias,
               T* result) {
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
  if (cheapest.method < Method::kPolyphase) return run(cheapest);
  // A transform's values are up to billions of times larger or smaller than its operands', so near
  // either end of the type's range only plain products will do.
  const Magnitudes<T> operands(problem, direction, first, second);
  if (!operands.are_tiny() && !(overflows([&] { run(cheapest); }) && operands.are_huge())) {
    return cheapest.method;
  }
  problem.method = Method::kPlain;
  return run(choose<T>(problem, direction));
}

template Method compute(Problem, Direction, const float*, const float*, const float*, float*);
template Method compute(Problem, Direction, const double*, const double*, const double*, double*);
template Choice<float> choose(const Problem&, Direction);
template Choice<double> choose(const Problem&, Direction);

}  // namespace po::conv
