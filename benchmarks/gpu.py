"""Times each workload beside PyTorch's with the data already on the GPU, and then whole steps."""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import gpu_steps
import numpy as np
import pytensor
import pytensor.tensor as pt
from our_pass import Pass, check_agreement, compile_pass, make_inputs, make_upstream, our_output
from pytensor.compile.mode import Mode
from workloads import STANDARD, Workload

import pytensor_ops as po
from pytensor_ops.cuda import _arrays, _device

try:
    import torch
    from torch_pass import pytorch
except ImportError:
    torch = None

# PyTorch's time over ours, as a geometric mean.
AIMS = {"convolution": 0.5, "max pool": 1.2, "LRN": 5, "cropper": 3}
# The GPU spins this long before each pass, so that the host has queued all of it by then.
HEAD_START_CYCLES = 10_000_000


def ours(work: Workload, inputs: list[np.ndarray], upstream: np.ndarray, cudnn: Any) -> Pass:
    values = [*inputs, upstream]
    *symbols, cotangent = every = [pt.tensor(dtype=v.dtype.name, shape=v.shape) for v in values]
    output = our_output(work, symbols)
    outputs = [output, *pytensor.grad(None, symbols, known_grads={output: cotangent})]
    function = pytensor.function(
        every, outputs, mode=po.cuda.mode(strict=True, device_outputs=True, cudnn=cudnn)
    )
    return partial(function, *map(_arrays.upload, values))


def milliseconds(run: Pass, head_start: Callable[[], Any]) -> float:
    """Both sides work on the legacy default stream, where the events are recorded."""
    start, end = _device.gpu().driver.Event(), _device.gpu().driver.Event()
    head_start()
    start.record()
    run()
    end.record()
    end.synchronize()
    return float(end.time_since(start))


def compare(work: Workload, peer: str | None, rounds: int) -> dict[str, float]:
    inputs = make_inputs(work, "float32")
    upstream = make_upstream(work, inputs)
    passes = {"ours": ours(work, inputs, upstream, False)}
    if work.family == "convolution":
        passes["cudnn"] = ours(work, inputs, upstream, "auto")
    results = {name: [array.get() for array in run()] for name, run in passes.items()}
    for name in ["torch", "torch-cl"][: (len(work.shape) > 3) + 1] if peer else []:
        passes[name] = pytorch(work, inputs, upstream, name == "torch-cl", peer)
        results[name] = [tensor.cpu().numpy() for tensor in passes[name]()]
    if not peer:
        results["cpu"] = compile_pass(work, inputs, Mode("py"))(*inputs, upstream)
    check_agreement(results, "float32")

    def head_start() -> None:
        if peer == "cuda":
            torch.cuda._sleep(HEAD_START_CYCLES)

    times = [[milliseconds(run, head_start) for run in passes.values()] for _ in range(rounds)]
    return dict(zip(passes, np.median(times, axis=0), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="a few small shapes, with PyTorch on the CPU"
    )
    rehearse = parser.parse_args().rehearse
    workloads, peer = STANDARD, "cuda" if torch and torch.cuda.is_available() else None
    if rehearse:
        small = [w for w in STANDARD if w.name in ("lenet2", "pool3s1", "lrn2", "crop_digits")]
        workloads, peer = [replace(w, shape=(2, *w.shape[1:])) for w in small], torch and "cpu"
    if peer:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
        print(f"{po.cuda.devices()[0].name}, float32, PyTorch {torch.__version__} without TF32.")
    else:
        print("PyTorch with CUDA is missing: the peer is skipped, and times include launch gaps.")

    print(
        "\n| workload | ours, ms | with cuDNN, ms | PyTorch, ms | PyTorch / ours |\n"
        + "| --- " * 5
        + "|"
    )
    ratios = defaultdict(list)
    with _device.gpu():
        for work in workloads:
            times = compare(work, peer, 1 if rehearse else 15)
            own, cells = times.pop("ours"), "- | -"
            by_cudnn = f"{times.pop('cudnn'):.3f}" if "cudnn" in times else "-"
            if times:
                best = min(times, key=times.__getitem__)
                ratios[work.family].append(times[best] / own)
                cells = f"{times[best]:.3f} {best} | {times[best] / own:.2f}"
            print(f"| {work.name} | {own:.3f} | {by_cudnn} | {cells} |", flush=True)
    print()
    for family, values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(f"- {family}: {mean:.2f}x, worst {min(values):.2f}x; the aim is {AIMS[family]}x.")
    gpu_steps.report(peer, rehearse)


if __name__ == "__main__":
    main()
