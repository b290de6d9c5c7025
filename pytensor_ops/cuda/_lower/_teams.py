"""How threads share the lines of a reduction or a running sum: see graph/teams.cuh."""

import struct
from typing import NamedTuple

from pytensor_ops.cuda._generated import ENOUGH_BLOCKS, THREADS
from pytensor_ops.cuda._walks import Axes, pack_divisor

# Where neighbouring lines are neighbours in memory, a block reads at least this much in one piece.
_CACHE_LINE, _WARP = 128, 32
# A line is split among blocks only while each thread keeps this many times its least share.
_SHARES_IN_A_PART = 2


class Teams(NamedTuple):
    lines: int
    length: int
    parts: int
    part_length: int
    size: int
    across: bool

    @property
    def blocks(self) -> int:
        return -(-self.lines * self.size // THREADS) * self.parts

    def packed(self, index: str) -> bytes:
        apart = THREADS // self.size if self.across and self.size > 1 else 1
        return (
            struct.pack("4q", self.lines, self.length, self.parts, self.part_length)
            + pack_divisor(self.blocks // self.parts, index)
            + struct.pack("2q", self.size.bit_length() - 1, apart.bit_length() - 1)
        )


def _power_of_two(least: int) -> int:
    return 1 << (max(least, 1) - 1).bit_length()


def lies_across(lines: Axes, along: Axes) -> bool:
    """Whether neighbouring lines are nearer in memory than a line's own elements."""
    return bool(lines and along and abs(lines[0][1][0]) < abs(along[0][1][0]))


def form_teams(
    lines: int, length: int, each: int, across: bool, load_bytes: int, may_split: bool = True
) -> Teams:
    """A team grows while its threads have about `each` loads, which is a power of two."""
    columns = min(_WARP, _CACHE_LINE // load_bytes, _power_of_two(lines)) if across else 1
    size = min(THREADS // columns, _power_of_two(length // each))
    # Many lines that lie across keep the card busy without large teams.
    size = min(size, _power_of_two(ENOUGH_BLOCKS * THREADS // lines)) if across else size
    groups, step = -(-lines * size // THREADS), size * each
    parts = min(ENOUGH_BLOCKS // groups, length // (step * _SHARES_IN_A_PART)) if may_split else 1
    if parts <= 1:
        return Teams(lines, length, 1, length, size, across)
    part_length = -(-length // (parts * step)) * step
    return Teams(lines, length, -(-length // part_length), part_length, size, across)
