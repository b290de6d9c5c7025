"""A workload's data, and its pass through a compiled PyTensor function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from workloads import Workload

import pytensor_ops as po

Pass = Callable[[], list[Any]]
# Of the L2 norm. The dense float32 cropper rounds its pixel coordinates, and needs this much.
AGREEMENT = {"float32": 2e-4, "float64": 1e-10}


def make_inputs(work: Workload, dtype: str) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(work.shape, dtype=dtype)]
    if work.family == "convolution":
        inputs += [rng.standard_normal(work.size) * 0.1, rng.standard_normal(work.size[0])]
    if work.family == "cropper":
        sizes = np.array(work.shape[2:])
        per_axis = (work.shape[0], len(sizes))
        inputs += [
            rng.uniform(0.3, 0.7, per_axis) * sizes,
            rng.uniform(1.5, 4, per_axis) * work.size / sizes,
        ]
    return [value.astype(dtype, copy=False) for value in inputs]


def our_output(work: Workload, inputs: list[Any]) -> Any:
    rank = len(work.shape) - 2
    if work.family == "convolution":
        return getattr(po, f"conv{rank}d")(*inputs, **work.options)
    if work.family == "max pool":
        return getattr(po, f"max_pool{rank}d")(*inputs, work.size, **work.options)
    if work.family == "LRN":
        return po.lrn(*inputs, work.size, **work.options)
    return po.attention_crop(*inputs, work.size)


def make_upstream(work: Workload, inputs: list[np.ndarray]) -> np.ndarray:
    symbols = [pt.tensor(dtype=v.dtype.name, shape=v.shape) for v in inputs]
    shape = our_output(work, symbols).type.shape
    return np.random.default_rng(1).standard_normal(shape, dtype=inputs[0].dtype)


def symbols_like(values: Sequence[np.ndarray]) -> list[Any]:
    return [pt.tensor(dtype=v.dtype.name, shape=(None,) * v.ndim) for v in values]


def compile_gradients(
    build: Callable[..., Any],
    inputs: Sequence[np.ndarray],
    fixed: Sequence[np.ndarray] = (),
    mode: Any = None,
) -> Any:
    """(*inputs, *fixed, upstream) -> the output and the gradients of the inputs."""
    symbols = symbols_like([*inputs, *fixed])
    output = build(*symbols)
    upstream = output.type()
    gradients = pytensor.grad(None, symbols[: len(inputs)], known_grads={output: upstream})
    return pytensor.function([*symbols, upstream], [output, *gradients], mode=mode)


def compile_pass(work: Workload, inputs: list[np.ndarray], mode: Any = None) -> Any:
    return compile_gradients(lambda *symbols: our_output(work, list(symbols)), inputs, mode=mode)


def ours(work: Workload, inputs: list[np.ndarray], upstream: np.ndarray) -> Pass:
    function = compile_pass(work, inputs)
    return lambda: function(*inputs, upstream)


def check_agreement(results: dict[str, list[Any]], dtype: str, tolerance: float = 0) -> None:
    for name, values in results.items():
        for ours, theirs in zip(results["ours"], values, strict=True):
            error = np.linalg.norm(ours - np.asarray(theirs)) / (np.linalg.norm(ours) or 1)
            if not error <= (tolerance or AGREEMENT[dtype]):
                raise AssertionError(f"{name} differs from ours by {error:.1e}")
