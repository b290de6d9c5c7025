#include "cpu_src/ops/matmul/epilogue.h"

#include "cpu_src/operation.h"
#include "cpu_src/ops/activations.h"

namespace po::gemm {

template <class T>
void Epilogue<T>::finish(T* to, const T* sums, i64 sums_row, i64 rows, i64 columns) const {
  const i64 offset = to - result, pitch = row;
  const T* const own_bias = bias ? bias + offset % row : nullptr;
  const auto in = [&](auto* array) { return array ? array + offset : nullptr; };
  const T *const own_added = in(added), *const x = in(slope_at);
  T* const own_total = in(total);
  activations::with_vector_formula<T>(activation, [=](auto formula) {
    for (i64 i = 0; i < rows; ++i) {
      for_each_vector<T>(columns, [&](i64 j, auto count) __attribute__((always_inline)) {
        const i64 at = i * pitch + j;
        Vec<T> value = load(sums + i * sums_row + j, count);
        if (own_bias) value += load(own_bias + j, count);
        if (own_added) value += load(own_added + at, count);
        if (own_total) store(own_total + at, value, count);
        store(to + at, x ? formula.gradient(load(x + at, count), value) : formula.value(value),
              count);
      });
    }
  });
}

template <class T>
void Epilogue<T>::finish_rows(T* first, i64 rows) const {
  const i64 together = ceil_div(1 << 13, row);
  const int threads = threads_for(activations::cycles_of(activation) * rows * row);
  parallel_for(ceil_div(rows, together), threads, [&](i64 task, int) {
    T* const to = first + task * together * row;
    finish(to, to, row, piece(task, together, rows).size(), row);
  });
}

template struct Epilogue<float>;
template struct Epilogue<double>;

}  // namespace po::gemm
