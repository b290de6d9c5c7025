"""In place of `theano.tensor.signal.pool`."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops.ops._arguments import ANY_RANK, Arguments, Ints, promote
from pytensor_ops.ops._base import sizes_of, wide_integers
from pytensor_ops.ops._folding import folded
from pytensor_ops.ops._window import window_props
from pytensor_ops.ops.pool import AvgPool, MaxPool, PoolOp, TiedMaxPool
from pytensor_ops.theano._arguments import either
from pytensor_ops.theano._symbolic_pool import pool_by_indexing

__all__ = ["pool_2d", "pool_3d"]

_MODES = ("max", "sum", "average_inc_pad", "average_exc_pad")


@wide_integers()
def _on_last_axes(op: PoolOp, x: TensorVariable) -> TensorVariable:
    if x.ndim <= op.rank + 2:
        extra = tuple(range(op.rank + 2 - x.ndim))
        return op(pt.expand_dims(x, extra)).squeeze(extra)
    leading, kept = sizes_of(x)[: -op.rank - 1], sizes_of(x)[-op.rank - 1 :]
    y = op(x.reshape((math.prod(leading), *kept)))
    return y.reshape((*leading, *sizes_of(y)[1:]))


def _sizes(args: Arguments, name: str, value: Any, rank: int, least: int) -> tuple[Any, ...]:
    """For each axis an int, or else a symbolic scalar."""
    if isinstance(value := folded(value), Variable) and value.ndim:
        vector = pt.specify_shape(args.index_tensor(name, value, [1], "one for each axis"), rank)
        value = [vector[d] for d in range(rank)]
    return tuple(
        args.index_tensor(name, size, [0], "a scalar")
        if isinstance(size, Variable)
        else args.integer(name, size, least)
        for size in map(folded, args.per_axis(name, value, rank))
    )


def _pool(rank: int) -> Callable[..., TensorVariable]:
    def pool(
        input: TensorLike,
        ws: Ints | None = None,
        ignore_border: bool | None = None,
        stride: Ints | None = None,
        pad: Ints | None = 0,
        mode: str = "max",
        ds: Ints | None = None,
        st: Ints | None = None,
        padding: Ints | None = None,
    ) -> TensorVariable:
        """Pool over the last {rank} axes, as Theano did.

        Parameters
        ----------
        input : tensor_like
            With {rank} axes or more.
        ws : int or sequence of int
            The window's size. If it, `stride` or `pad` is symbolic, the windows are copied out by
            indexing, which is slower than our kernels, and a warning says so.
        ignore_border : bool, optional
            Drop a last window that does not fit, even if none is left. None means False.
        stride : int or sequence of int, optional
            Step between windows; `ws` by default.
        pad : int or sequence of int
            On both sides of each axis. It must be below `ws`, and needs `ignore_border`.
        mode : {{"max", "sum", "average_inc_pad", "average_exc_pad"}}
            Every tied maximum takes the whole gradient. A partial window averages over its
            clipped size.
        ds, st, padding
            Older names for `ws`, `stride` and `pad`.

        Returns
        -------
        TensorVariable

        Examples
        --------
        >>> import numpy as np
        >>> from pytensor_ops.theano import pool_{rank}d
        >>> pool_{rank}d(np.ones((7,) + (5,) * {rank}), (2,) * {rank}).type.shape[:3]
        (7, 3, 3)
        """
        args = Arguments(f"pool_{rank}d")
        x = args.tensor("input", input, ANY_RANK[rank:], f"of which the last {rank} are pooled")
        ws, stride = either(args, ws=ws, ds=ds), either(args, stride=stride, st=st)
        pads = _sizes(args, "pad", 0 if pad is None else pad, rank, least=0)
        if padding is not None:
            either(args, pad=None if pads == (0,) * rank else pad, padding=padding)
            pads = _sizes(args, "padding", padding, rank, least=0)
        kernel = _sizes(args, "ws", ws, rank, least=1)
        steps = kernel if stride is None else _sizes(args, "stride", stride, rank, least=1)
        whole = ignore_border is not None and args.flag("ignore_border", ignore_border)
        if not isinstance(mode, str) or mode not in _MODES:
            raise args.error(ValueError, "mode", f"be one of {_MODES}", mode)
        if any(isinstance(size, Variable) for size in (*kernel, *steps, *pads)):
            return pool_by_indexing(args, x, kernel, steps, pads, whole, mode)
        if any(pads) and not whole:
            raise args.error(ValueError, "pad", "be 0 unless ignore_border=True", pads)
        if any(p >= k for p, k in zip(pads, kernel, strict=True)):
            raise args.error(ValueError, "pad", f"be below ws, which is {kernel}", pads)

        props: dict[str, Any] = window_props(args, rank, steps, pads, 1, False)
        props |= {"padding_mode": "lenient", "kernel_size": kernel, "ceil_mode": not whole}
        if mode == "max" and not x.dtype.startswith("float"):
            return _on_last_axes(MaxPool(**props, positions=None), x)
        if mode == "max":
            return _on_last_axes(TiedMaxPool(**props), *promote(x))
        op = AvgPool(**props, count_include_pad=mode == "average_inc_pad", summed=mode == "sum")
        return _on_last_axes(op, *promote(x))

    pool.__name__ = pool.__qualname__ = f"pool_{rank}d"
    pool.__doc__ = inspect.cleandoc(pool.__doc__ or "").format(rank=rank)
    return pool


pool_2d, pool_3d = _pool(2), _pool(3)
