"""Times each workload's CUDA kernels beside PyTorch's, with the data already on the GPU."""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from our_pass import Pass, check_agreement, compile_pass, make_inputs, make_upstream, our_output
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Constant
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


def ours(work: Workload, inputs: list[np.ndarray], upstream: np.ndarray) -> Pass:
    values = [*inputs, upstream]
    *symbols, cotangent = every = [pt.tensor(dtype=v.dtype.name, shape=v.shape) for v in values]
    output = our_output(work, symbols)
    outputs = [output, *pytensor.grad(None, symbols, known_grads={output: cotangent})]
    # With static shapes, rewriting leaves only our Ops and constants.
    mode = Mode("py", "fast_run").including("cuda_ops")
    graph = pytensor.function(every, outputs, mode=mode).maker.fgraph
    arrays = dict(zip(graph.inputs, map(_arrays.upload, values), strict=True))
    launches = []
    for node in graph.toposort():
        operands = [v.data if isinstance(v, Constant) else arrays[v] for v in node.inputs]
        launches.append(_arrays.Launch(node, operands))
        arrays.update(zip(node.outputs, launches[-1].outputs, strict=True))

    def run() -> list[Any]:
        for launch in launches:
            launch()
        return [arrays[variable] for variable in graph.outputs]

    return run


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
    passes = {"ours": ours(work, inputs, upstream)}
    results = {"ours": [array.get() for array in passes["ours"]()]}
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

    print("\n| workload | ours, ms | PyTorch, ms | PyTorch / ours |\n" + "| --- " * 4 + "|")
    ratios = defaultdict(list)
    with _device.gpu():
        for work in workloads:
            times = compare(work, peer, 1 if rehearse else 15)
            own, cells = times.pop("ours"), "- | -"
            if times:
                best = min(times, key=times.__getitem__)
                ratios[work.family].append(times[best] / own)
                cells = f"{times[best]:.3f} {best} | {times[best] / own:.2f}"
            print(f"| {work.name} | {own:.3f} | {cells} |", flush=True)
    print()
    for family, values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(f"- {family}: {mean:.2f}x, worst {min(values):.2f}x; the aim is {AIMS[family]}x.")


if __name__ == "__main__":
    main()
