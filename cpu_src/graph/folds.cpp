// The primitives that fold a block into the totals of a reduction. Floats are folded in float64.
#include "cpu_src/graph/primitive.h"

namespace po::graph {
namespace {

template <class Total, class T>
PO_INLINE Vec<Total> load_widened(const T* from) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_maskz_cvtps_pd(-1, _mm256_loadu_ps(from));
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_cvtps_pd(_mm_loadu_ps(from));
#endif
  using Narrow = typename VectorOf<T, kLanes<Total>>::unaligned;
  return __builtin_convertvector(*reinterpret_cast<const Narrow*>(from), Vec<Total>);
}

template <class Total, class T, class Join>
PO_INLINE void fold_each(Total* totals, const T* values, i64 count, const T* ahead,
                         const Join& join) {
  i64 i = 0;
  for (; i + kLanes<Total> <= count; i += kLanes<Total>) {
    __builtin_prefetch(ahead + i);
    store(totals + i, join(load(totals + i), load_widened<Total>(values + i)));
  }
  for (; i < count; ++i) totals[i] = join(totals[i], Total(values[i]));
}

template <class Total, class T, class Join>
PO_INLINE Total fold_all(Total total, const T* values, i64 count, const T* ahead,
                         const Join& join) {
  constexpr int lanes = kLanes<Total>, N = kStrip;
  i64 i = 0;
  if (count >= lanes) {
    Vec<Total> partial[N];
    partial[0] = load_widened<Total>(values), i = lanes;
    if (count >= N * lanes) {
      PO_EACH(v) partial[v] = load_widened<Total>(values + v * lanes);
      for (i = N * lanes; i + N * lanes <= count; i += N * lanes) {
        prefetch_strip<N * sizeof(T) / sizeof(Total)>(ahead + i);
        PO_EACH(v) partial[v] = join(partial[v], load_widened<Total>(values + i + v * lanes));
      }
      partial[0] = join(join(partial[0], partial[1]), join(partial[2], partial[3]));
    }
    for (; i + lanes <= count; i += lanes) {
      partial[0] = join(partial[0], load_widened<Total>(values + i));
    }
    total = join(total, Total(across_lanes<Total>(partial[0], join)[0]));
  }
  for (; i < count; ++i) total = join(total, Total(values[i]));
  return total;
}

template <class Total, class T, class Join>
PO_INLINE void fold(const Arguments& a, const Join& join) {
  Total* totals = reinterpret_cast<Total*>(a.result);
  const T* values = a.operands[0].from<T>(0);
  const T* ahead = reinterpret_cast<const T*>(a.ahead);
  const i64 width = a.keeps_rows == a.keeps_columns ? a.count : a.columns;
  for (const T* const end = values + a.count; values < end; values += width, ahead += width) {
    if (a.keeps_columns) {
      fold_each(totals, values, width, ahead, join);
    } else {
      *totals = fold_all(*totals, values, width, ahead, join), ++totals;
    }
  }
}

template <class Total, class T>
struct FoldAdder {
  template <class Join>
  void operator()(const std::string& name, Join join) const {
    static const Join kept = join;
    Adder<T>{list}.add("fold " + name, [](const Arguments& a) { fold<Total, T>(a, kept); });
  }

  Primitives& list;
};

template <class Total, class T>
void add_folds_of(FoldAdder<Total, T> add) {
  add("add", [](auto a, auto b) { return a + b; });
  add("multiply", [](auto a, auto b) { return a * b; });
  add("multiply_nonzero", [](auto a, auto b) { return a == 0 ? b : b == 0 ? a : a * b; });
  add("maximum", [](auto a, auto b) { return maximum(a, b); });
  add("minimum", [](auto a, auto b) { return minimum(a, b); });
  if constexpr (std::is_integral_v<T>) {
    add("and", [](auto a, auto b) { return a & b; });
    add("or", [](auto a, auto b) { return a | b; });
    add("xor", [](auto a, auto b) { return a ^ b; });
  }
}

}  // namespace

void add_folds(Primitives& list) {
  add_folds_of<double, float>({list});
  add_folds_of<double, double>({list});
  add_folds_of<i64, i64>({list});
  add_folds_of<std::uint64_t, std::uint64_t>({list});
}

}  // namespace po::graph
