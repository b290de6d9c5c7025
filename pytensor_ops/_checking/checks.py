"""`check_op`: the tests that any Op should pass."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np
import pytensor
from pytensor.compile.mode import Mode
from pytensor.graph.fg import FunctionGraph

from pytensor_ops._checking import derivatives
from pytensor_ops._checking.modes import CHECKED, Runner, runners_for
from pytensor_ops._checking.report import Report, Skipped, naming
from pytensor_ops._checking.values import (
    Arrays,
    assert_agree,
    emptied,
    floats_among,
    restrided,
    symbols_for,
)
from pytensor_ops.ops._base import NativeOp
from pytensor_ops.rewrites._inner import all_nodes

__all__ = ["check_op"]

# Enough rewriting to replace an output's shape by what `infer_shape` says.
_INFERRING = Mode("py", None).including("ShapeOpt", "canonicalize", "po_checked")


def _as_list(outputs: Any) -> list[Any]:
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


class _Checks:
    """The checks of one function at one point. Each builds on what the earlier ones left."""

    def __init__(self, function: Callable[..., Any], values: Arrays) -> None:
        self.function, self.values = function, values
        self.inputs = symbols_for(values)
        self.outputs = self.build(*self.inputs)
        # The backward pass, if there is one.
        self.upstreams: list[Any] = []
        self.gradients: list[Any] = []
        # Both passes, as each mode has compiled them.
        self.functions: dict[str, Callable[..., Arrays]] = {}

    def run(self, runners: list[Runner], reference: Callable[..., Any] | None) -> Report:
        report = Report()
        with report.check("checked build"):
            self.forward = CHECKED.compile(self.inputs, self.outputs)
            self.results = self.forward(*self.values)
        if reference is not None:
            with report.check("reference"):
                wanted = reference(*(value.copy() for value in self.values))
                self.compare(self.results, _as_list(wanted) if len(self.outputs) > 1 else [wanted])
        with report.check("inferred shapes"):
            self.shapes()
        with report.check("first derivatives"):
            self.add_backward_pass()
            derivatives.check_first(self.build, self.values)
        with report.check("second derivatives"):
            derivatives.check_second(self.build, self.values, self.results)
        with report.check("checked build"):
            self.arguments = self.with_upstreams(self.values, self.results)
            self.functions[CHECKED.name] = CHECKED.compile(*self.graph)
            self.expected = self.functions[CHECKED.name](*self.arguments)
        for runner in runners:
            with report.check(f"mode {runner.name}"):
                self.mode(runner)
        with report.check("strided inputs"):
            self.strides()
        with report.check("empty inputs"):
            self.empties()
        with report.check("pickling"):
            self.pickling()
        return report

    def build(self, *inputs: Any) -> list[Any]:
        return _as_list(self.function(*inputs))

    @property
    def graph(self) -> tuple[list[Any], list[Any]]:
        return [*self.inputs, *self.upstreams], [*self.outputs, *self.gradients]

    def compare(self, results: Sequence[Any], expected: Sequence[Any]) -> None:
        assert_agree(results, expected, len(self.outputs))

    def add_backward_pass(self) -> None:
        known = {y: y.type() for y in floats_among(self.outputs)}
        self.gradients = derivatives.gradients_of(self.inputs, known)
        self.upstreams = list(known.values())

    def with_upstreams(self, values: Arrays, results: Arrays) -> Arrays:
        """The values, and a seeded gradient for each float result if there is a backward pass."""
        rng = np.random.default_rng(0)
        shaped_like = floats_among(results) if self.upstreams else []
        return [*values, *(np.asarray(rng.standard_normal(y.shape), y.dtype) for y in shaped_like)]

    def shapes(self) -> None:
        shapes = [y.shape for y in self.outputs]
        infer = pytensor.function(self.inputs, shapes, _INFERRING, on_unused_input="ignore")
        static = self.build(*symbols_for(self.values, static=True))
        for k, (result, shape) in enumerate(zip(self.results, infer(*self.values), strict=True)):
            for claim in (tuple(shape.tolist()), self.outputs[k].type.shape, static[k].type.shape):
                pairs = zip(claim, result.shape, strict=False)
                if len(claim) != result.ndim or any(n not in (None, real) for n, real in pairs):
                    raise AssertionError(
                        f"Output {k} has shape {result.shape}, but the graph infers {claim}."
                    )

    def mode(self, runner: Runner) -> None:
        if reason := runner.obstacle(self.graph[1]):
            raise Skipped(reason)
        self.functions[runner.name] = runner.compile(*self.graph)
        self.compare(self.functions[runner.name](*self.arguments), self.expected)

    def in_every_mode(self, arguments: Arrays, expected: Arrays) -> None:
        for name, function in self.functions.items():
            with naming(f"in mode {name}"):
                self.compare(function(*arguments), expected)

    def strides(self) -> None:
        for layout, arguments in restrided(self.arguments):
            with naming(f"With {layout}"):
                self.in_every_mode(arguments, self.expected)

    def empties(self) -> None:
        accepted = 0
        for values in emptied(self.values):
            with naming(f"With shapes {[value.shape for value in values]}"):
                try:
                    arguments = self.with_upstreams(values, self.forward(*values))
                    expected = self.functions[CHECKED.name](*arguments)
                except (ValueError, IndexError) as error:
                    if "the checked build found" in str(error):
                        raise
                    continue  # A clear refusal is right too.
                accepted += 1
                self.in_every_mode(arguments, expected)
        if not accepted:
            raise Skipped("each one that was tried is refused with an error")

    def pickling(self) -> None:
        def our_ops(graph: Any) -> set[NativeOp]:
            return {n.op for n in all_nodes(FunctionGraph(*graph)) if isinstance(n.op, NativeOp)}

        copy = pickle.loads(cloudpickle.dumps(self.graph))
        if different := our_ops(self.graph) ^ our_ops(copy):
            raise AssertionError(f"{min(map(str, different))} does not equal its copy.")
        self.compare(CHECKED.compile(*copy)(*self.arguments), self.expected)


def check_op(
    op_or_function: Callable[..., Any],
    *values: Any,
    modes: Sequence[Any] | None = None,
    reference: Callable[..., Any] | None = None,
) -> dict[str, str]:
    """Test an Op, or any function of tensors, at some values.

    The checks are, in order:

    - "checked build": a `KernelOp` stays within its arrays, and writes all of its outputs;
    - "reference": the outputs match `reference`;
    - "inferred shapes": the shapes that the graph infers are the real ones;
    - "first derivatives" and "second derivatives": these match finite differences, in float64;
    - "mode ...": each mode gives the same outputs and gradients, and leaves its inputs alone;
    - "strided inputs" and "empty inputs": the modes also agree on those, though a clear error for
      an empty input is accepted;
    - "pickling": the graph survives cloudpickle.

    Parameters
    ----------
    op_or_function : callable
        It takes tensors, and returns a tensor or a list of them.
    *values : array_like
        One array for each input. Finite differences perturb each element in turn, so use few
        elements, away from points where the function is not differentiable. An axis of size 1 may
        broadcast.
    modes : sequence of str or pytensor.compile.Mode, optional
        The modes to compare. By default they are Python, Numba, C, "NATIVE", "cuda_ops", "CUDA",
        JAX and PyTorch, and any that cannot run here is skipped. A mode that you name is never
        skipped.
    reference : callable, optional
        A NumPy function that takes the values and returns the expected outputs.

    Returns
    -------
    dict
        For each check, "passed", or "skipped: " and the reason, such as a missing GPU or a
        gradient that is not implemented.

    Raises
    ------
    AssertionError
        For the first check that fails, which the message names.

    Examples
    --------
    >>> import numpy as np, pytensor_ops as po
    >>> x = np.array([[-1.0, 2.0], [3.0, -4.0]])
    >>> report = po.check_op(po.relu, x, modes=["FAST_COMPILE"], reference=lambda x: x * (x > 0))
    >>> set(report.values())
    {'passed'}
    """
    if not callable(op_or_function) or isinstance(op_or_function, type):
        raise TypeError(
            f"check_op: give an Op or a function, such as MyOp(), got {op_or_function!r}"
        )
    arrays = [np.array(value) for value in values]
    for i, array in enumerate(arrays):
        if array.dtype.kind not in "biuf":
            raise TypeError(
                f"check_op: values[{i}] must be an array of real numbers, got {values[i]!r}"
            )
    runners = runners_for(modes)
    checks = _Checks(op_or_function, arrays)
    # An inner graph may be compiled in the default mode.
    with pytensor.config.change_flags(mode=CHECKED.mode):
        return checks.run(runners, reference).outcomes
