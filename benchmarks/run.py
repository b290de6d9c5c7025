"""`make bench`: times each workload beside PyTorch and JAX, and prints Markdown tables."""

import argparse
import math
import statistics
from collections import defaultdict

import busy_cores
import contenders
import jax
import layers
import modern
import native_loops
import networks
import numpy as np
import operations
import own_op
import products
import properties
import torch
from measure import Limits, interleaved, machine_limits, processor
from our_pass import AGREEMENT, check_agreement, make_inputs, make_upstream
from torch_pass import start_torch_threads
from workloads import OTHER, STANDARD, Workload

import pytensor_ops as po

# The fastest peer's time over ours, in float32: the geometric mean, and the worst shape.
TARGETS = {"convolution": (2, 1), "max pool": (1.5, 1), "LRN": (15, 8), "cropper": (3, 1.5)}

TARGETS_64 = {"convolution": (3, 1)}
PARTS = ["standard", "other", "operations", "products", "steps", "busy", "properties"]
PARTS += ["own-op", "modern", "inference", "layers", "loops"]


def floor(work: Workload, inputs: list[np.ndarray], upstream: np.ndarray, limits: Limits) -> float:
    """Seconds for the direct arithmetic or for the least traffic, whichever is longer."""
    x = inputs[0]
    # x and dx, y and dy, and x again for a gradient that needs it.
    traffic = x.nbytes * (3 if work.family in ("convolution", "LRN") else 2) + 2 * upstream.nbytes
    if work.family == "cropper":  # Only dx has to be touched whole.
        traffic -= x.nbytes
    products = 3 * upstream.size * math.prod(work.size[1:]) if work.family == "convolution" else 0
    return max(traffic / limits.bandwidth, 2 * products * x.itemsize / 4 / limits.flops)


def compare(work: Workload, dtype: str, limits: Limits) -> tuple[float, str]:
    """The fastest peer's time over ours, and the table's cells."""
    inputs = make_inputs(work, dtype)
    upstream = make_upstream(work, inputs)
    passes = contenders.all_passes(work, inputs, upstream)
    check_agreement({name: run() for name, run in passes.items()}, dtype)
    times = interleaved(passes, drop_slow=True)
    ours = times.pop("ours")
    peer = min(times, key=times.__getitem__)
    ratio, over_floor = times[peer] / ours, ours / floor(work, inputs, upstream, limits)
    return (
        ratio,
        f"{ours * 1e3:.2f} | {times[peer] * 1e3:.2f} {peer} | {ratio:.2f} | {over_floor:.1f}",
    )


def report(workloads: list[Workload], dtype: str, limits: Limits) -> None:
    print(
        f"\n### {dtype}\n\n| workload | ours, ms | fastest peer, ms | peer / ours | ours / floor |"
    )
    print("| --- " * 5 + "|")
    ratios = defaultdict(list)
    for work in workloads:
        ratio, cells = compare(work, dtype, limits)
        ratios["standard" if work in STANDARD else "other", work.family].append(ratio)
        print(f"| {work.name} | {cells} |", flush=True)
    print("\n| shapes | operation | geometric mean | worst | target | |\n" + "| --- " * 6 + "|")
    for (shapes, family), values in ratios.items():
        mean, worst = statistics.geometric_mean(values), min(values)
        target = TARGETS[family] if dtype == "float32" else TARGETS_64.get(family, (1, 1))
        verdict = "met" if mean >= target[0] and worst >= target[1] else "MISSED"
        cells = f"{mean:.2f} | {worst:.2f} | {target[0]} and {target[1]} | {verdict}"
        print(f"| {shapes} | {family} | {cells} |")


def main() -> None:
    everything = STANDARD + OTHER
    names = [work.name for work in everything]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"workloads by name, or some of {', '.join(PARTS)}")
    parser.add_argument("--dtype", choices=list(AGREEMENT), help="default: both")
    options = parser.parse_args()
    only = set(options.only or PARTS)
    if unknown := only - {*names, *PARTS}:
        parser.error(f"unknown: {', '.join(unknown)}. The workloads are {', '.join(names)}")
    chosen = [w for w in everything if {w.name, "standard" if w in STANDARD else "other"} & only]

    start_torch_threads()
    info, limits = po.runtime_info(), machine_limits()
    print(
        f"{processor()}, {info['isa']}, {info['threads']} threads (PyTorch "
        f"{torch.get_num_threads()})"
    )
    print(f"PyTensor {info['pytensor']}, PyTorch {torch.__version__}, JAX {jax.__version__}")
    print(f"Limits: {limits.flops / 1e9:.0f} GFLOP/s in float32, {limits.bandwidth / 1e9:.0f} GB/s")
    for dtype in [options.dtype] if options.dtype else AGREEMENT:
        if chosen:
            report(chosen, dtype, limits)
    if "operations" in only:
        operations.report()
    if "products" in only:
        products.report([options.dtype])
    if "steps" in only:
        networks.report()
    if "busy" in only:
        busy_cores.report()
    if "properties" in only:
        properties.report()
    if "own-op" in only:
        own_op.report()
    if "modern" in only:
        modern.report()
    if "inference" in only:
        modern.report_inference()
    if "layers" in only:
        layers.report()
    if "loops" in only:
        native_loops.report(limits)


if __name__ == "__main__":
    main()
