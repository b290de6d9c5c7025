// Primitives that do two arithmetic operations, and so spare a block's trip through the cache.
//
// "multiply,add" is (a * b) + c. Both results are rounded, so the bits are those of the two alone.
#include "cpu_src/graph/primitive.h"

namespace po::graph {
namespace {

// Keeps the compiler from fusing the operation that made a value with the one that uses it.
template <class V>
PO_INLINE V rounded(V value) {
#if defined(__SSE2__)
  asm("" : "+v"(value));
#elif defined(__aarch64__)
  asm("" : "+w"(value));
#else
  asm("" : "+m"(value));
#endif
  return value;
}

template <class Body>
void for_each_operation(const Body& body) {
  body("add", [](auto a, auto b) { return a + b; });
  body("subtract", [](auto a, auto b) { return a - b; });
  body("multiply", [](auto a, auto b) { return a * b; });
  body("divide", [](auto a, auto b) { return a / b; });
}

template <class T>
void add_pairs_of(Adder<T> add) {
  using V = Vec<T>;
  for_each_operation([&](std::string first, auto f) {
    for_each_operation([&](const char* second, auto g) {
      add.template vectors<3>(first + "," + second,
                              [=](V a, V b, V c) { return g(rounded(f(a, b)), c); });
    });
  });
}

}  // namespace

void add_pairs(Primitives& list) {
  add_pairs_of<float>({list});
  add_pairs_of<double>({list});
}

}  // namespace po::graph
