"""`make bench-cliffs`: looks for shapes on which an Op is slow or takes much memory.

A pass of each random case is timed beside the faster of PyTorch's two memory formats.
"""

import argparse
import math
import statistics
import zlib
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from measure import interleaved, peak_rise, processor, undisturbed
from our_pass import check_agreement, compile_gradients
from random_cases import KINDS, LEAST_ELEMENTS, MOST_ELEMENTS, MOST_WORK, Case, Draw
from torch_pass import start_torch_threads, torch_pass

import pytensor_ops as po

# A ratio below this is timed again at length, so that noise does not pass for a cliff.
DOUBTFUL = 1.1


class Result(NamedTuple):
    ratio: float  # PyTorch's time over ours.
    seconds: float
    workspace: int
    operands: int  # The bytes of the inputs and the outputs.
    label: str
    is_calm: bool  # Whether the host left the machine alone meanwhile.

    def __str__(self) -> str:
        memory = f"{self.workspace / 1e6:.1f} of {self.operands / 1e6:.1f}"
        ratio = f"{self.ratio:.2f}{'' if self.is_calm else ' (disturbed)'}"
        return f"| {ratio} | {self.seconds * 1e3:.3f} | {memory} | {self.label} |"


def output_shape(case: Case) -> tuple[int, ...] | None:
    """None if the case is invalid, or too small or too large."""
    if max(map(math.prod, case.shapes)) > MOST_ELEMENTS or case.work > MOST_WORK:
        return None
    try:
        shape = case.ours(
            *(pt.tensor(shape=shape) for shape in case.shapes), *case.fixed
        ).type.shape
    except ValueError:
        return None
    largest = max(map(math.prod, [shape, *case.shapes]))
    return shape if LEAST_ELEMENTS <= largest <= MOST_ELEMENTS else None


def with_channels_last(case: Case, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """For inputs or their gradients."""
    moved = [np.moveaxis(arrays[0], 1, -1).copy(), *arrays[1:]]
    if case.has_filters:
        moved[1] = np.moveaxis(arrays[1], (0, 1), (-1, -2)).copy()
    return moved


def measure(kind: str, seed: int, index: int) -> Result:
    draw = Draw(zlib.crc32(kind.encode()), seed, index)
    while (shape := output_shape(case := KINDS[kind](draw))) is None:
        pass
    dtype = draw.among(*["float32"] * 3, "float64")
    last = case.has_layouts and draw.among(False, False, True)
    values = case.adjust([draw.rng.standard_normal(shape) for shape in case.shapes])
    inputs, upstream = [v.astype(dtype) for v in values], draw.rng.standard_normal(shape, dtype)
    fixed = [v.astype(dtype) if v.dtype.kind == "f" else v for v in case.fixed]
    formats = {"torch": False} | ({"torch-cl": True} if inputs[0].ndim > 3 else {})
    passes: dict[str, Any] = {
        name: torch_pass(case.theirs, inputs, upstream, fixed, channels_last)
        for name, channels_last in formats.items()
    }
    y, *gradients = (tensor.numpy() for tensor in passes["torch"]())
    if last:
        inputs, gradients = with_channels_last(case, inputs), with_channels_last(case, gradients)
        upstream, y = np.moveaxis(upstream, 1, -1).copy(), np.moveaxis(y, 1, -1)
    ours = partial(case.ours, channels_last=True) if last else case.ours
    run = partial(compile_gradients(ours, inputs, fixed), *inputs, *fixed, upstream)
    label = f"{index}: {case.label} {dtype}{' channels_last' * last}"
    try:
        # PyTorch's long float32 sums are the less accurate side.
        check_agreement({"ours": run(), "torch": [y, *gradients]}, dtype, 2e-3)
    except AssertionError as error:
        label += f" ({error})"
    operands = sum(value.nbytes for value in (*inputs, upstream))
    workspace = max(peak_rise(run, po.release_memory) - operands, 0)
    for rounds in (2, 9):
        timing = partial(interleaved, {"ours": run} | passes, drop_slow=True, rounds=rounds)
        times, is_calm = undisturbed(timing)
        own = times.pop("ours")
        if (ratio := min(times.values()) / own) >= DOUBTFUL:
            break
    return Result(ratio, own, workspace, 2 * operands, label, is_calm)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"some of {', '.join(KINDS)}; KIND:3 is one case")
    parser.add_argument("--cases", type=int, default=40, help="of each kind")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--worst", type=int, default=3, help="how many to list, beside all below 1")
    options = parser.parse_args()
    chosen: dict[str, list[int]] = {}
    for kind, _, index in (name.partition(":") for name in options.only or KINDS):
        if kind not in KINDS:
            parser.error(f"unknown: {kind}")
        chosen.setdefault(kind, []).extend([int(index)] if index else range(options.cases))
    start_torch_threads()
    print(f"{processor()}, {po.runtime_info()['threads']} threads, seed {options.seed}")
    for kind, indices in chosen.items():
        results = sorted(measure(kind, options.seed, index) for index in indices)
        calm = [result.ratio for result in results if result.is_calm]
        mean = statistics.geometric_mean(calm or [math.nan])
        print(f"\n### {kind}: {mean:.2f} in the geometric mean of {len(calm)} undisturbed\n")
        print("| PyTorch / ours | ms | workspace, MB | case |\n" + "| --- " * 4 + "|")
        largest = max(results, key=lambda result: result.workspace)
        for i, result in enumerate(results):
            if (
                i < options.worst
                or result.ratio < 1
                or result is largest
                or "differs" in result.label
            ):
                print(result, flush=True)


if __name__ == "__main__":
    main()
