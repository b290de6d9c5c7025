"""Puts our Ops in place of pytensor-ml's layers, and of their gradients."""

import sys
import warnings
from contextlib import suppress
from typing import NamedTuple

from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import MergeOptimizer, copy_stack_trace

from pytensor_ops.rewrites.accelerate.pytensor_ml import norms, products, windows
from pytensor_ops.rewrites.accelerate.pytensor_ml.gradients import (
    Formula,
    Replacements,
    differentiated,
    gradients_of,
)

# Those whose formulas we have checked. Even a small release could correct one.
VERSIONS = ("0.3.0",)


class _Layer(NamedTuple):
    module: str
    props: set[str]  # Any other could change what the layer computes.
    formula: Formula | None = None  # For a layer whose gradient has no Op of its own.


_WINDOW, _NORM = {"kernel_size", "stride", "dilation"}, {"n_in", "epsilon", "affine"}
_LAYERS = {
    "ConvLayer": _Layer("conv", _WINDOW),
    "ConvLayerGrad": _Layer("conv", _WINDOW | {"compute_dX", "compute_dW"}),
    "PoolLayer": _Layer("conv", _WINDOW | {"reduction"}),
    "PoolLayerGrad": _Layer("conv", _WINDOW | {"reduction"}),
    "BatchNormLayer": _Layer("norm", _NORM | {"momentum"}, norms.tracking_batch_norm),
    "NoRunningStatsBatchNormLayer": _Layer("norm", _NORM, norms.batch_norm),
    "PredictionBatchNormLayer": _Layer("norm", _NORM, norms.predicting_batch_norm),
    "LayerNormLayer": _Layer("norm", _NORM, norms.layer_norm),
    "RMSNormLayer": _Layer("norm", _NORM, norms.rms_norm),
    "GroupNormLayer": _Layer("norm", _NORM | {"n_groups"}, norms.group_norm),
    "LinearLayer": _Layer("linear", {"n_in", "n_out", "bias"}, products.linear),
    "AttentionLayer": _Layer("attention", {"is_causal", "scale"}, products.attention),
}


def suits(node: Apply) -> bool:
    op, name = node.op, type(node.op).__name__
    if (layer := _LAYERS.get(name)) is None:
        return False
    if type(op) is not getattr(sys.modules.get(f"pytensor_ml.layers.{layer.module}"), name, None):
        return False
    if (version := getattr(sys.modules["pytensor_ml"], "__version__", None)) not in VERSIONS:
        known = ", ".join(VERSIONS)
        message = f"pytensor_ops knows pytensor-ml {known}, so it does not speed up {version}"
        warnings.warn(message, stacklevel=1)
        return False
    if set(op.__props__) != layer.props:
        message = f"pytensor_ops does not speed up a {name} with the props {op.__props__}"
        warnings.warn(message, stacklevel=1)
        return False
    # Attention's fourth input is a mask, which may have any type.
    operands = node.inputs[:3] if name == "AttentionLayer" else node.inputs
    return (
        getattr(op, "reduction", "max") in ("max", "mean")
        and len(getattr(op, "kernel_size", ())) <= 3
        and all(v.dtype in ("float32", "float64") for v in (*operands, *node.outputs))
    )


def _replacements(fgraph: FunctionGraph, node: Apply, linker: str) -> Replacements:
    op, formula = node.op, _LAYERS[type(node.op).__name__].formula
    if formula is None:
        is_pool = hasattr(op, "reduction")
        return windows.pooling(node, linker) if is_pool else windows.convolution(fgraph, node)
    is_linear = formula is products.linear
    if is_linear and linker not in ("cuda", "native"):
        return {}  # There po_matmul decides for all of a function's products, also inside Ops.
    outputs, new = formula(op, *node.inputs), Replacements()
    for found in gradients_of(fgraph, node):
        new |= products.linear_gradient(found) if is_linear else differentiated(formula, op, found)
    return new | dict(zip(node.outputs, outputs, strict=True))


def change(fgraph: FunctionGraph, linker: str) -> None:
    for node in filter(suits, fgraph.toposort()):
        new: Replacements = {}
        # The original allows some things that our Ops refuse, such as a window that does not fit.
        with suppress(TypeError, ValueError):
            new = _replacements(fgraph, node, linker) if node in fgraph.apply_nodes else {}
        pairs = [
            (old, copy_stack_trace(old, value.astype(old.dtype))) for old, value in new.items()
        ]
        fgraph.replace_all(pairs, reason="po_pytensor_ml")
    # Each gradient was built with a forward pass of its own.
    MergeOptimizer().rewrite(fgraph)
