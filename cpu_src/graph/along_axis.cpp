// Running sums and products, and the position of a maximum. The input is dense, with the axes
// (outer, along, inner), and is float32, float64, int64 or uint64.
#include "cpu_src/operation.h"

namespace po::graph {
namespace {

constexpr i64 kMostColumns = 1024;

// Calls body(the first element, the number of its row, some columns) until all are covered.
template <class Body>
void for_each_band(const po_tensor& x, const Body& body) {
  const i64 outer = x.shape[0], along = x.shape[1], inner = x.shape[2];
  const i64 bands = ceil_div(inner, kMostColumns), step = ceil_div(1 << 14, along * inner);
  const int threads = threads_for(2.0 * outer * along * inner);
  const auto run = [&](auto zero) {
    parallel_for(ceil_div(outer, step) * bands, threads, [&](i64 task, int) {
      const Range rows = piece(task / bands, step, outer);
      for (i64 row = rows.begin; row < rows.end; ++row) {
        body(static_cast<const decltype(zero)*>(x.data) + row * along * inner, row,
             piece(task % bands, kMostColumns, inner));
      }
    });
  };
  if (x.dtype == kDtype<i64>) return run(i64{});
  if (x.dtype == kDtype<std::uint64_t>) return run(std::uint64_t{});
  with_float_type(x, run);
}

template <bool kAdds>
void accumulate(const po_call& call) {
  const i64 along = call.inputs[0].shape[1], inner = call.inputs[0].shape[2];
  for_each_band(call.inputs[0], [&](const auto* x, i64 row, Range columns) {
    using T = std::decay_t<decltype(*x)>;
    T* y = output_data<T>(call, 0) + row * along * inner;
    std::copy(x + columns.begin, x + columns.end, y + columns.begin);
    if (inner == 1) {
      T total = *x;
      for (i64 i = 1; i < along; ++i) y[i] = total = kAdds ? total + x[i] : total * x[i];
      return;
    }
    for (i64 i = inner; i < along * inner; i += inner) {
      for (i64 j = i + columns.begin; j < i + columns.end; ++j) {
        y[j] = kAdds ? y[j - inner] + x[j] : y[j - inner] * x[j];
      }
    }
  });
}

// The first of equal maxima wins, and so does the first NaN.
void argmax(const po_call& call) {
  const i64 along = call.inputs[0].shape[1], inner = call.inputs[0].shape[2];
  for_each_band(call.inputs[0], [&](const auto* x, i64 row, Range columns) {
    i64* const places = output_data<i64>(call, 0) + row * inner + columns.begin;
    std::decay_t<decltype(*x)> best[kMostColumns];
    x += columns.begin;
    std::copy_n(x, columns.size(), best), std::fill_n(places, columns.size(), 0);
    for (i64 i = 1; i < along; ++i) {
      for (i64 j = 0; j < columns.size(); ++j) {
        const auto value = x[i * inner + j];
        if (!(value <= best[j]) && best[j] == best[j]) best[j] = value, places[j] = i;
      }
    }
  });
}

const CpuKernel kernels[] = {{"cumulative_add", accumulate<true>},
                             {"cumulative_mul", accumulate<false>},
                             {"argmax", argmax}};

}  // namespace
}  // namespace po::graph
