"""One pass of a workload, output and every gradient, in the peers."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from our_pass import Pass, ours
from workloads import Workload

jax.config.update("jax_enable_x64", True)


def dense_crop(xp: Any, x: Any, location: Any, scale: Any, patch_shape: tuple[int, ...]) -> Any:
    """The cropper's formula with one matrix product per axis; `xp` is torch or jax.numpy."""
    for axis, patch in enumerate(patch_shape):
        size = x.shape[2 + axis]
        zoom = scale[:, axis, None, None]
        offsets = xp.arange(patch, dtype=x.dtype)[:, None] - (patch - 1) / 2
        centre = location[:, axis, None, None] + offsets / zoom
        sigma = 0.5 / xp.clip(zoom, None, 1)
        u = (xp.arange(size, dtype=x.dtype) - centre) / sigma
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
    """Threads inherit the flush mode when they start, and PyTorch sets it for the caller only.

    Our kernels share those threads, but give them the caller's mode while they run.
    """
    with flushed_denormals():
        torch.ones(1 << 20).exp().sum()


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
    work: Workload, inputs: list[np.ndarray], upstream: np.ndarray, channels_last: bool = False
) -> Pass:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
    *tensors, cotangent = (
        torch.from_numpy(v).contiguous(memory_format=formats.get(v.ndim, torch.contiguous_format))
        for v in [*inputs, upstream]
    )
    for tensor in tensors:
        tensor.requires_grad_()

    def run() -> list[Any]:
        with flushed_denormals():
            output = torch_output(work, tensors)
            return [output.detach(), *torch.autograd.grad(output, tensors, cotangent)]

    return run


def jax_output(work: Workload, x: Any, *others: Any) -> Any:
    rank, options = len(work.shape) - 2, work.options
    stride = (options.get("stride", 1),) * rank
    padding = ((options.get("padding", 0),) * 2,) * rank
    if work.family == "convolution":
        w, bias = others
        y = jax.lax.conv_general_dilated(
            x,
            w,
            stride,
            padding,
            rhs_dilation=(options.get("dilation", 1),) * rank,
            feature_group_count=options.get("groups", 1),
        )
        return y + bias.reshape((-1,) + (1,) * rank)
    if work.family == "max pool":
        window = (1, 1) + (work.size,) * rank
        padding = ((0, 0), (0, 0), *padding)
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, (1, 1, *stride), padding)
    if work.family == "LRN":
        half, channels = work.size // 2, x.shape[1]
        squares = jnp.pad(x * x, ((0, 0), (half, half)) + ((0, 0),) * rank)
        total = sum(squares[:, j : j + channels] for j in range(work.size))
        return x * (1 + 1e-4 / work.size * total) ** -options.get("beta", 0.75)
    return dense_crop(jnp, x, *others, work.size)


def jitted_jax(work: Workload, inputs: list[np.ndarray], upstream: np.ndarray) -> Pass:
    @jax.jit
    def both(arrays: list[Any], cotangent: Any) -> list[Any]:
        output, pullback = jax.vjp(lambda *a: jax_output(work, *a), *arrays)
        return [output, *pullback(cotangent)]

    arrays, cotangent = [jnp.asarray(v) for v in inputs], jnp.asarray(upstream)
    return lambda: jax.block_until_ready(both(arrays, cotangent))


def all_passes(work: Workload, inputs: list[np.ndarray], upstream: np.ndarray) -> dict[str, Pass]:
    passes = {
        "ours": ours(work, inputs, upstream),
        "torch": pytorch(work, inputs, upstream),
        "jax": jitted_jax(work, inputs, upstream),
    }
    if len(work.shape) > 3:
        passes["torch-cl"] = pytorch(work, inputs, upstream, channels_last=True)
    return passes
