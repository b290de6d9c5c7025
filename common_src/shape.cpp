#include "common_src/shape.h"

namespace po {
namespace {

std::string dtype_name(i64 dtype) {
  const i64 kind = dtype / 256;
  if (kind == 'b') return "bool";
  const char* name = kind == 'f' ? "float" : kind == 'i' ? "int" : kind == 'u' ? "uint" : "complex";
  return name + std::to_string(dtype % 256 * 8);
}

}  // namespace

i64 Shape::product(int begin, int end) const {
  i64 result = 1;
  for (int d = begin; d < end; ++d) result = checked_product(result, sizes_[d]);
  return result;
}

Shape::operator std::string() const {
  std::string text = "(";
  for (int d = 0; d < rank_; ++d) {
    text += (d ? ", " : "") + (known(sizes_[d]) ? std::to_string(sizes_[d]) : "None");
  }
  return text + (rank_ == 1 ? ",)" : ")");
}

void require_type(const po_tensor& tensor, const char* name, i64 dtype, i64 rank) {
  if (tensor.ndim != rank) {
    fail(PO_TYPE_ERROR, name, " must have ", rank, " dimensions, got ", tensor.ndim);
  }
  if (tensor.dtype != dtype) {
    fail(PO_TYPE_ERROR, name, " must be ", dtype_name(dtype), ", got ", dtype_name(tensor.dtype));
  }
}

Shape require_shape(const Shape& actual, const char* name, const Shape& expected) {
  Shape both = expected;
  bool fits = actual.rank() == expected.rank();
  for (int d = 0; fits && d < actual.rank(); ++d) {
    fits = may_equal(actual[d], expected[d]);
    both[d] = merged(actual[d], expected[d]);
  }
  require(fits, name, " must have shape ", expected, ", got ", actual);
  return both;
}

Shape read_shape(const po_tensor& vector, i64 rank) {
  require_type(vector, "a shape", kDtype<i64>, 1);
  require_shape(vector, "a shape", {rank});
  Shape shape;
  for (i64 d = 0; d < rank; ++d) {
    const char* data = static_cast<const char*>(vector.data);
    shape.append(*reinterpret_cast<const i64*>(data + d * vector.strides[0]));
  }
  return shape;
}

Shape shape_of_gradient(const po_tensor& x_shape, const po_tensor& dy) {
  Shape shape = read_shape(x_shape, dy.ndim);
  if (dy.ndim > 0) shape[0] = dy.shape[0];
  return shape;
}

void set_output(const po_call& call, int index, i64 dtype, const Shape& shape) {
  po_tensor& output = call.outputs[index];
  if (output.dtype != dtype || output.ndim != shape.rank()) {
    fail(PO_TYPE_ERROR, "the inputs give a ", shape.rank(), "-dimensional ", dtype_name(dtype),
         " result, but the graph was built for a ", output.ndim, "-dimensional ",
         dtype_name(output.dtype), " one");
  }
  for (int d = 0; d < shape.rank(); ++d) output.shape[d] = shape[d];
}

}  // namespace po
