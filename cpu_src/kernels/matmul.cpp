// A product of two matrices with any strides, for the dense layers of a network.
#include "common/gemm.h"
#include "common/operation.h"

namespace po {
namespace {

void infer(const po_call& call) {
  const po_tensor &a = call.inputs[0], &b = call.inputs[1];
  require_type(a, "the first matrix", a.dtype, 2);
  require_type(b, "the second matrix", a.dtype, 2);
  require(may_equal(a.shape[1], b.shape[0]), "shapes ", Shape(a), " and ", Shape(b),
          " are not aligned");
  set_output(call, 0, a.dtype, {a.shape[0], b.shape[1]});
}

template <class T>
struct Matrix {
  const T* data;
  i64 rows, columns, row, column;

  Matrix transposed() const { return {data, columns, rows, column, row}; }
};

template <class T>
Gemm<T> product(const Matrix<T>& a, const Matrix<T>& b, T* c, i64 c_row, i64 c_column) {
  return {1,     a.rows,     b.columns, a.columns, b.columns,         a.columns,  a.data, 0,
          a.row, {a.column}, b.data,    0,         {b.row},           {b.column}, c,      0,
          c_row, {c_column}, nullptr,   false,     Activation::kNone, true};
}

template <class T>
void run(const po_call& call) {
  const auto matrix = [](const po_tensor& t) {
    constexpr i64 item = sizeof(T);
    return Matrix<T>{static_cast<const T*>(t.data), t.shape[0], t.shape[1], t.strides[0] / item,
                     t.strides[1] / item};
  };
  const Matrix<T> a = matrix(call.inputs[0]), b = matrix(call.inputs[1]);
  T* const c = output_data<T>(call, 0);
  if (a.columns == 0) return void(std::fill_n(c, a.rows * b.columns, 0));
  // Only the second operand is packed, so the transposed product may be the cheaper.
  const Gemm<T> one = product(a, b, c, b.columns, 1);
  const Gemm<T> other = product(b.transposed(), a.transposed(), c, 1, b.columns);
  (one.cycles() <= other.cycles() ? one : other).run();
}

const Registration kernel("matmul", infer, [](const po_call& call) {
  with_float_type(call.inputs[0], [&](auto zero) { run<decltype(zero)>(call); });
});

}  // namespace
}  // namespace po
