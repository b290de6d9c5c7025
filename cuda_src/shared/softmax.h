// Softmax, cross-entropy and their gradients, for the CPU and the GPU alike.
//
// Each is a few passes over a row, the elements along the softmax's axis. A device supplies the
// Row, whose values are scalars on the GPU and vectors on the CPU:
//
//   each(f), sum(f), max(f)        call f(at) for each place, and reduce what it returns
//   first(at), second(at)          the two inputs: x or y, and dy or the targets
//   write(at, v), written(at)      the output
//   upstream(), write_loss(v)      the one value that a loss has for a row
//   at_label(), if_label(at, v)    with labels: x there, and v there but 0 elsewhere
//   exp(v), log(v)                 for v <= 0, and v >= 1
#pragma once

#include "device/kernel.h"

namespace po::softmax {

// In the order of _FORMULAS in ops/softmax.py.
enum class Formula {
  kSoftmax,
  kLogSoftmax,
  kSoftmaxGrad,
  kLogSoftmaxGrad,
  kLoss,
  kLossGrad,
  kSparseLoss,
  kSparseLossGrad,
  kSparseLossGradAndLoss
};

constexpr bool has_labels(Formula f) { return f >= Formula::kSparseLoss; }
constexpr bool has_second(Formula f) { return f >= Formula::kSoftmaxGrad && !has_labels(f); }
constexpr bool gives_loss(Formula f) { return f == Formula::kLoss || f == Formula::kSparseLoss; }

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
        [&](auto at) { row.write(at, row.second(at) - row.exp(row.first(at)) * total); });
  }
  const V most = row.max([&](auto at) { return row.first(at); });
  const auto shifted = [&](auto at) { return row.first(at) - most; };

  if (formula == Formula::kLogSoftmax || gives_loss(formula)) {
    const V log_sum = row.log(row.sum([&](auto at) { return row.exp(shifted(at)); }));
    if (formula == Formula::kSparseLoss) return row.write_loss(log_sum - (row.at_label() - most));
    if (formula == Formula::kLogSoftmax) {
      return row.each([&](auto at) { row.write(at, shifted(at) - log_sum); });
    }
    // A zero target hides a logit of -inf, but not a row of NaN.
    return row.write_loss(row.sum([&](auto at) {
      const V target = row.second(at);
      return target * (target == 0 ? log_sum : log_sum - shifted(at));
    }));
  }

  const bool with_loss = formula == Formula::kSparseLossGradAndLoss;
  const V picked = with_loss ? row.at_label() - most : V{};
  const V total = row.sum([&](auto at) {
    const V power = row.exp(shifted(at));
    row.write(at, power);
    return power;
  });
  V scale = 1 / total;
  if (formula == Formula::kSoftmax) {
    return row.each([&](auto at) { row.write(at, row.written(at) * scale); });
  }
  const V upstream = row.upstream();
  if (with_loss) row.write_loss(row.log(total) - picked);
  if (has_labels(formula)) {
    return row.each([&](auto at) {
      row.write(at, (row.written(at) * scale - row.if_label(at, V{} + 1)) * upstream);
    });
  }
  scale *= row.sum([&](auto at) { return row.second(at); });
  row.each([&](auto at) { row.write(at, (row.written(at) * scale - row.second(at)) * upstream); });
}

}  // namespace po::softmax
