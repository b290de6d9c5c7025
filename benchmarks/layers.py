"""A pass of each layer of the modern networks in the "NATIVE" mode, beside PyTorch."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
import torch
import torch.nn.functional as F
from measure import interleaved
from operations import normal
from our_pass import Pass, check_agreement, compile_gradients
from torch_pass import torch_pass

import pytensor_ops as po

Shape = tuple[int, ...]


class Layer(NamedTuple):
    """Both builds take arrays of the `shapes`, which get gradients, and then those `fixed`."""

    name: str
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    shapes: Sequence[Shape]
    fixed: Sequence[np.ndarray] = ()


def _norms() -> Iterator[Layer]:
    for x in [(32, 64, 32, 32), (32, 512, 4, 4), (32, 96, 48, 48), (32, 576, 6, 6)]:
        yield Layer(
            "batch_norm",
            po.batch_norm,
            lambda x, *affine: F.batch_norm(x, None, None, *affine, training=True),
            [x, x[1:2], x[1:2]],
        )
    for x in [(8, 32, 64, 64), (8, 128, 16, 16)]:
        builds = (lambda x, *rest, f=f: f.group_norm(x, 8, *rest) for f in (po, F))
        yield Layer("group_norm", *builds, [x, x[1:2], x[1:2]])
    yield Layer(
        "instance_norm",
        po.instance_norm,
        lambda x, *affine: F.instance_norm(x, None, None, *affine),
        [(8, 64, 32, 32), (64,), (64,)],
    )
    tokens = [(32, 64, 192), (192,), (192,)]
    yield Layer("layer_norm", po.layer_norm, lambda x, *r: F.layer_norm(x, (192,), *r), tokens)
    yield Layer("rms_norm", po.rms_norm, lambda x, w: F.rms_norm(x, (192,), w, 1e-6), tokens[:2])


def _resampling() -> Iterator[Layer]:
    for x in [(8, 32, 64, 64), (8, 128, 16, 16)]:
        ours = partial(po.pad, padding=1, mode="reflect")
        yield Layer("pad", ours, partial(F.pad, pad=(1,) * 4, mode="reflect"), [x])
    for x in [(8, 128, 16, 16), (8, 64, 32, 32)]:
        theirs = partial(F.interpolate, scale_factor=2, mode="bilinear")
        yield Layer("resize", partial(po.resize, scale=2), theirs, [x])
    for kind in ("avg", "max"):
        name = f"adaptive_{kind}_pool2d"
        for x, size in [((32, 144, 24, 24), 1), ((32, 256, 13, 13), 6)]:
            yield Layer(name, *(partial(getattr(f, name), output_size=size) for f in (po, F)), [x])
    yield Layer(
        "grid_sample",
        lambda x, theta: po.grid_sample(x, po.affine_grid(0.4 * theta, (64, 64))),
        lambda x, theta: F.grid_sample(
            x, F.affine_grid(0.4 * theta, (32, 3, 64, 64), False), align_corners=False
        ),
        [(32, 3, 128, 128), (32, 2, 3)],
    )


def _others() -> Iterator[Layer]:
    for name in ("silu", "gelu", "leaky_relu", "elu", "hardswish", "hardsigmoid"):
        yield Layer(name, getattr(po, name), getattr(F, name), [(32, 64, 768)])
    for q in [(32, 3, 64, 64), (1, 8, 1024, 64)]:
        builds = po.scaled_dot_product_attention, F.scaled_dot_product_attention
        yield Layer("attention", *builds, [q] * 3)
    yield Layer(
        "dropout",
        lambda x: po.dropout(x, 0.1, pt.random.shared_rng(seed=0))[1],
        partial(F.dropout, p=0.1),
        [(32, 64, 768)],
    )
    yield Layer(
        "smoothed cross-entropy",
        partial(po.sparse_softmax_cross_entropy, axis=1, label_smoothing=0.1, ignore_index=0),
        partial(F.cross_entropy, reduction="none", label_smoothing=0.1, ignore_index=0),
        [(8, 10, 64, 64)],
        [np.random.default_rng(0).integers(10, size=(8, 64, 64))],
    )
    yield Layer(
        "sigmoid_cross_entropy",
        po.sigmoid_cross_entropy,
        partial(F.binary_cross_entropy_with_logits, reduction="none"),
        [(8, 10, 64, 64)],
        [np.random.default_rng(0).random((8, 10, 64, 64), "float32")],
    )


def _passes(layer: Layer) -> dict[str, Pass]:
    inputs = [normal(*shape, seed=k) for k, shape in enumerate(layer.shapes)]
    given = [*inputs, *layer.fixed]
    upstream = normal(*layer.theirs(*map(torch.from_numpy, given)).shape, seed=9)
    with pytensor.config.change_flags(floatX="float32"):
        function = compile_gradients(layer.ours, inputs, layer.fixed, "NATIVE")
    passes: dict[str, Pass] = {"ours": partial(function, *given, upstream)}
    for name in ("torch", "torch-cl")[: 1 + (inputs[0].ndim == 4 and layer.name != "attention")]:
        passes[name] = torch_pass(layer.theirs, inputs, upstream, layer.fixed, name != "torch")
    return passes


def report() -> None:
    print("\n### Layers, in float32 and the NATIVE mode\n")
    print("| layer | input | ours, ms | PyTorch, ms | PyTorch / ours |\n" + "| --- " * 5 + "|")
    ratios = []
    for layer in (*_norms(), *_resampling(), *_others()):
        passes = _passes(layer)
        if layer.name != "dropout":  # Its draws differ.
            # A sample that rounds into the next cell changes the gradient of the grid.
            tolerance = 0.02 if layer.name == "grid_sample" else 0
            check_agreement({name: run() for name, run in passes.items()}, "float32", tolerance)
        ours, *theirs = interleaved(passes).values()
        ratios.append(min(theirs) / ours)
        cells = f"{ours * 1e3:.2f} | {min(theirs) * 1e3:.2f} | {ratios[-1]:.2f}"
        print(f"| {layer.name} | {'x'.join(map(str, layer.shapes[0]))} | {cells} |", flush=True)
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}.")
