"""Seeded random shapes and options for each Op, over several orders of magnitude."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from operations import plain_flow
from torch_pass import dense_crop

import pytensor_ops as po

# Of the largest array, and of a pass's multiplications or comparisons.
LEAST_ELEMENTS, MOST_ELEMENTS, MOST_WORK = 1e3, 6e6, 1.5e9


@dataclass
class Case:
    """Both functions take channels first. `fixed` are further inputs, which get no gradient."""

    label: str
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    shapes: list[tuple[int, ...]]
    work: float = 0
    fixed: list[np.ndarray] = field(default_factory=list)
    # Whether ours takes `channels_last`, and whether input 1 is then a bank of filters.
    has_layouts: bool = False
    has_filters: bool = False
    # Normal values -> values that suit the Op.
    adjust: Callable[[list[np.ndarray]], list[np.ndarray]] = list


class Draw:
    def __init__(self, *seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def among(self, *choices: Any) -> Any:
        return choices[self.rng.integers(len(choices))]

    def size(self, least: float, most: float) -> int:
        """Every order of magnitude is as likely. Users like powers of two, and caches do not."""
        size = math.exp(self.rng.uniform(math.log(least), math.log(most + 1)))
        rounded = 2 ** round(math.log2(size))
        return rounded if self.rng.random() < 0.3 and least <= rounded <= most else int(size)

    def data(self, rank: int) -> tuple[int, ...]:
        longest = [4e6, 2048, 128][rank - 1]
        sizes = [self.size(2, longest) for _ in range(rank)]
        return self.size(1, 256), self.size(1, 1024), *self.among(sizes, sizes[:1] * rank)

    def window(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        usual = self.among(2, 3, 3, 5, 7)
        return self.among(
            *[tuple(min(usual, size) for size in sizes)] * 2,
            tuple(self.size(1, size) for size in sizes),
        )


def described(**options: Any) -> str:
    return " ".join(f"{name}={value}".replace(" ", "") for name, value in options.items())


def outputs(sizes: Any, kernel: Any, options: dict[str, Any]) -> int:
    dilation = options.get("dilation", 1)
    axes = zip(sizes, kernel, options["stride"], options["padding"], strict=True)
    return math.prod(max((n + 2 * p - dilation * (k - 1) - 1) // s + 1, 0) for n, k, s, p in axes)


def sliding(draw: Draw, kernel: tuple[int, ...]) -> dict[str, Any]:
    stride = draw.among(1, 1, 2, draw.size(1, 8), None)
    return {
        "stride": kernel if stride is None else (stride,) * len(kernel),
        "padding": draw.among((0,) * len(kernel), tuple(k // 2 for k in kernel)),
    }


def convolution(draw: Draw, name: str = "conv") -> Case:
    rank = draw.among(1, 2, 2, 2, 3)
    batch, channels, *sizes = draw.data(rank)
    groups = draw.among(1, 1, 1, channels, draw.size(2, 32))
    each, filters = -(-channels // groups), draw.size(1, max(512 // groups, 2))
    kernel = draw.among(draw.window(tuple(sizes)), draw.window(tuple(sizes)), (1,) * rank)
    options = sliding(draw, kernel) | {"dilation": draw.among(1, 1, 1, 2, 3), "groups": groups}
    x, w = (batch, each * groups, *sizes), (filters * groups, each, *kernel)
    places = batch * outputs(sizes, kernel, options)
    if name == "conv_transpose":
        w, places = (each * groups, filters, *kernel), batch * math.prod(sizes)
    function = f"{name}{rank}d"
    return Case(
        f"{function} {described(x=x, w=w, **options)}",
        partial(getattr(po, function), **options),
        partial(getattr(F, function), **options),
        [x, w, (filters * groups,)],
        places * math.prod(w),
        has_layouts=True,
        has_filters=True,
    )


def pooling(draw: Draw, name: str) -> Case:
    x = draw.data(rank := draw.among(1, 2, 2, 2, 3))
    kernel = draw.among(*[draw.window(x[2:])] * 5, x[2:])
    options = sliding(draw, kernel) | {"kernel_size": kernel}
    options |= draw.among({}, {}, {}, {"ceil_mode": True})
    options |= draw.among(
        {}, {}, {}, {"dilation": 2} if name == "max" else {"count_include_pad": False}
    )
    function = f"{name}_pool{rank}d"
    return Case(
        f"{function} {described(x=x, **options)}",
        partial(getattr(po, function), **options),
        partial(getattr(F, function), **options),
        [x],
        # PyTorch compares or adds one value at a time.
        8 * x[0] * x[1] * outputs(x[2:], kernel, options) * math.prod(kernel),
        has_layouts=True,
    )


def normalisation(draw: Draw) -> Case:
    x = draw.data(draw.among(1, 2, 2))
    options = dict(size=draw.size(1, 64) | 1, beta=draw.among(0.75, 0.6))
    pair = partial(po.lrn, **options), partial(F.local_response_norm, **options)
    return Case(
        f"lrn {described(x=x, **options)}", *pair, [x], 100 * math.prod(x), has_layouts=True
    )


def cropping(draw: Draw) -> Case:
    x = draw.data(rank := draw.among(1, 2, 2, 3))
    patch = tuple(draw.size(1, min(2 * size, 256)) for size in x[2:])
    zoom = draw.among(1, 1.5, 4, 16)

    def geometry(values: list[np.ndarray]) -> list[np.ndarray]:
        image, location, scale = values
        return [image, (0.5 + 0.1 * location) * x[2:], np.exp(0.1 * scale) * zoom * patch / x[2:]]

    return Case(
        f"attention_crop {described(x=x, patch=patch, zoom=zoom)}",
        partial(po.attention_crop, patch_shape=patch),
        partial(dense_crop, torch, patch_shape=patch),
        [x, (x[0], rank), (x[0], rank)],
        (x[1] + 100) * math.prod(x) / x[1] * max(patch),
        adjust=geometry,
    )


def rows(draw: Draw, name: str) -> Case:
    x = tuple(draw.among(1, *[draw.size(2, most)] * 2) for most in (1e5, 4e6, 4e6))
    x, fixed = (x[0], max(x[1], 2), x[2]), []
    ours, theirs = partial(getattr(po, name), axis=1), partial(F.cross_entropy, reduction="none")
    if "entropy" not in name:
        theirs = partial(getattr(torch, name), dim=1)
    elif math.prod(x) <= MOST_ELEMENTS and "sparse" in name:
        fixed = [draw.rng.integers(x[1], size=x[::2])]
    elif math.prod(x) <= MOST_ELEMENTS:
        fixed = [draw.rng.random(x) / x[1]]
    # PyTorch has a faster kernel for a matrix.
    keep = slice(2 if x[2] == 1 else 3)
    fixed = [value.reshape(value.shape[:-1]) if x[2] == 1 else value for value in fixed]
    return Case(f"{name} {described(x=x[keep], axis=1)}", ours, theirs, [x[keep]], fixed=fixed)


def activation(draw: Draw) -> Case:
    name, x = draw.among("relu", "relu6", "sincos"), (draw.size(1, 4096), draw.size(1, 1e5))
    pair = getattr(po, name), getattr(F, name, None)
    if name == "sincos":
        pair = lambda x: sum(po.sincos(x)[1:], po.sincos(x)[0]), lambda x: x.sin() + x.cos()
    return Case(f"{name} {described(x=x)}", *pair, [x])


def columns(draw: Draw, name: str) -> Case:
    x = draw.data(2)
    kernel = draw.window(x[2:])
    options = sliding(draw, kernel) | {"kernel_size": kernel, "dilation": draw.among(1, 1, 2)}
    cols = x[0], x[1] * math.prod(kernel), outputs(x[2:], kernel, options)
    label = f"{name} {described(x=x, **options)}"
    if name == "im2col":
        return Case(label, partial(po.im2col, **options), partial(F.unfold, **options), [x])
    options["output_size"] = x[2:]
    return Case(label, partial(po.col2im, **options), partial(F.fold, **options), [cols])


def flow(draw: Draw) -> Case:
    x, iterations = (draw.size(4, 2048), draw.size(4, 2048)), draw.size(1, 100)

    def repeat(step: Callable[[Any], Any], value: Any) -> Any:
        for _ in range(iterations):
            value = step(value)
        return value

    def pad(value: Any, width: int) -> Any:
        return F.pad(value, (width,) * 4, "replicate")

    return Case(
        f"horn_schunck {described(x=x, iterations=iterations)}",
        lambda *frames: po.horn_schunck(*frames, iterations=iterations)[0],
        lambda *frames: plain_flow(torch, pad, repeat, *frames)[0],
        [x, x],
        200 * math.prod(x) * iterations,
    )


KINDS: dict[str, Callable[[Draw], Case]] = {
    "conv": convolution,
    "conv_transpose": partial(convolution, name="conv_transpose"),
    **{f"{name}_pool": partial(pooling, name=name) for name in ("max", "avg")},
    "lrn": normalisation,
    "attention_crop": cropping,
    **{
        name: partial(rows, name=name)
        for name in (
            "softmax",
            "log_softmax",
            "softmax_cross_entropy",
            "sparse_softmax_cross_entropy",
        )
    },
    "activations": activation,
    **{name: partial(columns, name=name) for name in ("im2col", "col2im")},
    "horn_schunck": flow,
}
