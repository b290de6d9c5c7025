"""What `theano.tensor` had and `pytensor.tensor` lacks, or reads differently."""

from collections.abc import Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops.ops._arguments import Arguments
from pytensor_ops.theano._arguments import either, static_shape
from pytensor_ops.theano._constructors import CONSTRUCTORS
from pytensor_ops.theano.variables import with_type

__all__ = [
    "abs_",
    "addbroadcast",
    "batched_dot",
    "batched_tensordot",
    "choose",
    "flatten",
    "inv",
    "mean",
    "patternbroadcast",
    "reshape",
    "sgn",
    "split",
    "stack",
    "tile",
    "unbroadcast",
    *CONSTRUCTORS,
]

globals().update(CONSTRUCTORS)

abs_, inv, sgn = pt.abs, pt.reciprocal, pt.sign


def addbroadcast(x: TensorLike, *axes: int) -> TensorVariable:
    """Declare that these axes have size 1, so that they broadcast."""
    return pt.specify_broadcastable(x, *axes)


def unbroadcast(x: TensorLike, *axes: int) -> TensorVariable:
    """Forget that these axes have size 1, as a loop's first state often must."""
    x, args = pt.as_tensor(x), Arguments("unbroadcast")
    chosen = {args.axis("each axis", axis, x.ndim) + x.ndim for axis in axes}
    shape = tuple(None if d in chosen and n == 1 else n for d, n in enumerate(x.type.shape))
    return with_type(x, x.type.clone(shape=shape))


def patternbroadcast(x: TensorLike, broadcastable: Sequence[bool]) -> TensorVariable:
    """`addbroadcast` the axes whose flag is true, and `unbroadcast` the others."""
    x, sizes = pt.as_tensor(x), static_shape("patternbroadcast", broadcastable)
    if len(sizes) != x.ndim:
        rule = f"have one flag for each axis ({x.ndim})"
        raise Arguments("patternbroadcast").error(ValueError, "broadcastable", rule, broadcastable)
    x = addbroadcast(x, *(d for d, n in enumerate(sizes) if n))
    return unbroadcast(x, *(d for d, n in enumerate(sizes) if not n))


def batched_tensordot(x: TensorLike, y: TensorLike, axes: Any = 2) -> TensorVariable:
    """`tensordot` for each position on the first axis. Listed `axes` count that axis too."""
    x, y = pt.as_tensor(x), pt.as_tensor(y)
    if isinstance(axes, int):
        axes = range(x.ndim - axes, x.ndim), range(1, axes + 1)
    first, second = ([side] if isinstance(side, int) else list(side) for side in axes)
    first, second = [d % x.ndim for d in first], [d % y.ndim for d in second]
    if 0 in first + second or len(first) != len(second):
        rule = "pair up axes other than the first"
        raise Arguments("batched_tensordot").error(ValueError, "axes", rule, axes)
    rows = [d for d in range(1, x.ndim) if d not in first]
    columns = [d for d in range(1, y.ndim) if d not in second]

    def as_matrices(z: Any, *groups: list[int]) -> TensorVariable:
        sizes = [pt.mul(1, *(z.shape[d] for d in group)) if group else 1 for group in groups]
        return z.transpose(0, *groups[0], *groups[1]).reshape((z.shape[0], *sizes))

    product = as_matrices(x, rows, first) @ as_matrices(y, second, columns)
    sizes = [x.shape[0], *(x.shape[d] for d in rows), *(y.shape[d] for d in columns)]
    return product.reshape(sizes)


def batched_dot(a: TensorLike, b: TensorLike) -> TensorVariable:
    """`dot` for each position on the first axis.

    Examples
    --------
    >>> from pytensor_ops.theano.tensor import batched_dot
    >>> batched_dot([[1.0, 2.0], [3.0, 4.0]], [[1.0, 1.0], [0.0, 2.0]]).eval().tolist()
    [3.0, 8.0]
    """
    a, b = pt.as_tensor(a), pt.as_tensor(b)
    if not a.ndim or not b.ndim:
        raise TypeError("batched_dot: a and b must each have a batch axis, got a scalar")
    if a.ndim == b.ndim == 3:
        return a @ b
    if 1 in (a.ndim, b.ndim):
        return pt.shape_padright(a, b.ndim - 1) * pt.shape_padright(b, a.ndim - 1)
    return batched_tensordot(a, b, [a.ndim - 1, max(1, b.ndim - 2)])


def choose(a: TensorLike, choices: Any, out: None = None, mode: Any = "raise") -> TensorVariable:
    """As NumPy's. Theano had an unused `out` before `mode`."""
    if out is not None:
        raise Arguments("choose").error(TypeError, "out", "be None", out)
    return pt.choose(a, choices, mode)


def flatten(x: TensorLike, ndim: int | None = None, outdim: int | None = None) -> TensorVariable:
    """Join the last axes, so that `ndim` are left. `outdim` is its older name."""
    ndim = either(Arguments("flatten"), ndim=ndim, outdim=outdim)
    return pt.flatten(x, 1 if ndim is None else ndim)


def mean(
    input: TensorLike,
    axis: Any = None,
    dtype: str | None = None,
    op: bool = False,
    keepdims: bool = False,
    acc_dtype: str | None = None,
) -> TensorVariable:
    """The mean. `op`, which only chose how to compute it, stands where PyTensor has `keepdims`."""
    return pt.mean(input, axis, dtype, keepdims=keepdims, acc_dtype=acc_dtype)


def reshape(x: TensorLike, newshape: Any, ndim: int | None = None) -> TensorVariable:
    """As PyTensor's, but `ndim` needs no keyword."""
    return pt.reshape(x, newshape, ndim=ndim)


def split(x: TensorLike, splits_size: Any, n_splits: int, axis: int = 0) -> Any:
    """As PyTensor's, but `n_splits` and `axis` need no keyword."""
    return pt.split(x, splits_size, n_splits=n_splits, axis=axis)


def stack(*given: Any, **kwargs: Any) -> TensorVariable:
    """`stack(tensors, axis=0)`, or the older `stack(a, b, ...)`."""
    if given and not kwargs and not isinstance(given[0], list | tuple):
        return pt.stack(given)
    return pt.stack(*given, **kwargs)


def tile(x: TensorLike, reps: Any, ndim: int | None = None) -> TensorVariable:
    """As NumPy's. `ndim` is the result's rank, which a symbolic vector of `reps` leaves open."""
    if ndim is None:
        return pt.tile(x, reps)
    if isinstance(reps, TensorVariable) and reps.ndim == 1:
        padded = pt.concatenate([pt.ones([ndim - reps.shape[0]], reps.dtype), reps])
        reps = [padded[d] for d in range(ndim)]
    return pt.tile(pt.atleast_Nd(x, n=ndim), reps)
