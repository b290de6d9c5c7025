// Batch, group, instance, layer and RMS norms, which differ only in how they view x:
//
//   x           (stacks, samples, outer, channels, inner)
//   weight      (stacks, channels), and so is the bias
//   statistics  (stacks, samples, groups)
//
// A group is a run of channels. The values that share statistics, one group of one sample, are a
// set. Only `vectorize_graph` makes stacks.
//
// A mean is held as two numbers: the nearest float, and the remainder. x - mean is then right to
// its last digit, however large the mean is beside the spread.
#pragma once

#include "common_src/base.h"
#include "common_src/ops/activations.h"

namespace po::norm {

struct View {
  i64 stacks, samples, outer, channels, inner, groups;

  i64 group_channels() const { return channels / groups; }
  i64 set_size() const { return outer * group_channels() * inner; }
  i64 sets() const { return stacks * samples * groups; }
  i64 elements() const { return stacks * samples * outer * channels * inner; }
};

// Any of the operations. The arrays that it lacks are null.
//
//   z = (x - mean) / sqrt(variance + epsilon) * weight + bias + residual
//   y = activation(z)
template <class T>
struct Problem {
  View view;
  bool centered;  // Otherwise the mean counts as 0.
  bool measures;  // The statistics are outputs.
  bool own;       // The statistics are those of x, so that x's gradient flows through them.
  T epsilon;
  activations::Function activation;
  const T *x, *weight, *bias, *residual, *dy;
  T *mean, *variance, *remainder;
  T *y, *dweight, *dbias, *dx, *dresidual;

  // From the means of x - pivot and of its square.
  void set_statistics(i64 set, T pivot, double first, double second) const {
    const double offset = centered ? first : 0, spread = second - offset * offset;
    const T nearest = T(pivot + offset);
    mean[set] = nearest;
    remainder[set] = T((pivot - double(nearest)) + offset);
    variance[set] = T(spread < 0 ? 0 : spread);
  }

  T inverse_deviation(i64 set) const { return T(1) / T(sqrt(variance[set] + epsilon)); }
};

// new = (1 - momentum) * old + momentum * value, with the variance made unbiased.
struct RunningWeights {
  double old, mean, variance;
};

}  // namespace po::norm

#ifndef __CUDACC_RTC__
#include "common_src/operation.h"

namespace po::norm {

// The operations, with their inputs and outputs. "Statistics" are mean, variance and remainder.
enum class Pass {
  kMoments,  // x -> statistics
  kApply,    // x, weight, bias, statistics, [residual] -> y
  kBoth,     // x, weight, bias, [residual] -> y, statistics
  kGradient  // x, weight, bias, statistics, dy, [residual] -> dweight, dbias, [dx, [dresidual]]
};

struct Params {
  Params(const Options& options, const po_tensor& x)
      : groups(options.integer("groups")), centered(options.flag("centered")) {
    const OptionValues counts = options.values("axes");
    inner = x.ndim - counts.integer(3), channels = inner - counts.integer(2);
    outer = channels - counts.integer(1), samples = outer - counts.integer(0);
    if (samples < 0) require_type(x, "x", x.dtype, x.ndim - samples);
  }

  View view_of(const Shape& x) const {
    const i64 width = x.product(channels, inner);
    return {x.product(0, samples),      x.product(samples, outer),
            x.product(outer, channels), width,
            x.product(inner, x.rank()), groups ? groups : width};
  }

  int samples, outer, channels, inner;  // The first axis of x in each role.
  i64 groups;                           // 0 for as many as there are channels.
  bool centered;
};

// `arrays` has `input(index)`, which is null past the last input, and `output(index)`.
template <class T, class Arrays>
Problem<T> problem_of(Pass pass, const po_call& call, Arrays& arrays) {
  const Options options(call);
  const Params params(options, call.inputs[0]);
  int next_input = 0, next_output = 0;
  const auto input = [&] { return arrays.template input<T>(next_input++); };
  const auto output = [&] {
    return next_output < call.n_outputs ? arrays.template output<T>(next_output++) : nullptr;
  };
  Problem<T> p{};
  p.view = params.view_of(call.inputs[0]), p.centered = params.centered;
  p.measures = pass == Pass::kMoments || pass == Pass::kBoth;
  p.x = input();
  if (pass != Pass::kMoments) {
    p.own = options.flag("own"), p.epsilon = options.real("epsilon");
    p.activation = activations::read_function(options);
    p.weight = input(), p.bias = input();
  }
  if (pass == Pass::kApply || pass == Pass::kBoth) p.y = output();
  for (T** statistic : {&p.mean, &p.variance, &p.remainder}) {
    *statistic = p.measures ? output() : const_cast<T*>(input());
  }
  if (pass == Pass::kGradient) {
    p.dy = input();
    p.dweight = output(), p.dbias = output(), p.dx = output(), p.dresidual = output();
  }
  p.residual = input();
  return p;
}

template <Pass kPass>
void infer(const po_call& call) {
  const i64 dtype = call.inputs[0].dtype;
  const Params params(call, call.inputs[0]);
  int next_input = 1, next_output = 0;
  const auto input = [&](const char* name, const Shape& shape) {
    return require_like(call.inputs[next_input++], name, dtype, shape);
  };
  const auto output = [&](const Shape& shape) {
    if (next_output < call.n_outputs) set_output(call, next_output++, dtype, shape);
  };

  Shape x = call.inputs[0], weight(call.inputs[0].shape, params.samples);
  for (int d = params.channels; d < params.inner; ++d) weight.append(x[d]);
  if (kPass != Pass::kMoments) weight = input("bias", input("weight", weight));
  for (int d = params.channels; d < params.inner; ++d) {
    x[d] = weight[params.samples + d - params.channels];
  }
  const i64 channels = x[params.channels];
  require(params.groups == 0 || !known(channels) || channels % params.groups == 0,
          "groups=", params.groups, " must divide the ", channels,
          " channels of x, whose shape is ", x);
  Shape statistics(call.inputs[0].shape, params.outer);
  statistics.append(params.groups ? params.groups : channels);

  if (kPass == Pass::kApply || kPass == Pass::kGradient) {
    for (const char* name : {"the mean", "the variance", "the mean's remainder"}) {
      input(name, statistics);
    }
  }
  if (kPass == Pass::kGradient) x = input(kUpstream, x);
  if (next_input < call.n_inputs) x = input("the array added to the result", x);

  if (kPass == Pass::kGradient) {
    output(weight), output(weight), output(x), output(x);
  } else {
    if (kPass != Pass::kMoments) output(x);
    output(statistics), output(statistics), output(statistics);
  }
}

PO_VALIDATION("moments", infer<Pass::kMoments>);
PO_VALIDATION("normalize", infer<Pass::kApply>);
PO_VALIDATION("measure_and_normalize", infer<Pass::kBoth>);
PO_VALIDATION("normalize_grad", infer<Pass::kGradient>);

// The running averages' inputs: the old mean and variance, the batch's, and the size of a set.
inline i64 values_per_channel(const po_call& call) {
  return *static_cast<const i64*>(call.inputs[4].data);
}

inline RunningWeights running_weights(const po_call& call) {
  const double momentum = Options(call).real("momentum"), count = values_per_channel(call);
  return {1 - momentum, momentum, momentum * count / (count - 1)};
}

inline void infer_running_averages(const po_call& call) {
  const i64 dtype = call.inputs[2].dtype;
  Shape shape = require_like(call.inputs[3], "the variance", dtype, call.inputs[2]);
  shape = require_like(call.inputs[0], "running_mean", dtype, shape);
  shape = require_like(call.inputs[1], "running_var", dtype, shape);
  require_type(call.inputs[4], "the count", kDtype<i64>, 0);
  if (call.inputs[4].data) {
    require(values_per_channel(call) > 1, "x must have at least 2 values for each channel, got ",
            values_per_channel(call));
  }
  set_output(call, 0, dtype, shape);
  set_output(call, 1, dtype, shape);
}

PO_VALIDATION("running_averages", infer_running_averages);

}  // namespace po::norm
#endif
