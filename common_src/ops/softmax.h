// Softmax, cross-entropy and their gradients.
//
// Each is a few passes over a row, the elements along the softmax's axis. A device supplies the
// Row, whose values are scalars on the GPU and vectors on the CPU:
//
//   each(f), sum(f), max(f)        call f(at) for each place, and reduce what it returns
//   first(at), second(at)          the two inputs: x or y, and dy or the targets
//   write(at, v), written(at)      the output
//   upstream(), write_loss(v)      the one value that a loss has for a row
//   at_label(), if_label(at, v)    with labels: x there, and v there but 0 elsewhere
//   labelling, unless_ignored(v)   with labels: a Labelling, and v, or 0 if the row is ignored
//   exp(v), log(v)                 for v <= 0, and v >= 1
#pragma once

#include "common_src/base.h"

namespace po::softmax {

enum class Formula {
  kSoftmax,
  kLogSoftmax,
  kSoftmaxGrad,
  kLogSoftmaxGrad,
  kLoss,
  kLossGrad,
  kLossGradTargets,
  kSparseLoss,
  kSparseLossGrad,
  kSparseLossGradAndLoss
};

constexpr bool has_labels(Formula f) { return f >= Formula::kSparseLoss; }
constexpr bool has_second(Formula f) { return f >= Formula::kSoftmaxGrad && !has_labels(f); }
constexpr bool gives_loss(Formula f) { return f == Formula::kLoss || f == Formula::kSparseLoss; }

// How a label becomes a row of targets.
template <class T>
struct Labelling {
  bool ignores(i64 label) const { return has_ignored && label == ignored; }

  T own, shared;  // The label's target is their sum, and every other class's is `shared`.
  bool has_ignored;
  i64 ignored;
};

// log(1 + x) for x >= 0. The second term puts back what rounding takes from the sum.
template <class Row, class V>
inline V log_of_one_plus(const Row& row, V x) {
  const V sum = 1 + x;
  return row.log(sum) + (x - (sum - 1)) / sum;
}

// dy - exp(y) * total. Near y = 0 the two terms may cancel, so there exp(y) - 1 is a series.
template <class Row, class V>
inline V less_share(const Row& row, V dy, V y, V total) {
  using T = typename Row::Real;
  constexpr T kNearZero = sizeof(T) == 4 ? -0.01 : -1e-5;
  const V series = y + y * y * (T(0.5) + y * T(1.0 / 6));
  return y > kNearZero ? (dy - total) - series * total : dy - row.exp(y) * total;
}

// Subtracting the maximum keeps exp in range. It also makes a row that has +inf, or only -inf, NaN.
template <class Row>
inline void compute(Formula formula, const Row& row) {
  using V = typename Row::Value;
  if (formula == Formula::kSoftmaxGrad) {
    const V mean = row.sum([&](auto at) { return row.first(at) * row.second(at); });
    return row.each([&](auto at) { row.write(at, row.first(at) * (row.second(at) - mean)); });
  }
  if (formula == Formula::kLogSoftmaxGrad) {
    const V total = row.sum([&](auto at) { return row.second(at); });
    return row.each(
        [&](auto at) { row.write(at, less_share(row, row.second(at), row.first(at), total)); });
  }
  const V most = row.max([&](auto at) { return row.first(at); });
  const auto shifted = [&](auto at) { return row.first(at) - most; };
  // The sum of the shifted logits, weighted by the targets that the label stands for.
  const auto labelled_logit = [&] {
    const auto own = row.labelling.own, shared = row.labelling.shared;
    const V picked = own == 0 ? V{} : own * (row.at_label() - most);
    return shared == 0 ? picked : picked + shared * row.sum(shifted);
  };
  const auto write_power = [&](auto at) {
    const V power = row.exp(shifted(at));
    row.write(at, power);
    return power;
  };
  if (formula == Formula::kSoftmax) {
    const V scale = 1 / row.sum(write_power);
    return row.each([&](auto at) { row.write(at, row.written(at) * scale); });
  }

  // The powers sum to 1 + rest, where the 1 is a maximum's. Kept apart, a small rest keeps its
  // digits, and those are all that a confident row's loss and gradient have.
  const V other_maxima = row.sum([&](auto at) { return shifted(at) == 0 ? V{} + 1 : V{}; }) - 1;
  const auto rest_of = [&](const auto& power) {
    return other_maxima + row.sum([&](auto at) {
      const auto is_maximum = shifted(at) == 0;
      const V value = power(at);
      return is_maximum ? V{} : value;
    });
  };
  if (formula == Formula::kLogSoftmax || formula == Formula::kLossGradTargets ||
      gives_loss(formula)) {
    const V log_sum = log_of_one_plus(row, rest_of([&](auto at) { return row.exp(shifted(at)); }));
    // A weight of zero hides a logit of -inf, but not a row of NaN.
    const auto weighted_loss = [&](auto at, V weight) {
      return weight * (weight == 0 ? log_sum : log_sum - shifted(at));
    };
    if (formula == Formula::kSparseLoss) {
      return row.write_loss(row.unless_ignored(log_sum - labelled_logit()));
    }
    if (formula == Formula::kLoss) {
      return row.write_loss(row.sum([&](auto at) { return weighted_loss(at, row.second(at)); }));
    }
    if (formula == Formula::kLogSoftmax) {
      return row.each([&](auto at) { row.write(at, shifted(at) - log_sum); });
    }
    const V upstream = row.upstream();
    return row.each([&](auto at) { row.write(at, weighted_loss(at, upstream)); });
  }

  const bool with_loss = formula == Formula::kSparseLossGradAndLoss;
  const V picked = with_loss ? labelled_logit() : V{};
  const V rest = rest_of(write_power), scale = 1 / (1 + rest), upstream = row.upstream();
  if (with_loss) row.write_loss(row.unless_ignored(log_of_one_plus(row, rest) - picked));
  const auto gradient = [&](auto at, V target, V all_targets) {
    return ((row.written(at) * all_targets - target) - target * rest) * scale * upstream;
  };
  if (has_labels(formula)) {
    return row.each([&](auto at) {
      const V target = row.if_label(at, V{} + row.labelling.own) + row.labelling.shared;
      row.write(at, row.unless_ignored(gradient(at, target, V{} + 1)));
    });
  }
  const V all_targets = row.sum([&](auto at) { return row.second(at); });
  row.each([&](auto at) { row.write(at, gradient(at, row.second(at), all_targets)); });
}

}  // namespace po::softmax

#ifndef __CUDACC_RTC__
#include <optional>

#include "common_src/operation.h"
#include "common_src/strides.h"

namespace po::softmax {

inline constexpr const char* kFormulaNames[] = {"softmax",
                                                "log softmax",
                                                "softmax gradient",
                                                "log softmax gradient",
                                                "loss",
                                                "loss gradient",
                                                "loss gradient of targets",
                                                "sparse loss",
                                                "sparse loss gradient",
                                                "sparse loss gradient and loss"};

struct Params {
  explicit Params(const Options& options)
      : formula(options.choice<Formula>("formula", kFormulaNames)),
        axis_from_end(options.integer("axis")) {
    if (!has_labels(formula)) return;
    smoothing = options.real("label_smoothing");
    if (!options.values("ignore_index").is_text(0)) ignored = options.integer("ignore_index");
  }

  int axis(const po_tensor& x) const { return x.ndim + axis_from_end; }
  // The data as (outer, classes, inner).
  ChannelView view(const po_tensor& x) const { return ChannelView::around(x, axis(x)); }
  template <class T>
  Labelling<T> labelling(i64 classes) const {
    return {T(1 - smoothing), T(smoothing / std::max<i64>(classes, 1)), ignored.has_value(),
            ignored.value_or(0)};
  }

  Formula formula;
  i64 axis_from_end;
  double smoothing = 0;
  std::optional<i64> ignored;
};

inline void require_labels(const po_tensor& labels, i64 classes, std::optional<i64> ignored) {
  if (!labels.data || !known(classes)) return;
  i64 row = 0;
  for_each_row<i64>(labels, [&](const i64* first, i64 count, i64 stride) {
    // Unsigned, so that one comparison finds negative labels too.
    const auto valid = [&](i64 label) {
      return std::uint64_t(label) < std::uint64_t(classes) || label == ignored;
    };
    i64 i = 0;
    while (i < count && valid(first[i * stride])) ++i;
    if (i < count) {
      fail(PO_VALUE_ERROR, "labels must be at least 0 and below the number of classes (", classes,
           "), got ", first[i * stride], " in row ", row + i);
    }
    row += count;
  });
}

// Inputs: x or y; then dy, the targets or the labels; then a loss's gradient.
inline void infer(const po_call& call) {
  const Params params(call);
  const Formula formula = params.formula;
  const po_tensor& x = call.inputs[0];
  const bool of_loss = formula >= Formula::kLoss;
  require_type(x, of_loss ? "logits" : "x", x.dtype, std::max(x.ndim, -params.axis_from_end));
  const int axis = params.axis(x);
  Shape shape = x, rows;
  if (has_second(formula)) {
    shape = require_like(call.inputs[1], of_loss ? "targets" : kUpstream, x.dtype, shape);
  }
  for (int d = 0; d < shape.rank(); ++d) {
    if (d != axis) rows.append(shape[d]);
  }
  if (has_labels(formula)) {
    rows = require_like(call.inputs[1], "labels", kDtype<i64>, rows);
    require_labels(call.inputs[1], shape[axis], params.ignored);
  }
  if (call.n_inputs > 2) rows = require_like(call.inputs[2], kUpstream, x.dtype, rows);
  for (int d = 0; d < rows.rank(); ++d) shape[d + (d >= axis)] = rows[d];
  set_output(call, 0, x.dtype, gives_loss(formula) ? rows : shape);
  if (call.n_outputs > 1) set_output(call, 1, x.dtype, rows);
}

PO_VALIDATION("softmax", infer);

}  // namespace po::softmax
#endif
