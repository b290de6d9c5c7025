"""One pass of a workload, output and every gradient, in PyTorch."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from our_pass import Pass
from workloads import Workload


def dense_crop(xp: Any, x: Any, location: Any, scale: Any, patch_shape: tuple[int, ...]) -> Any:
    """The cropper's formula with one matrix product per axis; `xp` is torch or jax.numpy."""
    like_x = {"dtype": x.dtype} | ({"device": x.device} if xp is torch else {})
    for axis, patch in enumerate(patch_shape):
        size = x.shape[2 + axis]
        zoom = scale[:, axis, None, None]
        offsets = xp.arange(patch, **like_x)[:, None] - (patch - 1) / 2
        centre = location[:, axis, None, None] + offsets / zoom
        sigma = 0.5 / xp.clip(zoom, None, 1)
        u = (xp.arange(size, **like_x) - centre) / sigma
        weights = xp.exp(-0.5 * u * u) / (math.sqrt(2 * math.pi) * sigma)
        axes = "xyz"[: len(patch_shape)]
        x = xp.einsum(f"np{axes[axis]},nc{axes}->nc{axes.replace(axes[axis], 'p')}", weights, x)
    return x


@contextmanager
def flushed_denormals() -> Iterator[None]:
    """For PyTorch alone: the dense weights' tails would otherwise slow it severalfold."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def start_torch_threads() -> None:
    """Threads inherit the flush mode when they start, and PyTorch sets it for the caller only."""
    with flushed_denormals():
        torch.ones(1 << 20).exp().sum()


def freshly_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch gives up on code that it has compiled for too many shapes, so it forgets the last."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def torch_output(work: Workload, inputs: list[Any]) -> Any:
    rank = len(work.shape) - 2
    if work.family == "convolution":
        return getattr(F, f"conv{rank}d")(*inputs, **work.options)
    if work.family == "max pool":
        return getattr(F, f"max_pool{rank}d")(*inputs, work.size, **work.options)
    if work.family == "LRN":
        return F.local_response_norm(*inputs, work.size, **work.options)
    return dense_crop(torch, *inputs, work.size)


def pytorch(
    work: Workload,
    inputs: list[np.ndarray],
    upstream: np.ndarray,
    channels_last: bool = False,
    device: str = "cpu",
    compiled: bool = False,
) -> Pass:
    def eager(*tensors: Any) -> Any:
        return torch_output(work, list(tensors))

    build = freshly_compiled(eager) if compiled else eager
    return torch_pass(build, inputs, upstream, (), channels_last, device)


def torch_pass(
    build: Callable[..., Any],
    inputs: list[np.ndarray],
    upstream: np.ndarray,
    fixed: Sequence[np.ndarray] = (),
    channels_last: bool = False,
    device: str = "cpu",
) -> Pass:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
    *given, cotangent = (
        torch.from_numpy(v)
        .to(device)
        .contiguous(memory_format=formats.get(v.ndim, torch.contiguous_format))
        for v in [*inputs, *fixed, upstream]
    )
    tensors = [tensor.requires_grad_() for tensor in given[: len(inputs)]]

    def run() -> list[Any]:
        with flushed_denormals():
            output = build(*given)
            return [output.detach(), *torch.autograd.grad(output, tensors, cotangent)]

    return run
