// Shapes whose sizes may be unknown, and the checks that validation is written with.
#pragma once

#include <algorithm>

#include "common_src/error.h"

// Applies a macro to every element type that arrays may have.
#define PO_FOR_EACH_TYPE(F) \
  F(float)                  \
  F(double)                 \
  F(int8_t) F(int16_t) F(int32_t) F(int64_t) F(uint8_t) F(uint16_t) F(uint32_t) F(uint64_t)

namespace po {

inline constexpr int kMostAxes = 64;  // NumPy's limit.
inline constexpr i64 kUnknown = -1;

inline bool known(i64 size) { return size >= 0; }
inline bool may_equal(i64 a, i64 b) { return !known(a) || !known(b) || a == b; }
// Of two sizes that may be equal, the known one.
inline i64 merged(i64 a, i64 b) { return std::max(a, b); }

template <class T>
inline constexpr i64 kDtype = 256 * (std::is_floating_point_v<T> ? 'f'
                                     : std::is_signed_v<T>       ? 'i'
                                                                 : 'u') +
                              sizeof(T);
template <>
inline constexpr i64 kDtype<bool> = 256 * 'b' + 1;

inline i64 item_size(const po_tensor& tensor) { return tensor.dtype % 256; }

// Calls body(T{}) for a type with this size, for code that only moves elements.
template <class Body>
void with_item_of_size(i64 bytes, const Body& body) {
  if (bytes == 8) return body(double{});
  if (bytes == 4) return body(float{});
  bytes == 2 ? body(std::uint16_t{}) : body(std::uint8_t{});
}

class Shape {
 public:
  Shape() = default;
  Shape(const i64* sizes, i64 rank) {
    for (i64 d = 0; d < rank; ++d) append(sizes[d]);
  }
  Shape(std::initializer_list<i64> sizes) : Shape(sizes.begin(), sizes.size()) {}
  Shape(const po_tensor& tensor) : Shape(tensor.shape, tensor.ndim) {}

  void append(i64 size) {
    if (rank_ == kMostAxes) fail(PO_TYPE_ERROR, "at most ", kMostAxes, " axes are supported");
    sizes_[rank_++] = size;
  }
  int rank() const { return rank_; }
  i64& operator[](int axis) { return sizes_[axis]; }
  i64 operator[](int axis) const { return sizes_[axis]; }
  // Of the sizes on the axes [begin, end), which must be known.
  PO_EXPORT i64 product(int begin, int end) const;
  i64 elements() const { return product(0, rank_); }
  // As Python prints it, with None for an unknown size.
  PO_EXPORT explicit operator std::string() const;

 private:
  i64 sizes_[kMostAxes];
  int rank_ = 0;
};

// A contiguous array as (outer, channels, inner).
struct ChannelView {
  ChannelView(const Shape& shape, bool channels_last)
      : ChannelView(around(shape, channels_last ? shape.rank() - 1 : 1)) {}
  // With any axis in place of the channels.
  static ChannelView around(const Shape& shape, int axis) {
    return {shape.product(0, axis), shape[axis], shape.product(axis + 1, shape.rank())};
  }
  i64 outer, channels, inner;

 private:
  ChannelView(i64 outer, i64 channels, i64 inner)
      : outer(outer), channels(channels), inner(inner) {}
};

// How errors name the input that a gradient starts from.
inline constexpr const char* kUpstream = "the output's gradient";

// Checks a tensor's type. Python has done so already, unless inputs are trusted.
PO_EXPORT void require_type(const po_tensor& tensor, const char* name, i64 dtype, i64 rank);

// Checks that `actual` may be `expected`, and returns all that the two know.
Shape require_shape(const Shape& actual, const char* name, const Shape& expected);

// Both checks at once.
inline Shape require_like(const po_tensor& tensor, const char* name, i64 dtype,
                          const Shape& shape) {
  require_type(tensor, name, dtype, shape.rank());
  return require_shape(tensor, name, shape);
}

// The shape whose `rank` sizes an int64 vector holds.
Shape read_shape(const po_tensor& vector, i64 rank);

// The same for the data that `dy` flows back to. The batch size is dy's, because
// vectorising a graph folds further axes into it.
Shape shape_of_gradient(const po_tensor& x_shape, const po_tensor& dy);

void set_output(const po_call& call, int index, i64 dtype, const Shape& shape);

}  // namespace po
