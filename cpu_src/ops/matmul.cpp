// Products of matrices, or of stacks of them, with any strides: the choice of form.
#include "common_src/ops/matmul.h"

#include "cpu_src/operation.h"
#include "cpu_src/ops/matmul/amx.h"
#include "cpu_src/ops/matmul/dots.h"
#include "cpu_src/ops/matmul/gemm.h"

namespace po {
namespace {

// Up to this many rows or columns, a product mostly waits for its other, larger operand.
constexpr i64 kMostThin = 12;

// The transposed product, which gives the same C.
template <class T>
Gemm<T> transposed(const Gemm<T>& g) {
  Gemm<T> t = g;
  t.rows = g.columns, t.columns = t.column_run = g.rows;
  t.a = g.b, t.a_group = g.b_group, t.a_row = g.b_column.step, t.a_step = g.b_step;
  t.b = g.a, t.b_group = g.a_group, t.b_column = {g.a_row}, t.b_step = g.a_step;
  t.c_row = g.c_column.step, t.c_column = {g.c_row}, t.epilogue = nullptr;
  return t;
}

template <class T>
void multiply(const Gemm<T>& given) {
  const Gemm<T> tall = given.rows >= given.columns ? given : transposed(given);
  const i64 thin = tall.columns;
  const auto finish = [&] {
    if (given.epilogue) given.epilogue->finish_rows(given.c, given.groups * given.rows);
  };
  // A dot product ends in a sum across its lanes, which only enough steps repay.
  if (thin <= kMostThin && tall.a_step.step == 1 && tall.steps >= (thin - 1) * 2 * kLanes<T> &&
      (2 * tall.steps > kLanes<T> || given.rows < given.columns) && tall.steps > 1) {
    return gemm::multiply_by_dots(tall), finish();
  }
  // Vectors run along C's rows, so few columns would leave their lanes idle.
  const bool turns = given.columns <= kMostThin && given.rows > 2 * given.columns &&
                     given.a_row == 1 && (given.columns == 1 || given.steps > 6 * given.columns);
  if (turns) return transposed(given).run(), finish();
  if constexpr (sizeof(T) == 4) {
    if (amx::multiply(given)) return;
  }
  given.run();
}

// A leading axis, with the operands' strides in elements.
struct StackAxis {
  i64 size, a, b;
};

// A Gemm takes the two innermost axes as its groups.
template <class T>
void multiply_stacks(Gemm<T> g, const StackAxis* axes, int count) {
  if (count > 2) {
    i64 matrices = 1;
    for (int d = 1; d < count; ++d) matrices *= axes[d].size;
    for (i64 i = 0; i < axes->size; ++i) {
      multiply_stacks(g, axes + 1, count - 1);
      g.a += axes->a, g.b += axes->b, g.c += matrices * g.c_group;
    }
    return;
  }
  const StackAxis none{1, 0, 0}, inner = count > 0 ? axes[count - 1] : none;
  const StackAxis outer = count > 1 ? axes[0] : none;
  g.groups = outer.size * inner.size, g.group_run = inner.size;
  g.a_group = {inner.a, outer.a}, g.b_group = {inner.b, outer.b};
  multiply(g);
}

template <class T>
void run(const po_call& call, const gemm::Epilogue<T>* epilogue = nullptr) {
  const po_tensor &a = call.inputs[0], &b = call.inputs[1], &c = call.outputs[0];
  const int leading = c.ndim - 2;
  // An axis of size 1 counts as contiguous.
  const auto stride = [](const po_tensor& t, int d) {
    return t.shape[d] == 1 ? 1 : t.strides[d] / i64{sizeof(T)};
  };
  Gemm<T> g{};
  g.rows = c.shape[leading], g.columns = g.column_run = c.shape[leading + 1];
  g.steps = g.step_run = b.shape[leading];
  g.a = static_cast<const T*>(a.data), g.a_row = stride(a, leading),
  g.a_step = {stride(a, leading + 1)};
  g.b = static_cast<const T*>(b.data), g.b_step = {stride(b, leading)},
  g.b_column = {stride(b, leading + 1)};
  g.c = output_data<T>(call, 0), g.c_row = g.columns, g.c_column = {1}, g.may_share = true;
  g.epilogue = epilogue;
  if (g.steps == 0) {
    std::fill_n(g.c, Shape(c).elements(), 0);
    if (epilogue) epilogue->finish_rows(g.c, Shape(c).elements() / g.columns);
    return;
  }

  StackAxis axes[kMostAxes];
  int count = 0;
  for (int d = 0; d < leading; ++d) {
    const auto step = [&](const po_tensor& t) { return t.shape[d] == 1 ? 0 : stride(t, d); };
    StackAxis axis{c.shape[d], step(a), step(b)};
    if (axis.size == 1) continue;
    if (count && axes[count - 1].a == axis.size * axis.a &&
        axes[count - 1].b == axis.size * axis.b) {
      axis.size *= axes[--count].size;
    }
    axes[count++] = axis;
  }
  // Matrices that all meet one B are the rows of a single, taller one.
  if (count && axes[count - 1].b == 0 && (g.rows == 1 || axes[count - 1].a == g.rows * g.a_row)) {
    const StackAxis rows = axes[--count];
    g.a_row = rows.a / g.rows, g.rows *= rows.size;
  }
  g.c_group = g.rows * g.columns;
  multiply_stacks(g, axes, count);
}

template <class T>
void run_fused(const po_call& call) {
  const matmul::Fusion fusion(call);
  const auto operand = [&](int index) {
    return index ? Contiguous<T>(call, index) : Contiguous<T>();
  };
  const Contiguous<T> bias = operand(fusion.bias), added = operand(fusion.added),
                      slope_at = operand(fusion.slope_at);
  const po_tensor& c = call.outputs[0];
  const gemm::Epilogue<T> epilogue{output_data<T>(call, 0),
                                   c.shape[c.ndim - 1],
                                   bias.get(),
                                   added.get(),
                                   slope_at.get(),
                                   call.n_outputs > 1 ? output_data<T>(call, 1) : nullptr,
                                   activations::read_function(call)};
  run(call, &epilogue);
}

const CpuKernel kernels[] = {
    {"matmul",
     [](const po_call& call) {
       with_float_type(call.inputs[0], [&](auto zero) { run<decltype(zero)>(call); });
     }},
    {"fused_matmul", [](const po_call& call) {
       with_float_type(call.inputs[0], [&](auto zero) { run_fused<decltype(zero)>(call); });
     }}};

}  // namespace
}  // namespace po
