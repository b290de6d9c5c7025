"""Finds room for each buffer in one block of memory, as a call takes and frees them in turn."""

from bisect import bisect_left

ALIGNMENT = 64  # A cache line.


class Layout:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # (start, end), in order. No two touch.
        self._ends: dict[int, int] = {}

    def take(self, size: int) -> int:
        """The offset of `size` bytes, in the smallest gap that has them."""
        size = max(-(-size // ALIGNMENT), 1) * ALIGNMENT
        fitting = [
            (end - start, i) for i, (start, end) in enumerate(self._gaps) if end - start >= size
        ]
        if fitting:
            start, end = self._gaps.pop(position := min(fitting)[1])
            if start + size < end:
                self._gaps.insert(position, (start + size, end))
        else:
            ends_in_a_gap = self._gaps and self._gaps[-1][1] == self.size
            start = self._gaps.pop()[0] if ends_in_a_gap else self.size
            self.size = start + size
        self._ends[start] = start + size
        return start

    def free(self, start: int) -> None:
        end = self._ends.pop(start)
        position = bisect_left(self._gaps, (start, end))
        if position < len(self._gaps) and self._gaps[position][0] == end:
            end = self._gaps.pop(position)[1]
        if position > 0 and self._gaps[position - 1][1] == start:
            start = self._gaps.pop(position := position - 1)[0]
        self._gaps.insert(position, (start, end))
