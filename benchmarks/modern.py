"""The modern networks in the "NATIVE" mode: their start, their step and its memory."""

import tempfile
import time

import numpy as np
from measure import in_fresh_process, interleaved, peak_rise
from modern_networks import NETWORKS
from modern_steps import ours

import pytensor_ops as po


def modern_start_seconds(name: str) -> float:
    """From building the graph to the first result."""
    start = time.perf_counter()
    ours(NETWORKS[name])()
    return time.perf_counter() - start


def modern_step_bytes(name: str, contender: str) -> int:
    """How far later steps raise the resident peak, beyond the parameters and their state."""
    if contender == "ours":
        step = ours(NETWORKS[name])
    else:
        from modern_torch import pytorch

        step = pytorch(NETWORKS[name], channels_last=contender == "torch-cl")
    step(), step()
    return peak_rise(lambda: (step(), step()), po.release_memory)


def report() -> None:
    from modern_torch import pytorch

    print("\n### Modern networks, written plain, in the NATIVE mode\n")
    print("| network | start, s | ours, ms | eager, ms | compiled, ms | best / ours ", end="")
    print("| ours, MB | eager, MB |")
    print("| --- " * 8 + "|")
    for name, network in NETWORKS.items():
        with tempfile.TemporaryDirectory() as folder:
            flags = f"base_compiledir={folder}"
            start = in_fresh_process("modern_start_seconds", name, PYTENSOR_FLAGS=flags)
        steps = {"ours": ours(network), "torch": pytorch(network)}
        steps["torch-cl"] = pytorch(network, channels_last=True)
        steps["compiled"] = pytorch(network, compiled=True)  # It chooses its own layouts.
        losses = [[step() for _ in range(2)] for step in steps.values()]
        np.testing.assert_allclose(losses[1:], [losses[0]] * 3, rtol=2e-4)
        own, *eager, compiled = interleaved(steps, rounds=5).values()
        memory = [in_fresh_process("modern_step_bytes", name, c) / 1e6 for c in list(steps)[:3]]
        times = " | ".join(f"{seconds * 1e3:.0f}" for seconds in (own, min(eager), compiled))
        print(
            f"| {name} | {start:.1f} | {times} | {min(*eager, compiled) / own:.2f} "
            f"| {memory[0]:.0f} | {min(memory[1:]):.0f} |",
            flush=True,
        )
