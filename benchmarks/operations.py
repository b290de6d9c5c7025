"""Softmax, cross-entropy, im2col, optical flow and Adam, beside PyTorch and JAX."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor
import pytensor.tensor as pt
import torch
import torch.nn.functional as F
from contenders import jax_pass
from measure import interleaved
from our_pass import Pass, check_agreement, compile_gradients, symbols_like
from torch_pass import torch_pass

import pytensor_ops as po

Build = Callable[..., Any]


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, dtype="float32")


def passes(
    builds: dict[str, Build], inputs: list[np.ndarray], fixed: Sequence[np.ndarray] = ()
) -> dict[str, Pass]:
    """The output and the gradients of `inputs`. A build's name starts with its framework's."""
    upstream = normal(*builds["ours"](*inputs, *fixed).type.shape, seed=1)
    function = compile_gradients(builds["ours"], inputs, fixed)
    made: dict[str, Pass] = {"ours": partial(function, *inputs, *fixed, upstream)}
    for name, build in builds.items():
        if name.startswith("jax"):
            made[name] = jax_pass(build, inputs, upstream, fixed)
        if name.startswith("torch"):
            made[name] = torch_pass(build, inputs, upstream, fixed)
        if name.startswith("torch") and inputs[0].ndim == 4:
            made[f"{name}-cl"] = torch_pass(build, inputs, upstream, fixed, channels_last=True)
    return made


def softmax(*shape: int) -> dict[str, Pass]:
    builds = {
        "ours": partial(po.softmax, axis=1),
        "torch": partial(torch.softmax, dim=1),
        "jax": partial(jax.nn.softmax, axis=1),
    }
    return passes(builds, [normal(*shape)])


def cross_entropy(*shape: int) -> dict[str, Pass]:
    def in_jax(x: Any, labels: Any) -> Any:
        return jax.nn.logsumexp(x, 1) - jnp.take_along_axis(x, labels[:, None], 1)[:, 0]

    builds = {
        "ours": partial(po.sparse_softmax_cross_entropy, axis=1),
        "torch": partial(F.cross_entropy, reduction="none"),
        "jax": in_jax,
    }
    labels = np.random.default_rng(0).integers(shape[1], size=(shape[0], *shape[2:]))
    return passes(builds, [normal(*shape)], [labels])


def dense_cross_entropy(*shape: int) -> dict[str, Pass]:
    builds = {
        "ours": partial(po.softmax_cross_entropy, axis=1),
        "torch": partial(F.cross_entropy, reduction="none"),
        "jax": lambda x, targets: -(targets * jax.nn.log_softmax(x, 1)).sum(1),
    }
    return passes(builds, [normal(*shape)], [np.abs(normal(*shape, seed=2)) / shape[1]])


def im2col(shape: tuple[int, ...], size: int, stride: int, padding: int) -> dict[str, Pass]:
    def by_slices(x: Any) -> Any:
        x = jnp.pad(x, [(0, 0)] * 2 + [(padding, padding)] * 2)
        height, width = (n - size + 1 for n in x.shape[2:])
        taps = [
            x[..., i : i + height : stride, j : j + width : stride]
            for i, j in np.ndindex(size, size)
        ]
        return jnp.stack(taps, 2).reshape(len(x), shape[1] * size**2, -1)

    def by_patches(x: Any) -> Any:
        y = jax.lax.conv_general_dilated_patches(
            x, (size,) * 2, (stride,) * 2, [(padding,) * 2] * 2
        )
        return y.reshape(*y.shape[:2], -1)

    options = dict(kernel_size=size, stride=stride, padding=padding)
    builds = {
        "ours": partial(po.im2col, **options),
        "torch": partial(F.unfold, **options),
        "jax": by_slices,
        "jax-patches": by_patches,
    }
    return passes(builds, [normal(*shape)])


def plain_flow(xp: Any, pad: Build, repeat: Build, frame0: Any, frame1: Any) -> Any:
    """Horn-Schunck by shifted slices, which both peers run faster than a convolution."""
    p = pad(frame1[None], 2)[0]
    ix = (8 * (p[2:-2, 3:-1] - p[2:-2, 1:-3]) - (p[2:-2, 4:] - p[2:-2, :-4])) / 12
    iy = (8 * (p[3:-1, 2:-2] - p[1:-3, 2:-2]) - (p[4:, 2:-2] - p[:-4, 2:-2])) / 12
    slopes, it, inverse = xp.stack([ix, iy]), frame1 - frame0, 1 / (ix * ix + iy * iy + 225)

    def step(flow: Any) -> Any:
        p = pad(flow, 1)
        sides = p[:, :, :-2] + p[:, :, 2:]
        whole = sides + 2 * p[:, :, 1:-1]
        mean = (whole[:, :-2] + whole[:, 2:] + 2 * sides[:, 1:-1]) / 12
        return mean - slopes * ((ix * mean[0] + iy * mean[1] + it) * inverse)

    return repeat(step, 0 * slopes)


def flow(height: int, width: int, gradient: bool = False) -> dict[str, Pass]:
    def repeat(step: Build, value: Any) -> Any:
        for _ in range(100):
            value = step(value)
        return value

    in_torch = partial(plain_flow, torch, lambda x, n: F.pad(x, (n,) * 4, "replicate"), repeat)
    in_jax = partial(
        plain_flow,
        jnp,
        lambda x, n: jnp.pad(x, [(0, 0), (n, n), (n, n)], "edge"),
        lambda step, value: jax.lax.fori_loop(0, 100, lambda _, v: step(v), value),
    )
    frames = [40 * normal(height, width, seed=seed) for seed in (0, 1)]
    if gradient:
        builds = {
            "ours": lambda *f: pt.stack(po.horn_schunck(*f)),
            "torch": in_torch,
            "jax": in_jax,
        }
        return passes(builds, frames)
    symbols, arrays, jitted = symbols_like(frames), list(map(jnp.asarray, frames)), jax.jit(in_jax)
    return {
        "ours": partial(pytensor.function(symbols, po.horn_schunck(*symbols)), *frames),
        "torch": lambda: in_torch(*map(torch.from_numpy, frames)),
        "jax": lambda: jitted(*arrays).block_until_ready(),
    }


def resnet50_shapes() -> list[tuple[int, ...]]:
    """Its 25.6 million parameters, in 160 arrays without the last bias."""
    filters, channels = [(64, 3, 7, 7)], 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        filters.append((4 * width, channels, 1, 1))
        for _ in range(blocks):
            filters += [(width, channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            channels = 4 * width
    return [shape for w in filters for shape in (w, w[:1], w[:1])] + [(1000, channels)]


def adam(shapes: list[tuple[int, ...]]) -> dict[str, Pass]:
    start, gradients = ([normal(*shape, seed=seed) for shape in shapes] for seed in (0, 1))
    shared, given = [pytensor.shared(v) for v in start], [pytensor.shared(v) for v in gradients]
    step = pytensor.function([], [], updates=po.optim.adam(given, shared))
    tensors = [torch.tensor(value) for value in start]
    for tensor, gradient in zip(tensors, gradients, strict=True):
        tensor.grad = torch.tensor(gradient)
    optimiser = torch.optim.Adam(tensors, fused=True)
    return {
        "ours": lambda: step() or [shared[0].get_value(borrow=True)],
        "torch": lambda: optimiser.step() or tensors[:1],
    }


# A name, the contenders, and the target for the fastest peer's time over ours, if it has one.
CASES: list[tuple[str, Callable[[], dict[str, Pass]], float | None]] = [
    ("cross-entropy 256x32000", partial(cross_entropy, 256, 32000), 1.5),
    ("cross-entropy 8x21x128x128", partial(cross_entropy, 8, 21, 128, 128), 1.5),
    ("cross-entropy 65536x10", partial(cross_entropy, 65536, 10), None),
    ("cross-entropy 1024x1000", partial(cross_entropy, 1024, 1000), None),
    ("dense cross-entropy 256x32000", partial(dense_cross_entropy, 256, 32000), 1.5),
    ("dense cross-entropy 8x21x128x128", partial(dense_cross_entropy, 8, 21, 128, 128), 1.5),
    ("softmax 256x32000", partial(softmax, 256, 32000), 1.2),
    ("softmax 8x21x128x128", partial(softmax, 8, 21, 128, 128), 1.2),
    ("softmax 16384x128", partial(softmax, 16384, 128), None),
    ("softmax 4x150x60x60", partial(softmax, 4, 150, 60, 60), None),
    ("im2col 16x64x56x56, 3x3", partial(im2col, (16, 64, 56, 56), 3, 1, 1), 1.5),
    ("im2col 8x3x224x224, 7x7, stride 2", partial(im2col, (8, 3, 224, 224), 7, 2, 3), None),
    ("im2col 32x256x7x7, 3x3", partial(im2col, (32, 256, 7, 7), 3, 1, 1), None),
    ("Horn-Schunck 480x640, forward", partial(flow, 480, 640), 2),
    ("Horn-Schunck 480x640", partial(flow, 480, 640, gradient=True), None),
    ("Horn-Schunck 100x100, forward", partial(flow, 100, 100), None),
    ("Adam step, 160 arrays", lambda: adam(resnet50_shapes()), 1),
]


def report(only: str = "") -> None:
    print("\n### Other operations, float32\n")
    print("| work | ours, ms | fastest peer, ms | peer / ours | target |\n" + "| --- " * 5 + "|")
    for name, make, target in CASES:
        if only not in name:
            continue
        contenders = make()
        check_agreement({name: run() for name, run in contenders.items()}, "float32")
        times = interleaved(contenders, drop_slow=True)
        ours, peer = times.pop("ours"), min(times, key=times.__getitem__)
        ratio = times[peer] / ours
        verdict = f"{target} {'met' if ratio >= target else 'MISSED'}" if target else ""
        cells = f"{ours * 1e3:.2f} | {times[peer] * 1e3:.2f} {peer} | {ratio:.2f} | {verdict}"
        print(f"| {name} | {cells} |", flush=True)
