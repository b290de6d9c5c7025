"""The norms. Their Ops have a `graph`, but it reshapes by sizes that JAX would trace."""

from pytensor_ops.backends.arrays._framework import Array, Framework, Shape, formula
from pytensor_ops.ops import norm
from pytensor_ops.ops._norm_formulas import Formulas


@formula(norm.Moments, norm.Normalize, norm.NormalizeGrad)
def _norm(fw: Framework, op: norm.NormOp, shape: Shape, x: Array, *others: Array) -> list[Array]:
    return getattr(Formulas(op, x), op.operation)(*others)
