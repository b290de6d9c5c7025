"""The benchmark's passes and training steps in the "CUDA" mode, with our own kernels only.

benchmarks/layers.py and operations.py need PyTorch, so their shapes are repeated here.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt

import pytensor_ops as po
from tests.support.processes import ROOT

sys.path.append(str(ROOT / "benchmarks"))
import modern_networks
import modern_steps
import networks
import our_pass
import workloads

Shape = tuple[int, ...]
# A name, and what makes the one call that is measured.
Case = tuple[str, Callable[[], Any]]
MODE = po.cuda.mode(cudnn=False, cublas=False)


def _normal(shape: Shape, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, "float32")


def _run_pass(
    build: Callable[..., Any], inputs: list[np.ndarray], fixed: Sequence[np.ndarray] = ()
) -> None:
    given = [*inputs, *fixed]
    shape = build(*(pt.tensor(dtype=v.dtype.name, shape=v.shape) for v in given)).type.shape
    our_pass.compile_gradients(build, inputs, fixed, MODE)(*given, _normal(shape, 9))


def _run_workload(work: workloads.Workload) -> None:
    _run_pass(lambda *x: our_pass.our_output(work, list(x)), our_pass.make_inputs(work, "float32"))


def _layer(
    name: str, build: Any, *shapes: Shape, fixed: Callable[[Shape], Any] | None = None
) -> Case:
    def run() -> None:
        inputs = [_normal(shape, seed) for seed, shape in enumerate(shapes)]
        _run_pass(build, inputs, [fixed(shapes[0])] if fixed else [])

    return f"{name}:{'x'.join(map(str, shapes[0]))}", run


def _labels(x: Shape) -> np.ndarray:
    return np.random.default_rng(0).integers(x[1], size=(x[0], *x[2:]))


def _targets(x: Shape) -> np.ndarray:
    return np.random.default_rng(0).random(x, "float32")


def _layers() -> Iterator[Case]:
    for x in [(32, 64, 32, 32), (32, 512, 4, 4), (32, 96, 48, 48), (32, 576, 6, 6)]:
        yield _layer("batch_norm", po.batch_norm, x, x[1:2], x[1:2])
    for x in [(8, 32, 64, 64), (8, 128, 16, 16)]:
        yield _layer("group_norm", lambda x, *rest: po.group_norm(x, 8, *rest), x, x[1:2], x[1:2])
        yield _layer("pad", partial(po.pad, padding=1, mode="reflect"), x)
    yield _layer("instance_norm", po.instance_norm, (8, 64, 32, 32), (64,), (64,))
    yield _layer("layer_norm", po.layer_norm, (32, 64, 192), (192,), (192,))
    yield _layer("rms_norm", po.rms_norm, (32, 64, 192), (192,))
    for x in [(8, 128, 16, 16), (8, 64, 32, 32)]:
        yield _layer("resize", partial(po.resize, scale=2), x)
    for name in ("adaptive_avg_pool2d", "adaptive_max_pool2d"):
        for x, size in [((32, 144, 24, 24), 1), ((32, 256, 13, 13), 6)]:
            yield _layer(name, partial(getattr(po, name), output_size=size), x)
    yield _layer(
        "grid_sample",
        lambda x, theta: po.grid_sample(x, po.affine_grid(0.4 * theta, (64, 64))),
        (32, 3, 128, 128),
        (32, 2, 3),
    )
    for name in ("relu", "silu", "gelu", "leaky_relu", "elu", "hardswish", "hardsigmoid"):
        yield _layer(name, getattr(po, name), (32, 64, 768))
    for q in [(32, 3, 64, 64), (1, 8, 1024, 64)]:
        yield _layer("attention", po.scaled_dot_product_attention, q, q, q)
    rng = pt.random.shared_rng(seed=0)
    yield _layer("dropout", lambda x: po.dropout(x, 0.1, rng)[1], (32, 64, 768))
    yield _layer("sigmoid_loss", po.sigmoid_cross_entropy, (8, 10, 64, 64), fixed=_targets)


def _operations() -> Iterator[Case]:
    sparse = partial(po.sparse_softmax_cross_entropy, axis=1)
    large = [(256, 32000), (8, 21, 128, 128)]
    for x in [*large, (65536, 10), (1024, 1000)]:
        yield _layer("cross_entropy", sparse, x, fixed=_labels)
    smoothed = partial(sparse, label_smoothing=0.1, ignore_index=0)
    yield _layer("smoothed_cross_entropy", smoothed, (8, 10, 64, 64), fixed=_labels)
    for x in large:
        dense = partial(po.softmax_cross_entropy, axis=1)
        yield _layer("dense_cross_entropy", dense, x, fixed=_targets)
    for x in [*large, (16384, 128), (4, 150, 60, 60)]:
        yield _layer("softmax", partial(po.softmax, axis=1), x)
    columns = [((16, 64, 56, 56), 3, 1), ((8, 3, 224, 224), 7, 2), ((32, 256, 7, 7), 3, 1)]
    for x, size, stride in columns:
        build = partial(po.im2col, kernel_size=size, stride=stride, padding=size // 2)
        yield _layer("im2col", build, x)
    yield _layer("flow", lambda *frames: pt.stack(po.horn_schunck(*frames)), *[(480, 640)] * 2)


def _steps() -> Iterator[Case]:
    for network in networks.NETWORKS:
        yield f"step:{network.name}", lambda n=network: networks.ours(n, MODE)()
    for name, modern in modern_networks.NETWORKS.items():
        for kind, plain in [("step", False), ("plain_step", True)]:
            yield f"{kind}:{name}", lambda n=modern, p=plain: modern_steps.ours(n, p, MODE)()


def cases() -> dict[str, Callable[[], Any]]:
    named = {
        f"{work.family.split()[-1].lower()}:{work.name}": partial(_run_workload, work)
        for work in (*workloads.STANDARD, *workloads.OTHER)
    }
    return named | dict([*_layers(), *_operations(), *_steps()])
