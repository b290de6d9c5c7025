// A user's KernelOp. Its options describe its signature, so one validation serves them all, and a
// graph can be built before any body is compiled.
#pragma once

#include "common_src/ops/user/sizes.h"

namespace po::user {

// The arrays are the inputs, then the outputs, then the scratch.
struct Params {
  explicit Params(const Options& options)
      : key(options.text("key")),
        signature(options.values("signature")),
        names(options.values("names")),
        dtypes(options.values("dtypes")),
        ranks(options.values("ranks")),
        axes(options.values("axes")),
        may_broadcast(options.values("may_broadcast")),
        size_names(options.values("size_names")),
        formulas(options.values("formulas")),
        free_sizes(options.integer("free_sizes")) {}

  const char* key;                    // Names the compiled body.
  OptionValues signature;             // The user's text, in pieces.
  OptionValues names, dtypes, ranks;  // For each array. A rank counts the core axes.
  OptionValues axes;                  // For each core axis of each array, the number of its size.
  // For each input, a bit for each leading axis whose static size is 1. The last axis is bit 0.
  OptionValues may_broadcast;
  // The inputs give the first `free_sizes` sizes. Each of the others has a formula.
  OptionValues size_names, formulas;
  int free_sizes;
};

// What the signature makes of a call's inputs. Making one validates them.
class Binding {
 public:
  Binding(const po_call& call, const Params& params) : call_(call), params_(params) {
    for (int k = 0; k < params.ranks.size(); ++k) {
      first_axis_[k + 1] = first_axis_[k] + rank(k);
    }
    for (int k = 0; k < call.n_inputs; ++k) {
      const po_tensor& input = call.inputs[k];
      if (input.ndim < rank(k)) {
        refuse(PO_TYPE_ERROR, params.names.text(k), " must have at least ", rank(k),
               " dimensions, got ", input.ndim);
      }
      require_type(input, params.names.text(k), params.dtypes.integer(k), input.ndim);
      read_sizes(k, 0, params.free_sizes);
    }
    compute_sizes();
    for (int k = 0; k < call.n_inputs; ++k) read_sizes(k, params.free_sizes, kMostSizes);
    broadcast();
  }

  int rank(int array) const { return params_.ranks.integer(array); }
  i64 size(int number) const { return sizes_[number].value_or(kUnknown); }
  const Shape& leading() const { return leading_; }

  Size size_named(const char* name) const {
    int number = 0;
    while (!same_text(params_.size_names.text(number), name)) ++number;
    return sizes_[number];
  }

  // The leading axes that all the inputs broadcast to, and then the array's core.
  Shape full_shape(int array) const {
    Shape shape = leading_;
    for (int d = 0; d < rank(array); ++d) shape.append(size(size_number(array, d)));
    return shape;
  }

  i64 core_bytes(int array) const {
    i64 bytes = params_.dtypes.integer(array) % 256;
    for (int d = 0; d < rank(array); ++d)
      bytes = checked_product(bytes, size(size_number(array, d)));
    return bytes;
  }

  // An input's size on one of the common leading axes, which is 1 if it lacks that axis.
  i64 leading_size(int input, int axis) const {
    const int own = axis - leading_.rank() + call_.inputs[input].ndim - rank(input);
    return own < 0 ? 1 : call_.inputs[input].shape[own];
  }

 private:
  int size_number(int array, int d) const { return params_.axes.integer(first_axis_[array] + d); }

  template <class... Parts>
  [[noreturn]] void refuse(po_status status, const Parts&... parts) const {
    std::string signature;
    for (int i = 0; i < params_.signature.size(); ++i) signature += params_.signature.text(i);
    fail(status, parts..., ". The signature is \"", signature, "\".");
  }

  // Learns or checks those of an input's sizes whose numbers are from `begin` to `end`.
  void read_sizes(int k, int begin, int end) {
    const po_tensor& input = call_.inputs[k];
    for (int d = 0; d < rank(k); ++d) {
      const int number = size_number(k, d), axis = input.ndim - rank(k) + d;
      if (number < begin || number >= end || !known(input.shape[axis])) continue;
      if (sizes_[number] && *sizes_[number] != input.shape[axis]) {
        const std::string name = params_.size_names.text(number), size = to_text(*sizes_[number]);
        refuse(PO_VALUE_ERROR, params_.names.text(k), " must have size ",
               name == size ? size : name + " = " + size, " on axis ", axis, ", got shape ",
               Shape(input));
      }
      sizes_[number] = input.shape[axis];
    }
  }

  void compute_sizes() {
    Formulas formulas(params_.formulas);
    for (int number = params_.free_sizes; number < params_.size_names.size(); ++number) {
      sizes_[number] = formulas.next([&](const char* name) { return size_named(name); });
      if (sizes_[number].value_or(0) >= 0) continue;
      refuse(PO_VALUE_ERROR, "the size ", params_.size_names.text(number),
             " must not be negative, but these inputs make it ", *sizes_[number]);
    }
  }

  // As everywhere in PyTensor, only a static size of 1 broadcasts. Gradients rely on that.
  void broadcast() {
    int count = 0;
    for (int k = 0; k < call_.n_inputs; ++k)
      count = std::max<int>(count, call_.inputs[k].ndim - rank(k));
    for (int d = 0; d < count; ++d) leading_.append(1);
    for (int d = 0; d < count; ++d) {
      const int from_end = count - 1 - d;
      int giver = -1;
      for (int k = 0; k < call_.n_inputs; ++k) {
        const i64 own = leading_size(k, d);
        const bool lacks = from_end >= call_.inputs[k].ndim - rank(k);
        if (lacks || (own == 1 && params_.may_broadcast.integer(k) >> from_end & 1)) continue;
        if (giver < 0 || !known(leading_[d])) giver = k, leading_[d] = own;
        if (may_equal(own, leading_[d])) continue;
        refuse(PO_VALUE_ERROR, "the leading axes of ", params_.names.text(giver), " and ",
               params_.names.text(k), " must broadcast, got shapes ", Shape(call_.inputs[giver]),
               " and ", Shape(call_.inputs[k]),
               std::min(own, leading_[d]) == 1 ? ". A size of 1 broadcasts only if the graph knows "
                                                 "it: use pt.specify_broadcastable"
                                               : "");
      }
    }
  }

  const po_call& call_;
  const Params& params_;
  int first_axis_[kMostArrays + 1] = {};
  Size sizes_[kMostSizes];
  Shape leading_;
};

inline void infer(const po_call& call) {
  const Params params(call);
  const Binding binding(call, params);
  for (int i = 0; i < call.n_outputs; ++i) {
    const int array = call.n_inputs + i;
    set_output(call, i, params.dtypes.integer(array), binding.full_shape(array));
  }
}

PO_VALIDATION("user", infer);

// Fills in all of Problems but the arrays' addresses. The inputs will be in C order.
inline void lay_out(const po_call& call, const Params& params, const Binding& binding,
                    Problems& problems) {
  for (int i = 0; i < params.size_names.size(); ++i) problems.sizes[i] = binding.size(i);
  const int operands = call.n_inputs + call.n_outputs;
  i64 next[kMostArrays];  // The stride that each operand's next axis will have.
  for (int k = 0; k < operands; ++k)
    next[k] = binding.core_bytes(k), problems.arrays[k].strides[0] = 0;
  problems.count = binding.leading().elements(), problems.rank = 0;
  unsigned previous = 0;
  for (int d = binding.leading().rank() - 1; d >= 0; --d) {
    const i64 size = binding.leading()[d];
    if (size == 1) continue;
    unsigned having = 0;  // A bit for each operand that is not broadcast along this axis.
    for (int k = 0; k < operands; ++k) {
      having |= unsigned(k >= call.n_inputs || binding.leading_size(k, d) > 1) << k;
    }
    if (having != previous) {
      require(problems.rank < kMostLeading, "the inputs broadcast in more than ", kMostLeading,
              " different ways along the leading axes; broadcast some of them first");
      for (int k = 0; k < operands; ++k) {
        problems.arrays[k].strides[problems.rank] = having >> k & 1 ? next[k] : 0;
      }
      problems.leading[problems.rank++] = 1, previous = having;
    }
    problems.leading[problems.rank - 1] *= size;
    for (int k = 0; k < operands; ++k) next[k] *= having >> k & 1 ? size : 1;
  }
  problems.rank = std::max<i64>(problems.rank, 1);
}

// Each worker has a copy of every scratch array. These are the bytes of one worker's.
inline i64 scratch_bytes(const po_call& call, const Params& params, const Binding& binding) {
  i64 bytes = 0;
  for (int k = call.n_inputs + call.n_outputs; k < params.ranks.size(); ++k) {
    // Whole cache lines, so that two threads share none.
    const i64 own = checked_product(ceil_div(binding.core_bytes(k), 64), 64 * kMostArrays);
    bytes += own / kMostArrays;  // The factor above keeps this sum from overflowing.
  }
  return bytes;
}

inline void place_scratch(const po_call& call, const Params& params, const Binding& binding,
                          char* memory, Problems& problems) {
  const i64 each = scratch_bytes(call, params, binding);
  for (int k = call.n_inputs + call.n_outputs; k < params.ranks.size(); ++k) {
    problems.arrays[k] = {memory, {each}};
    memory += round_up(binding.core_bytes(k), 64);
  }
}

inline void raise_if_failed(const Failure& failure) {
  if (failure.status) fail(static_cast<po_status>(failure.status), failure.text);
}

}  // namespace po::user
