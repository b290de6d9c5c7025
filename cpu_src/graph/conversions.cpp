// The primitives that convert between the types of arrays and the types that loops compute in.
#include "common_src/shape.h"
#include "cpu_src/graph/primitive.h"

namespace po::graph {
namespace {

template <class To, class From>
PO_INLINE To converted(From value) {
  if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    // As in NumPy, a negative number wraps around. Only uint64 has values that int64 lacks.
    return std::is_same_v<To, std::uint64_t> && value >= 0x1p63 ? To(value) : To(i64(value));
  } else {
    return To(value);
  }
}

// A bool is handled as its byte, since padding may hold any value.
template <class T>
using Stored = std::conditional_t<std::is_same_v<T, bool>, std::uint8_t, T>;

template <class To, class From>
void convert(const Arguments& a) {
  constexpr bool kIsTruth = std::is_same_v<To, bool> || std::is_same_v<From, bool>;
  for (i64 i = 0; i < a.count; i += kChunk) {
    Stored<To>* const to = reinterpret_cast<Stored<To>*>(a.result) + i;
    Stored<From> from[kChunk];  // A copy, since the result may be the same array.
    std::memcpy(from, a.operands[0].from<Stored<From>>(i), sizeof from);
    _Pragma("GCC unroll 1") for (int k = 0; k < kChunk; ++k) {
      to[k] = kIsTruth ? Stored<To>(from[k] != 0) : converted<Stored<To>>(from[k]);
    }
  }
}

template <class T>
constexpr bool kIsComputedIn = std::is_floating_point_v<T> || sizeof(T) == 8;

template <class To, class From>
void add_conversion(Primitives& list) {
  if constexpr (kIsComputedIn<To> || kIsComputedIn<From>) {
    Adder<From>{list}.add("to " + type_name<To>() + " from", convert<To, From>);
  }
}

template <class To>
void add_conversions_to(Primitives& list) {
#define PO_FROM(From) add_conversion<To, From>(list);
  PO_FOR_EACH_TYPE(PO_FROM) PO_FROM(bool)
}

}  // namespace

void add_conversions(Primitives& list) {
#define PO_TO(To) add_conversions_to<To>(list);
  PO_FOR_EACH_TYPE(PO_TO) PO_TO(bool)
}

}  // namespace po::graph
