"""In place of `theano.tensor.signal.pool`."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import pytensor.tensor as pt
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops.ops._arguments import ANY_RANK, Arguments, Ints, promote
from pytensor_ops.ops._base import sizes_of, wide_integers
from pytensor_ops.ops._window import window_props
from pytensor_ops.ops.pool import AvgPool, MaxPool, PoolOp, TiedMaxPool
from pytensor_ops.theano._arguments import either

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


def _pool(rank: int) -> Callable[..., TensorVariable]:
    def pool(
        input: TensorLike,
        ws: Ints | None = None,
        ignore_border: bool | None = None,
        stride: Ints | None = None,
        pad: Ints = 0,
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
            The window's size.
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
        kernel = args.integers("ws", either(args, ws=ws, ds=ds), rank, least=1)
        stride = either(args, stride=stride, st=st)
        pads = args.integers("pad", pad, rank, least=0)
        if padding is not None:
            either(args, pad=pad if any(pads) else None, padding=padding)
            pads = args.integers("padding", padding, rank, least=0)
        whole = ignore_border is not None and args.flag("ignore_border", ignore_border)
        if not isinstance(mode, str) or mode not in _MODES:
            raise args.error(ValueError, "mode", f"be one of {_MODES}", mode)
        if any(pads) and not whole:
            raise args.error(ValueError, "pad", "be 0 unless ignore_border=True", pads)
        if any(p >= k for p, k in zip(pads, kernel, strict=True)):
            raise args.error(ValueError, "pad", f"be below ws, which is {kernel}", pads)

        props: dict[str, Any] = window_props(
            args, rank, kernel if stride is None else stride, pads, 1, False
        )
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
