"""One pass of a workload, output and every gradient, in JAX and in all the contenders."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from our_pass import Pass, ours
from torch_pass import dense_crop, pytorch
from workloads import Workload

jax.config.update("jax_enable_x64", True)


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


def jax_pass(
    build: Callable[..., Any],
    inputs: list[np.ndarray],
    upstream: np.ndarray,
    fixed: Sequence[np.ndarray] = (),
) -> Pass:
    @jax.jit
    def both(arrays: list[Any], others: list[Any], cotangent: Any) -> list[Any]:
        output, pullback = jax.vjp(lambda *a: build(*a, *others), *arrays)
        return [output, *pullback(cotangent)]

    arguments = jax.tree.map(jnp.asarray, (inputs, list(fixed), upstream))
    return lambda: jax.block_until_ready(both(*arguments))


def all_passes(work: Workload, inputs: list[np.ndarray], upstream: np.ndarray) -> dict[str, Pass]:
    passes = {
        "ours": ours(work, inputs, upstream),
        "torch": pytorch(work, inputs, upstream),
        "jax": jax_pass(partial(jax_output, work), inputs, upstream),
    }
    if len(work.shape) > 3:
        passes["torch-cl"] = pytorch(work, inputs, upstream, channels_last=True)
    return passes
