// The interface behind which each algorithm lives, and the rule that chooses among them.
#pragma once

#include <limits>

#include "common_src/ops/conv.h"
#include "cpu_src/simd/activation.h"
#include "cpu_src/simd/vector.h"

namespace po::gemm {
template <class T>
struct Epilogue;
}

namespace po::conv {

enum class Direction { kForward, kInput, kWeight };

inline constexpr double kUnsuitable = std::numeric_limits<double>::infinity();
// Cycles per vector, for the cost rules: a copy and a transposing copy within the cache, and a
// trip to or from memory.
inline constexpr double kCopyCycles = 2, kTransposeCycles = 6;
inline constexpr double kMemoryCycles = kVectorBytes / 4.0;

// No size is zero. A bias may be null. Only `forward` applies the problem's activation.
template <class T>
struct Algorithm {
  // A rough cost on one core, or kUnsuitable. It must not depend on the thread count.
  double (*cycles)(const Problem&, Direction);
  void (*forward)(const Problem&, const T* x, const T* w, const T* bias, T* y);
  // With a bias over x's channels, this is the transposed convolution.
  void (*backward_input)(const Problem&, const T* dy, const T* w, const T* bias, T* dx);
  void (*backward_weight)(const Problem&, const T* x, const T* dy, T* dw);
  // Only some have this, for channels last. The epilogue holds y and the bias.
  void (*forward_and_finish)(const Problem&, const T* x, const T* w,
                             const gemm::Epilogue<T>&) = nullptr;
};

// From a class that is made for one problem and direction, and has these three methods.
template <class T, class Planned>
Algorithm<T> algorithm_of() {
  return {[](const Problem& p, Direction direction) { return Planned(p, direction).cycles(); },
          [](const Problem& p, const T* x, const T* w, const T* bias, T* y) {
            Planned(p, Direction::kForward).correlate(x, w, bias, y);
          },
          [](const Problem& p, const T* dy, const T* w, const T* bias, T* dx) {
            Planned(p, Direction::kInput).correlate(dy, w, bias, dx);
          },
          [](const Problem& p, const T* x, const T* dy, T* dw) {
            Planned(p, Direction::kWeight).differentiate(x, dy, dw);
          }};
}

template <class T>
Algorithm<T> implicit_gemm();
template <class T>
Algorithm<T> pointwise();
template <class T>
Algorithm<T> planar();
template <class T>
Algorithm<T> depthwise();
template <class T>
Algorithm<T> polyphase();
template <class T>
Algorithm<T> winograd();
template <class T>
Algorithm<T> fft();

template <class T>
struct Choice {
  Method method;
  Algorithm<T> algorithm;
  double cycles;
};

// The cheapest one that the problem's `method` allows.
template <class T>
Choice<T> choose(const Problem& problem, Direction direction);

// Runs the chosen algorithm on x and w, dy and w, or x and dy. A weight gradient takes no bias.
// Returns the method that gave the result.
template <class T>
Method compute(const Problem& problem, Direction direction, const T* first, const T* second,
               const T* bias, T* result);

// The kernel of the operation "conv".
void run_forward(const po_call& call);

// The problem of stride 1 that `polyphase` hands on.
Problem by_phases(const Problem& problem, int item_size);

}  // namespace po::conv
