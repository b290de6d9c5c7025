"""Our Ops on PyTorch's primitives."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from pytensor.link.pytorch.dispatch.basic import pytorch_funcify
from pytensor.scalar import EQ, Pow
from torch.nn import functional

from pytensor_ops.backends import arrays
from pytensor_ops.backends.arrays import Array, Framework, Slide


class Torch(Framework):
    xp = torch

    def values(self, x: Any) -> np.ndarray | None:
        return torch.as_tensor(x).cpu().numpy()

    def array(self, values: Any, like: Array | None = None) -> Array:
        return torch.as_tensor(values, device=None if like is None else like.device)

    def dtype(self, name: str) -> Any:
        return getattr(torch, name)

    def cast(self, x: Array, dtype: Any) -> Array:
        return x.to(dtype)

    def take(self, x: Array, indices: np.ndarray, axis: int) -> Array:
        return x.index_select(axis, self.array(indices.ravel(), x)).unflatten(axis, indices.shape)

    def take_along(self, x: Array, indices: Array, axis: int) -> Array:
        return x.gather(axis, indices)

    def pullback(self, function: Callable[..., Any], *at: Array) -> Callable[..., Any]:
        return torch.func.vjp(function, *at)[1]

    def repeat(self, count: int, step: Callable[[Any], Any], state: Any) -> Any:
        for _ in range(count):
            state = step(state)
        return state

    def map(self, function: Callable[..., Any], inputs: Sequence[Any], mapped: list[bool]) -> Any:
        # A loop, since under vmap validation could not read labels.
        rows = [
            function(*(x[i] if m else x for x, m in zip(inputs, mapped, strict=True)))
            for i in range(len(inputs[mapped.index(True)]))
        ]
        return [torch.stack(column) for column in zip(*rows, strict=True)]

    def conv(self, x: Array, w: Array, slide: Slide, groups: int) -> Array:
        conv = (functional.conv1d, functional.conv2d, functional.conv3d)[len(slide) - 1]
        x, options = self._padded(x, slide)
        return conv(x, w, None, *options, groups)

    def conv_gradient(
        self, x: Array, w: Array, dy: Array, slide: Slide, groups: int, wanted: int
    ) -> Array:
        # Without the forward pass that a pullback would run first.
        padded, options = self._padded(x, slide)
        if all(a.span == 1 for a in slide) and any(a.stride > 1 for a in slide):
            # With channels last, oneDNN's AVX2 kernel for this can hang.
            dy, w = (t.clone(memory_format=torch.contiguous_format) for t in (dy, w))
            padded = padded.clone(memory_format=torch.contiguous_format)
        mask = [wanted == 0, wanted == 1, False]
        gradient = torch.ops.aten.convolution_backward(
            dy, padded, w, None, *options, False, [0] * len(slide), groups, mask
        )[wanted]
        if wanted == 1 or padded.shape == x.shape:
            return gradient
        return functional.pad(gradient, [-n for a in slide[::-1] for n in (a.before, a.after)])

    def _padded(self, x: Array, slide: Slide) -> tuple[Array, list[list[int]]]:
        """x with any padding that PyTorch's own cannot express, and the options that remain."""
        padding = [axis.before for axis in slide]
        if any((a.size + 2 * a.before - a.span) // a.stride + 1 != a.out for a in slide):
            x = functional.pad(x, [n for a in slide[::-1] for n in (a.before, a.after)])
            padding = [0] * len(slide)
        return x, [[a.stride for a in slide], padding, [a.dilation for a in slide]]

    def matmul(self, a: Array, b: Array) -> Array:
        return a @ b


# Outside torch.compile's graphs, where shapes and labels have values that validation can read.
arrays.register(pytorch_funcify, Torch(), torch.compiler.disable)

# Our gradients' graphs hold these. PyTensor looks them up by NumPy's names, but PyTorch has no
# `power`, and its `equal` gives one bool for the whole array.
for _op, _function in [(Pow, torch.pow), (EQ, torch.eq)]:
    if _op not in pytorch_funcify.registry:
        pytorch_funcify.register(_op, lambda op, function=_function, **kwargs: function)
