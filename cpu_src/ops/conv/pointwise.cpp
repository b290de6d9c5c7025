// A filter of one tap, with no stride or padding: a matrix product on the arrays as they are.
#include "cpu_src/ops/conv/layout.h"
#include "cpu_src/ops/matmul/gemm.h"

namespace po::conv {
namespace {

bool is_pointwise(const Window& window) {
  return std::all_of(window.begin(), window.end(), [](const WindowAxis& axis) {
    return axis.kernel == 1 && axis.stride == 1 && axis.before == 0 && axis.in == axis.out;
  });
}

// Every position of every sample, as one axis.
struct Positions {
  explicit Positions(const Problem& problem)
      : count(problem.batch * volume(problem.window, &WindowAxis::in)),
        run(problem.channels_last ? count : count / problem.batch) {}
  static Spacing in(const DataLayout& layout) { return {layout.strides[3], layout.strides[0]}; }

  i64 count, run;
};

// The target's contiguous axis must be the product's columns.
template <class T>
Gemm<T> layer(const Problem& problem, Direction direction, const T* source, const T* w,
              const T* bias, T* target) {
  const Correlation c(problem, direction);
  const Positions positions(problem);
  const i64 depth = c.source_channels;
  if (problem.channels_last) {
    return {c.groups,
            positions.count,
            c.target_channels,
            depth,
            c.target_channels,
            depth,
            source,
            {c.source.group},
            c.source.strides[3],
            {1},
            w,
            {c.weights.group},
            {c.weights.source},
            {c.weights.target},
            target,
            c.target.group,
            c.target.strides[3],
            {1},
            bias,
            false,
            c.activation};
  }
  return {c.groups,
          c.target_channels,
          positions.count,
          depth,
          positions.run,
          depth,
          w,
          {c.weights.group},
          c.weights.target,
          {c.weights.source},
          source,
          {c.source.group},
          {c.source.channel},
          Positions::in(c.source),
          target,
          c.target.group,
          c.target.channel,
          Positions::in(c.target),
          bias,
          true,
          c.activation};
}

// Either array may give the columns, which have to be packed.
template <class T>
Gemm<T> gradient(const Problem& problem, const T* x, const T* dy, T* dw) {
  const Correlation c(problem, Direction::kWeight);
  const Positions positions(problem);
  struct Side {
    const T* data;
    const DataLayout& layout;
    i64 channels, in_weights;
  };
  const auto product = [&](const Side& a, const Side& b) {
    return Gemm<T>{c.groups,
                   a.channels,
                   b.channels,
                   positions.count,
                   b.channels,
                   positions.run,
                   a.data,
                   {a.layout.group},
                   a.layout.channel,
                   Positions::in(a.layout),
                   b.data,
                   {b.layout.group},
                   Positions::in(b.layout),
                   {b.layout.channel},
                   dw,
                   c.weights.group,
                   a.in_weights,
                   {b.in_weights},
                   nullptr,
                   false,
                   Activation::kNone,
                   true};
  };
  const Side source{x, c.source, c.source_channels, c.weights.source};
  const Side target{dy, c.target, c.target_channels, c.weights.target};
  const Gemm<T> one = product(source, target), other = product(target, source);
  return one.cycles() < other.cycles() ? one : other;
}

template <class T>
double cycles(const Problem& problem, Direction direction) {
  if (!is_pointwise(problem.window)) return kUnsuitable;
  // The other algorithms wait for the memory while they copy, and this one fetches ahead.
  constexpr double kOverlap = 0.8;
  if (direction == Direction::kWeight)
    return kOverlap * gradient<T>(problem, nullptr, nullptr, nullptr).cycles();
  return kOverlap * layer<T>(problem, direction, nullptr, nullptr, nullptr, nullptr).cycles();
}

template <class T, Direction direction>
void correlate(const Problem& problem, const T* source, const T* w, const T* bias, T* target) {
  layer(problem, direction, source, w, bias, target).run();
}

template <class T>
void forward_and_finish(const Problem& problem, const T* x, const T* w,
                        const gemm::Epilogue<T>& epilogue) {
  Gemm<T> product = layer<T>(problem, Direction::kForward, x, w, nullptr, epilogue.result);
  // With groups, a product has only a part of each row.
  if (problem.groups == 1) product.epilogue = &epilogue;
  product.run();
  if (problem.groups > 1) epilogue.finish_rows(epilogue.result, product.rows);
}

}  // namespace

template <class T>
Algorithm<T> pointwise() {
  return {cycles<T>, correlate<T, Direction::kForward>, correlate<T, Direction::kInput>,
          [](const Problem& problem, const T* x, const T* dy, T* dw) {
            gradient(problem, x, dy, dw).run();
          },
          forward_and_finish<T>};
}

template Algorithm<float> pointwise();
template Algorithm<double> pointwise();

}  // namespace po::conv
