"""The modern networks in the "NATIVE" mode: their start, their step, its memory, and inference."""

import tempfile
import time
from collections.abc import Callable

import numpy as np
from measure import in_fresh_process, interleaved, peak_rise
from modern_networks import FOR_INFERENCE, NETWORKS
from modern_steps import our_inference, ours

import pytensor_ops as po

OURS = "layers", "plain"


def _step(name: str, contender: str) -> Callable[[], float]:
    if contender in OURS:
        return ours(NETWORKS[name], plain=contender == "plain")
    from modern_torch import pytorch  # Here, so that our own fresh processes do without it.

    # torch.compile chooses its own layouts.
    return pytorch(NETWORKS[name], contender == "torch-cl", compiled=contender == "compiled")


def modern_start_seconds(name: str, contender: str) -> float:
    """From building the graph to the first result."""
    start = time.perf_counter()
    _step(name, contender)()
    return time.perf_counter() - start


def modern_step_bytes(name: str, contender: str) -> int:
    """How far later steps raise the resident peak, beyond the parameters and their state."""
    step = _step(name, contender)
    step(), step()
    return peak_rise(lambda: (step(), step()), po.release_memory)


def _start_with_empty_caches(name: str, contender: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        flags = f"base_compiledir={folder}"
        return in_fresh_process("modern_start_seconds", name, contender, PYTENSOR_FLAGS=flags)


def report() -> None:
    print("\n### Modern networks: a training step in the NATIVE mode\n")
    print("| network | written | start, s | ours, ms | eager, ms | compiled, ms ", end="")
    print("| best / ours | ours, MB | eager, MB |\n" + "| --- " * 9 + "|")
    for name in NETWORKS:
        steps = {c: _step(name, c) for c in (*OURS, "torch", "torch-cl", "compiled")}
        losses = [[step() for _ in range(2)] for step in steps.values()]
        np.testing.assert_allclose(losses[1:], [losses[0]] * 4, rtol=2e-4)
        times = interleaved(steps, rounds=5)
        eager, compiled = min(times["torch"], times["torch-cl"]), times["compiled"]
        memory = {c: in_fresh_process("modern_step_bytes", name, c) / 1e6 for c in list(steps)[:4]}
        for own in OURS:
            cells = " | ".join(f"{seconds * 1e3:.0f}" for seconds in (times[own], eager, compiled))
            print(
                f"| {name} | {own} | {_start_with_empty_caches(name, own):.1f} | {cells} "
                f"| {min(eager, compiled) / times[own]:.2f} "
                f"| {memory[own]:.0f} | {min(memory['torch'], memory['torch-cl']):.0f} |",
                flush=True,
            )


def report_inference() -> None:
    from modern_torch import onnx_inference, pytorch_inference

    print("\n### Modern networks: inference at a batch of 1\n")
    print("| network | ours, ms | ONNX Runtime, ms | PyTorch, ms | best / ours |")
    print("| --- " * 5 + "|")
    for name, network in FOR_INFERENCE.items():
        calls = {"ours": our_inference(network), "onnx": onnx_inference(network)}
        calls |= {"torch": pytorch_inference(network), "cl": pytorch_inference(network, True)}
        first, *others = (call() for call in calls.values())
        np.testing.assert_allclose(others, [first] * 3, atol=2e-4 * np.abs(first).max())
        # ONNX Runtime's threads spin for long after its turn.
        own, onnx, *eager = interleaved(calls, rounds=15, rest=0.15).values()
        cells = " | ".join(f"{seconds * 1e3:.2f}" for seconds in (own, onnx, min(eager)))
        print(f"| {name} | {cells} | {min(onnx, *eager) / own:.2f} |", flush=True)
