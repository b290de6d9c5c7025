// Attention: y = softmax(scale * q k^T + mask) v, for stacks of matrices whose leading axes
// broadcast. One matrix of each stack makes a "head".
//
// No kernel stores the weights. The forward pass keeps two statistics for each query: its highest
// score, and 1 / sum(exp(score - highest)). The gradients compute the weights again from those. A
// single log-sum-exp would not do, as it loses the sum beside a mask of -1e9.
#pragma once

#include "common_src/base.h"

// Unrolled, the loops over axes would multiply the time that NVRTC takes.
#ifdef __CUDA_ARCH__
#define PO_ROLLED _Pragma("unroll 1")
#else
#define PO_ROLLED
#endif

namespace po::attention {

inline constexpr int kMostLeading = 16;

// Strides are in elements, and 0 on an axis that is broadcast.
template <class T>
struct Matrix {
  T* data;
  i64 row, column;

  T& operator()(i64 i, i64 j) const { return data[i * row + j * column]; }
  Matrix from(i64 i, i64 j = 0) const { return {data + i * row + j * column, row, column}; }
};

template <class T>
struct Stack {
  Matrix<T> first;
  i64 leading[kMostLeading];
};

// Axes are counted from the end here, and a set of them is a number with those bits set.
struct Heads {
  int rank;
  i64 sizes[kMostLeading];

  template <class T>
  Matrix<T> of(const Stack<T>& stack, i64 head) const {
    Matrix<T> matrix = stack.first;
    PO_ROLLED for (int d = 0; d < rank; head /= sizes[d++]) matrix.data +=
        head % sizes[d] * stack.leading[d];
    return matrix;
  }

  i64 count(i64 axes = -1) const {
    i64 product = 1;
    PO_ROLLED for (int d = 0; d < rank; ++d) product *= axes >> d & 1 ? sizes[d] : 1;
    return product;
  }

  // The head that has the flat index `inside` on these axes, and `outside` on the others.
  i64 joined(i64 axes, i64 inside, i64 outside) const {
    i64 head = 0, step = 1;
    PO_ROLLED for (int d = 0; d < rank; step *= sizes[d++]) {
      const bool is_inside = axes >> d & 1;
      const i64 index = is_inside ? inside : outside, rest = index / sizes[d];
      head += (index - rest * sizes[d]) * step;
      inside = is_inside ? rest : inside, outside = is_inside ? outside : rest;
    }
    return head;
  }
};

template <class T>
struct Problem {
  Heads heads;
  i64 queries, keys, depth, width;  // q and k have `depth` columns, and v has `width`.
  T scale;
  bool causal;
  Stack<const T> q, k, v, y, statistics, dy;  // The last three are only for the gradients.
  // At most one of these masks has data.
  Stack<const T> added;
  Stack<const unsigned char> allowed;

  bool has_mask() const { return added.first.data || allowed.first.data; }
};

// The axes that the mask's gradient is summed over.
struct Summed {
  bool keys, queries;
  i64 heads;
};

}  // namespace po::attention

#ifndef __CUDACC_RTC__
#include <cmath>

#include "common_src/operation.h"

namespace po::attention {

// The inputs are q, k and v; for a gradient also y, its statistics and dy; and last, any mask.
inline int mask_index(const po_call& call) { return call.n_inputs % 3 ? call.n_inputs - 1 : -1; }

struct Params {
  explicit Params(const Options& options)
      : causal(options.flag("causal")),
        scale(options.values("scale")),
        broadcast(options.values("broadcast")) {}

  bool causal;
  OptionValues scale;      // Empty for the default.
  OptionValues broadcast;  // For each input, the axes that its type says have size 1.
};

inline Summed summed_axes(const Options& options) {
  const i64 axes = options.integer("summed");
  return {bool(axes & 1), bool(axes & 2), axes >> 2};
}

// An axis counted from the end, as 0, 1, ...
inline i64 size_from_end(const po_tensor& tensor, int axis) {
  return axis < tensor.ndim ? tensor.shape[tensor.ndim - 1 - axis] : 1;
}

struct Sizes {
  explicit Sizes(const po_call& call) {
    const Params params(call);
    const po_tensor &q = call.inputs[0], &k = call.inputs[1], &v = call.inputs[2];
    const int mask = mask_index(call);
    const char* const names[] = {"q", "k", "v", "the output", "its statistics", kUpstream};
    const auto name = [&](int i) { return i == mask ? "mask" : names[i]; };
    heads.rank = 0;
    for (int i = 0; i < call.n_inputs; ++i) {
      const po_tensor& x = call.inputs[i];
      const bool is_boolean = i == mask && x.dtype == kDtype<bool>;
      const i64 rank = std::clamp<i64>(x.ndim, 2, kMostLeading + 2);
      require_type(x, name(i), is_boolean ? x.dtype : q.dtype, rank);
      heads.rank = std::max<int>(heads.rank, rank - 2);
    }
    const auto has = [&](int i, int axis) {
      return axis < call.inputs[i].ndim && !(params.broadcast.integer(i) >> axis & 1);
    };
    const auto agree = [&](const po_tensor& a, const char* pair, const po_tensor& b, int axis) {
      const i64 first = size_from_end(a, axis), second = size_from_end(b, axis);
      if (may_equal(first, second)) return merged(first, second);
      fail(PO_VALUE_ERROR, pair, " must have the same ", axis ? "length" : "depth", ", got shapes ",
           Shape(a), " and ", Shape(b));
    };
    depth = agree(q, "q and k", k, 0), keys = agree(k, "k and v", v, 1);
    queries = size_from_end(q, 1), width = size_from_end(v, 0);

    const auto broadcast = [&](int i, int axis, i64& size) {
      const i64 own = size_from_end(call.inputs[i], axis);
      if (!has(i, axis)) {
        require(may_equal(own, 1), name(i), " must have size 1 on axis ", -1 - axis, ", got ", own);
        return;
      }
      require(may_equal(own, size), name(i), " must have size ", size, " on axis ", -1 - axis,
              ", got ", own,
              own == 1 || size == 1 ? ". Only an axis whose static size is 1 is broadcast" : "");
      size = merged(own, size);
    };
    for (int d = 0; d < heads.rank; ++d) {
      bool is_had = false;
      heads.sizes[d] = kUnknown;
      for (int i = 0; i < call.n_inputs; ++i) {
        broadcast(i, d + 2, heads.sizes[d]);
        is_had |= has(i, d + 2);
      }
      if (!is_had) heads.sizes[d] = 1;
    }
    if (mask >= 0) broadcast(mask, 0, keys), broadcast(mask, 1, queries);
    for (int i = 3; i < call.n_inputs && i != mask; ++i) {
      const po_tensor& x = call.inputs[i];
      const i64 rows = i == 4 ? 2 : queries, columns = i == 4 ? queries : width;
      if (may_equal(size_from_end(x, 1), rows) && may_equal(size_from_end(x, 0), columns)) continue;
      fail(PO_VALUE_ERROR, name(i), " must end in the sizes ", Shape{rows, columns}, ", got shape ",
           Shape(x));
    }
  }

  // Of a stack of such matrices.
  Shape shape(i64 rows, i64 columns, i64 summed_heads = 0) const {
    Shape result;
    for (int d = heads.rank - 1; d >= 0; --d)
      result.append(summed_heads >> d & 1 ? 1 : heads.sizes[d]);
    result.append(rows), result.append(columns);
    return result;
  }

  Heads heads;
  i64 queries, keys, depth, width;
};

// `stride(d)` is in elements.
template <class T, class Stride>
Stack<T> stack_of(T* data, const po_tensor& tensor, const Stride& stride) {
  const auto step = [&](int axis) -> i64 {
    return size_from_end(tensor, axis) == 1 ? 0 : stride(tensor.ndim - 1 - axis);
  };
  Stack<T> stack{{data, step(1), step(0)}, {}};
  for (int d = 0; d + 2 < tensor.ndim; ++d) stack.leading[d] = step(d + 2);
  return stack;
}

template <class T>
Stack<T> dense_stack(T* data, const po_tensor& tensor) {
  const Shape shape(tensor);
  return stack_of(data, tensor, [&](int d) { return shape.product(d + 1, shape.rank()); });
}

// `read(index, Element{})` gives an input as a Stack.
template <class T, class Read>
Problem<T> problem_of(const po_call& call, const Read& read) {
  const Params params(call);
  const Sizes sizes(call);
  Problem<T> p{};
  p.heads = sizes.heads, p.queries = sizes.queries, p.keys = sizes.keys;
  p.depth = sizes.depth, p.width = sizes.width, p.causal = params.causal;
  p.scale =
      params.scale.size() ? params.scale.real(0) : 1 / std::sqrt(std::max<double>(p.depth, 1));
  const int mask = mask_index(call);
  Stack<const T>* const stacks[] = {&p.q, &p.k, &p.v, &p.y, &p.statistics, &p.dy};
  for (int i = 0; i < call.n_inputs; ++i) {
    if (call.inputs[i].dtype == kDtype<bool>) {
      p.allowed = read(i, std::uint8_t{});
    } else {
      (i == mask ? p.added : *stacks[i]) = read(i, T{});
    }
  }
  return p;
}

// Gives y and its statistics.
inline void infer(const po_call& call) {
  const Sizes s(call);
  set_output(call, 0, call.inputs[0].dtype, s.shape(s.queries, s.width));
  set_output(call, 1, call.inputs[0].dtype, s.shape(2, s.queries));
}

// Gives dq, dk and dv, each with all the leading axes.
inline void infer_gradients(const po_call& call) {
  const Sizes s(call);
  set_output(call, 0, call.inputs[0].dtype, s.shape(s.queries, s.depth));
  set_output(call, 1, call.inputs[0].dtype, s.shape(s.keys, s.depth));
  set_output(call, 2, call.inputs[0].dtype, s.shape(s.keys, s.width));
}

inline void infer_mask_gradient(const po_call& call) {
  const Sizes s(call);
  const Summed summed = summed_axes(call);
  set_output(call, 0, call.inputs[0].dtype,
             s.shape(summed.queries ? 1 : s.queries, summed.keys ? 1 : s.keys, summed.heads));
}

PO_VALIDATION("attention", infer);
PO_VALIDATION("attention_grad", infer_gradients);
PO_VALIDATION("attention_grad_mask", infer_mask_gradient);

}  // namespace po::attention
#endif
