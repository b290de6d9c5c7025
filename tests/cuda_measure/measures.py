"""A launch's measures, from a sample of its blocks, and the verdict on them."""

import re
from collections.abc import Callable, Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from pytensor_ops.cuda._nvrtc import Cubin
from tests.cuda_measure.machine import Launch, Machine
from tests.cuda_measure.sass import disassemble
from tests.cuda_measure.traffic import Traffic

SAMPLED_BLOCKS = 8
MOST_INSTRUCTIONS, LEAST_WIDE_SHARE, MOST_SECTORS = 5, 0.75, 1.5
# An H100 moves this much in a tenth of a microsecond, so that the launch itself is the cost.
SMALL_BYTES = 300_000


class Counts(NamedTuple):
    """Of a whole launch, or the sum of several."""

    instructions: float
    bytes_to_move: float
    loaded: float
    loaded_wide: float
    sectors: float
    least_sectors: float
    multiply_adds: float

    @property
    def per_byte(self) -> float:
        return self.instructions / max(self.bytes_to_move, 1)

    @property
    def multiply_add_share(self) -> float:
        return self.multiply_adds / max(self.instructions, 1)

    @property
    def is_bound_by_arithmetic(self) -> bool:
        """Whether the multiply-adds alone are more than the aim allows."""
        return self.multiply_adds > MOST_INSTRUCTIONS * self.bytes_to_move

    @property
    def wide_share(self) -> float:
        return self.loaded_wide / self.loaded if self.loaded else 1

    @property
    def sector_ratio(self) -> float:
        return self.sectors / max(self.least_sectors, 1)


def sample(blocks: int, count: int) -> list[int]:
    """One from each of `count` equal stretches, at offsets that follow no period of the grid."""
    if blocks <= count:
        return list(range(blocks))
    return [int((k + (0.5 + 0.618 * k) % 1) * blocks / count) for k in range(count)]


def measure(
    cubin: Cubin,
    launch: Launch,
    fetch: Callable[[int], tuple[int, np.ndarray]],
    given: Mapping[int, int],
    count: int = SAMPLED_BLOCKS,
) -> tuple[Counts, Traffic]:
    """`given` has the start and size of each allocation that the argument points into."""
    blocks = sample(prod(launch.grid), count)
    traffic, scale = Traffic(fetch, len(blocks)), prod(launch.grid) / len(blocks)
    machine = Machine(disassemble(cubin.image, cubin.symbol), launch, blocks, traffic)
    issued = machine.run()
    seen = traffic.loaded, traffic.loaded_wide, traffic.sectors, traffic.least_sectors
    seen += (machine.multiply_adds,)
    moved = traffic.bytes_to_move(scale, given)
    return Counts(scale * issued, moved, *(scale * number for number in seen)), traffic


def _reported(cubin: Cubin, words: str) -> int:
    """The log may tell of other kernels too."""
    own = cubin.log.partition(f"Function properties for {cubin.symbol}\n")[2]
    return int(re.findall(rf"(\d+) {words}", own)[0])


def registers(cubin: Cubin) -> int:
    return _reported(cubin, "registers")


def spilled_bytes(cubin: Cubin) -> int:
    return _reported(cubin, "bytes spill stores")


def verdict(cubin: Cubin, counts: Counts, launches: int = 1) -> str:
    if spilled_bytes(cubin):
        return "MISSED: spills"
    if counts.is_bound_by_arithmetic:
        return "exempt: arithmetic"
    if counts.bytes_to_move < SMALL_BYTES * launches:
        return "exempt: small"
    faults = {
        "instructions": counts.per_byte > MOST_INSTRUCTIONS,
        "narrow loads": counts.wide_share < LEAST_WIDE_SHARE,
        "scattered": counts.sector_ratio > MOST_SECTORS,
    }
    missed = ", ".join(fault for fault, found in faults.items() if found)
    return f"MISSED: {missed}" if missed else "met"
