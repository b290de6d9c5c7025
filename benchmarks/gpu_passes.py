"""One pass of each standard workload, with the data already on the GPU, timed by CUDA events."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from gpu_peers import Peer, Setup
from our_pass import Pass, check_agreement, compile_pass, make_inputs, make_upstream, our_output
from pytensor.compile.mode import Mode
from workloads import STANDARD, Workload

import pytensor_ops as po
from pytensor_ops.cuda import _arrays, _device

# The standard batches are sized for a CPU, and would leave a card mostly idle.
BATCH_FACTOR = 4
# Written before each pass, so that its inputs come from memory: an H100's L2 cache holds 50 MB.
FLUSH_BYTES = 256 << 20
# The GPU spins this long before each pass, so that the host has queued all of it by then.
HEAD_START_CYCLES = 10_000_000
ROUNDS = 15
REHEARSED = "lenet2", "pool3s1", "lrn2", "crop_digits"


def ours(work: Workload, inputs: list[np.ndarray], upstream: np.ndarray, **options: Any) -> Pass:
    values = [*inputs, upstream]
    *symbols, cotangent = every = [pt.tensor(dtype=v.dtype.name, shape=v.shape) for v in values]
    output = our_output(work, symbols)
    outputs = [output, *pytensor.grad(None, symbols, known_grads={output: cotangent})]
    # A graph would copy the inputs and outputs, and the host's time is hidden here anyway.
    mode = po.cuda.mode(strict=True, device_outputs=True, replay=False, **options)
    function = pytensor.function(every, outputs, mode=mode)
    return partial(function, *map(_arrays.upload, values))


def seconds(run: Pass, setup: Setup) -> float:
    """Both sides work on the legacy default stream, where the events are recorded."""
    start, end = _device.gpu().driver.Event(), _device.gpu().driver.Event()
    flush = _arrays.empty((1 if setup.rehearsal else FLUSH_BYTES // 8,), np.dtype("int64"))
    flush.assign(_arrays.send(np.zeros((), "int64")))
    if setup.device == "cuda":
        import torch

        torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    run()
    end.record()
    end.synchronize()
    return float(end.time_since(start)) / 1e3


def compare(work: Workload, setup: Setup, peers: list[Peer]) -> dict[str, float]:
    inputs = make_inputs(work, "float32")
    upstream = make_upstream(work, inputs)
    with _device.gpu():
        passes = {"ours": ours(work, inputs, upstream, cudnn=False)}
        if work.family == "convolution":
            passes["cudnn"] = ours(work, inputs, upstream, precision=setup.precision)
        results = {name: [array.get() for array in run()] for name, run in passes.items()}
        if not peers:
            results["the CPU"] = compile_pass(work, inputs, Mode("py"))(*inputs, upstream)
        check_agreement(results, "float32", setup.tolerance * (setup.precision == "tf32"))
        for peer in peers:
            from torch_pass import pytorch

            run = pytorch(work, inputs, upstream, peer.channels_last, setup.device, peer.compiled)
            passes[peer.name] = run = peer.with_settings(run, setup.precision)
            theirs = [tensor.cpu().numpy() for tensor in run()]
            check_agreement(
                {"ours": results["ours"], peer.name: theirs}, "float32", setup.tolerance
            )
        rounds = range(1 if setup.rehearsal else ROUNDS)
        times = [[seconds(run, setup) for run in passes.values()] for _ in rounds]
    return dict(zip(passes, np.median(times, axis=0), strict=True))


def rows(setup: Setup) -> dict[str, Callable[..., dict[str, float]]]:
    def resized(work: Workload) -> Workload:
        batch = 2 if setup.rehearsal else work.shape[0] * BATCH_FACTOR
        return replace(work, shape=(batch, *work.shape[1:]))

    chosen = [work for work in STANDARD if work.name in REHEARSED or not setup.rehearsal]
    if setup.precision == "tf32":  # It changes nothing else.
        chosen = [work for work in chosen if work.family == "convolution"]
    return {work.name: partial(compare, resized(work)) for work in chosen}
