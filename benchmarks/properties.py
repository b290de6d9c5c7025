"""The demo's step, how costs scale, compile time, and the overhead of a call."""

import sys
import tempfile
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import demo_step
import numpy as np
import pytensor
import pytensor.tensor as pt
from measure import in_fresh_process, interleaved
from our_pass import compile_pass, make_inputs, make_upstream, ours
from threadpoolctl import threadpool_limits
from workloads import OTHER, STANDARD

import pytensor_ops as po


def report_demo() -> None:
    times = interleaved(demo_step.steps())
    cells = ", ".join(f"{name} {seconds * 1e3:.2f} ms" for name, seconds in times.items())
    ratio = min(times["torch"], times["torch-cl"]) / times["ours"]
    print(f"- The demo's training step: {cells}; {ratio:.2f}x.")


def report_crop() -> None:
    x, location = pt.ftensor4(), pt.fmatrix()
    scale = np.full((8, 2), 0.5, "float32")
    crop = pytensor.function([x, location], po.attention_crop(x, location, scale, 32))
    calls = {
        str(size): partial(
            crop, np.ones((8, 3, size, size), "float32"), np.full((8, 2), size / 2, "float32")
        )
        for size in (100, 500, 2500)
    }
    cells = ", ".join(f"{t * 1e6:.0f} us at {n}x{n}" for n, t in interleaved(calls).items())
    print(f"- A forward 32x32 crop at scale 0.5, of 8 colour images: {cells}.")


def report_batch() -> None:
    for work in STANDARD:
        if work.name not in ("resnet3x3", "pool3s2", "lrn1", "crop_photo"):
            continue
        batch, passes = work.shape[0], {}
        for size in (batch, 10 * batch):
            scaled = replace(work, shape=(size, *work.shape[1:]))
            inputs = make_inputs(scaled, "float32")
            passes[str(size)] = ours(scaled, inputs, make_upstream(scaled, inputs))
        small, large = interleaved(passes).values()
        po.release_memory()
        memory = [in_fresh_process("pass_bytes", work.name, size) for size in passes]
        print(
            f"- {work.name} at ten times the batch: {large / small:.1f}x the time, "
            f"{memory[1] / memory[0]:.1f}x the memory."
        )


def report_layouts() -> None:
    ratios = {}
    for work in (work for work in STANDARD if work.family == "convolution"):
        x, w, bias = inputs = make_inputs(work, "float32")
        upstream = make_upstream(work, inputs)
        last = replace(work, options=work.options | {"channels_last": True})
        moved = [np.moveaxis(x, 1, -1).copy(), np.moveaxis(w, (0, 1), (-1, -2)).copy(), bias]
        passes = {
            "first": ours(work, inputs, upstream),
            "last": ours(last, moved, np.moveaxis(upstream, 1, -1).copy()),
        }
        times = interleaved(passes)
        ratios[work.name] = times["last"] / times["first"]
    cells = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
    print(f"- The time with channels last, over the default layout's: {cells}.")


def report_one_sample() -> None:
    cells = []
    for work in STANDARD + OTHER:
        if work.name not in (
            "alexnet1",
            "resnet3x3",
            "resnet1x1",
            "depthwise",
            "deep_one",
            "blur31",
        ):
            continue
        work = replace(work, shape=(1, *work.shape[1:]))
        inputs = make_inputs(work, "float32")
        passes = {"ours": partial(compile_pass(work, inputs), *inputs, make_upstream(work, inputs))}
        with threadpool_limits(1, user_api="openmp"):
            serial = interleaved(passes)["ours"]
        cells.append(f"{work.name} {serial / interleaved(passes)['ours']:.2f}")
    print(f"- What all the threads gain on one, at batch 1: {', '.join(cells)}.")


def report_compilation() -> None:
    with tempfile.TemporaryDirectory() as folder:
        flags = f"base_compiledir={folder}"
        cold, warm = (in_fresh_process("compile_seconds", PYTENSOR_FLAGS=flags) for _ in range(2))
    print(f"- Compiling a convolution pass: {cold:.1f} s on an empty cache, {warm:.1f} s after.")


def report_overhead() -> None:
    """The time that each further Op adds to a function, on data too small to matter."""
    w, geometry = np.ones((2, 2, 3, 3)), np.ones((1, 2))
    layers: dict[str, Callable[[Any], Any]] = {
        "conv2d": lambda x: po.conv2d(x, w, padding=1),
        "max_pool2d": lambda x: po.max_pool2d(x, 3, stride=1, padding=1),
        "lrn": po.lrn,
        "attention_crop": lambda x: po.attention_crop(x, geometry, geometry, 4),
    }
    x, value = pt.dtensor4(), np.ones((1, 2, 4, 4))
    for mode in ("NUMBA", "CVM"):
        cells = []
        for name, layer in layers.items():
            chain, times = [x], []
            for _ in range(11):
                chain.append(layer(chain[-1]))
            for output in (chain[1], chain[11]):
                call = partial(pytensor.function([x], output, mode=mode), value)
                times.append(min(timeit.repeat(call, number=200, repeat=20)) / 200)
            cells.append(f"{name} {(times[1] - times[0]) / 10 * 1e6:.1f} us")
        print(f"- Added to a call under {mode}: {', '.join(cells)}.")


def report_activations() -> None:
    """Each activation's kernel beside PyTensor's elementwise loop, alone and after an addition."""
    x, bias = pt.fmatrix(), pt.fvector()
    default = pytensor.compile.get_default_mode()
    kernel = default.excluding("po_fuse_relu")
    pairs = {
        "relu(x)": (po.relu(x), pt.maximum(x, 0)),
        "relu(x + bias)": (po.relu(x + bias), pt.maximum(x + bias, 0)),
        "sincos(x)": (list(po.sincos(x)), [pt.sin(x), pt.cos(x)]),
    }
    for name, (native, plain) in pairs.items():
        functions = {
            way: pytensor.function([x, bias], outputs, mode=mode, on_unused_input="ignore")
            for way, outputs, mode in [
                ("default", native, default),
                ("kernel", native, kernel),
                ("PyTensor's", plain, default),
            ]
        }
        for rows in (64, 4096):
            values = np.random.default_rng(0).standard_normal((rows + 1, 1024), dtype="float32")
            calls = {way: partial(f, values[1:], values[0]) for way, f in functions.items()}
            cells = ", ".join(f"{way} {t * 1e6:.0f} us" for way, t in interleaved(calls).items())
            print(f"- {name} on {rows}x1024: {cells}.")


def report() -> None:
    print("\n### Properties\n")
    for part in (
        report_demo,
        report_crop,
        report_activations,
        report_batch,
        report_layouts,
        report_one_sample,
        report_compilation,
        report_overhead,
    ):
        part()
        sys.stdout.flush()
