"""Global memory as the sampled blocks see it, and a record of how they use it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from tests.cuda_measure.registers import WARP, Lanes
from tests.cuda_measure.sass import NotMeasured

SECTOR = 32


def _distinct_in_each_row(values: np.ndarray) -> np.ndarray:
    """The rows are sorted, and -1 stands for no value."""
    return (np.diff(values, prepend=-1) != 0).sum(1)


class Traffic:
    """`fetch` gives the start and a copy of the bytes of the allocation that holds an address."""

    def __init__(self, fetch: Callable[[int], tuple[int, np.ndarray]], blocks: int) -> None:
        self.fetch, self.blocks = fetch, blocks
        self.arrays: dict[int, np.ndarray] = {}
        self.loaded = self.loaded_wide = self.sectors = self.least_sectors = 0
        # By allocation and whether it is a store: each access's offsets, blocks and width.
        self.touched: dict[tuple[int, bool], list[tuple[Lanes, Lanes, int]]] = defaultdict(list)
        self.stored: list[np.ndarray] = []

    def _holding(self, address: int) -> tuple[int, np.ndarray]:
        for start, data in self.arrays.items():
            if start <= address < start + len(data):
                return start, data
        start, data = self.fetch(address)
        self.arrays[start] = data
        return start, data

    def _count(self, at: Lanes, active: Lanes, width: int, is_store: bool) -> None:
        requests = np.sort(np.where(active, at, -1).reshape(-1, WARP))
        wanted = _distinct_in_each_row(requests) * width
        self.sectors += _distinct_in_each_row(requests // SECTOR).sum()
        self.least_sectors += (-(-wanted // SECTOR)).sum()
        if not is_store:
            self.loaded += wanted.sum()
            self.loaded_wide += wanted.sum() * (width == 16)

    def access(self, at: Lanes, active: Lanes, width: int, values: Lanes | None) -> Lanes:
        """Returns an item of `width` bytes for each active thread, after storing any `values`."""
        is_store = values is not None
        self._count(at, active, width, is_store)
        at, block = at[active], np.flatnonzero(active) * self.blocks // len(active)
        if (at % width).any():
            raise NotMeasured("a misaligned access")
        result, left = np.empty(len(at), f"V{width}"), np.ones(len(at), bool)
        while left.any():
            start, data = self._holding(int(at[left.argmax()]))
            inside = (at >= start) & (at < start + len(data))
            offsets = at[inside] - start
            items = data[: len(data) // width * width].view(result.dtype)
            if values is not None:
                items[offsets // width] = values[inside]
            result[inside] = items[offsets // width]
            self.touched[start, is_store].append((offsets, block[inside], width))
            left &= ~inside
        if is_store:
            self.stored.append(result.view(np.uint8))
        return result

    def agrees_with(self, start: int, expected: np.ndarray) -> bool:
        """Whether the stores to an allocation gave these bytes, apart from rounding."""
        accesses = self.touched.get((start, True), [])
        places = [(offsets[:, None] + np.arange(width)).ravel() for offsets, _, width in accesses]
        at = np.hstack([np.empty(0, int), *places])
        if np.array_equal(self.arrays[start][at], expected[at]):
            return True
        for kind in map(np.dtype, ("float32", "float64")):
            whole = len(expected) // kind.itemsize
            items = at[at < whole * kind.itemsize] // kind.itemsize
            ours, theirs = (
                np.frombuffer(a, kind, whole)[items] for a in (self.arrays[start], expected)
            )
            with np.errstate(all="ignore"):
                allowed = 1e-3 * abs(theirs[np.isfinite(theirs)]).max(initial=0)
                if len(items) and np.allclose(ours, theirs, 0, allowed, equal_nan=True):
                    return True
        return False

    def _distinct_bytes(self, is_store: bool) -> Iterator[tuple[int, int]]:
        """For each allocation, its size and the sum of what each block touched, counted once."""
        # An array that is written before it is read is no input.
        written_first = dict(reversed(self.touched.keys()))
        for (start, stores), accesses in self.touched.items():
            if stores == is_store and (stores or not written_first[start]):
                size, unit = len(self.arrays[start]), min(width for _, _, width in accesses)
                units = [
                    block * size + offsets + part
                    for offsets, block, width in accesses
                    for part in range(0, width, unit)
                ]
                yield size, np.count_nonzero(np.diff(np.sort(np.hstack(units)), prepend=-1)) * unit

    def bytes_to_move(self, scale: float, given: Mapping[int, int]) -> float:
        """What a launch of `scale` times as many blocks must move, reading and writing once.

        No array counts for more than its size, as blocks may share their inputs. But where the
        sample missed some of the `given` allocations, the excess belongs to those.
        """
        missed = sum(size for start, size in given.items() if start not in self.arrays)
        total = 0.0
        for is_store in (False, True):
            arrays = [(size, scale * touched) for size, touched in self._distinct_bytes(is_store)]
            total += min(sum(touched for _, touched in arrays), sum(map(min, arrays)) + missed)
        return total
