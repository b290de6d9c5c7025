// The primitives for elementary and special functions.
#include "cpu_src/graph/primitive.h"
#include "cpu_src/simd/elementary.h"

namespace po::graph {
namespace {

template <class T>
void add_elementary(Adder<T> add) {
  using V = Vec<T>;
#define PO_VECTORISED(name) \
  add.template vectors<1, 2>(#name, [](V x) { return elementary::name<T>(x); })
  PO_VECTORISED(exp), PO_VECTORISED(expm1), PO_VECTORISED(log), PO_VECTORISED(log1p);
  PO_VECTORISED(tanh), PO_VECTORISED(sigmoid), PO_VECTORISED(softplus);
  PO_VECTORISED(erf), PO_VECTORISED(erfc);
  add.template vectors<1, 1>("sin", [](V x) { return sine_and_cosine<T>(x)[0]; });
  add.template vectors<1, 1>("cos", [](V x) { return sine_and_cosine<T>(x)[1]; });

  // Rarer ones come from the C library, one at a time.
#define PO_OF_ONE(name) add.template scalars<1>(#name, [](T x) { return std::name(x); })
  PO_OF_ONE(acos), PO_OF_ONE(acosh), PO_OF_ONE(asin), PO_OF_ONE(asinh), PO_OF_ONE(atan);
  PO_OF_ONE(atanh), PO_OF_ONE(cosh), PO_OF_ONE(sinh), PO_OF_ONE(tan), PO_OF_ONE(exp2);
  PO_OF_ONE(log2), PO_OF_ONE(log10);
  add.template scalars<2>("atan2", [](T y, T x) { return std::atan2(y, x); });
  add.template scalars<2>("power", [](T x, T y) { return std::pow(x, y); });
}

// SciPy offers no C function for this.
double trigamma(double x) {
  if (x <= 0 && x == std::floor(x)) return INFINITY;
  if (x < 0) return std::pow(M_PI / std::sin(M_PI * (x - std::rint(x))), 2) - trigamma(1 - x);
  double sum = 0;
  for (; x < 16; x += 1) sum += 1 / (x * x);
  // The asymptotic series, whose coefficients are Bernoulli's numbers.
  const double tail =
      horner<double>(1 / (x * x), -691.0 / 2730, 5.0 / 66, -1.0 / 30, 1.0 / 42, -1.0 / 30, 1.0 / 6);
  return sum + (1 + (0.5 + tail / x) / x) / x;
}

// A function of scipy.special.cython_special. Cython gives each one more argument, a flag.
template <class... Doubles>
void call_scipy(const Arguments& a) {
  const auto function = reinterpret_cast<double (*)(Doubles..., int)>(a.function);
  on_scalars<double>(
      a, [&](Doubles... x) { return function(x..., 0); }, std::index_sequence_for<Doubles...>{});
}

}  // namespace

void add_functions(Primitives& list) {
  add_elementary<float>({list});
  add_elementary<double>({list});
  const Adder<double> doubles{list};
  doubles.scalars<1>("trigamma", [](double x) { return trigamma(x); });
  doubles.add("scipy 1", call_scipy<double>);
  doubles.add("scipy 2", call_scipy<double, double>);
  doubles.add("scipy 3", call_scipy<double, double, double>);
  doubles.add("scipy 4", call_scipy<double, double, double, double>);
}

}  // namespace po::graph
