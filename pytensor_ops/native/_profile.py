"""The time of each Op, for `profile=True`."""

from collections import defaultdict
from time import perf_counter
from typing import Any

from pytensor_ops.program._graph import Node, members


class Timer:
    """The nodes that share a loop share its time equally."""

    def __init__(self, fgraph: Any) -> None:
        self._fgraph = fgraph
        self._seconds: dict[Node, float] = defaultdict(float)
        self._running: Node | None = None
        self._since = 0.0

    def add(self, node: Node | None, seconds: float) -> None:
        if node:
            self._seconds[node] += seconds

    def switch_to(self, node: Node | None) -> None:
        now = perf_counter()
        self.add(self._running, now - self._since)
        self._running, self._since = node, now

    def update(self, profile: Any) -> None:
        """Moves the times of the last call into PyTensor's profile."""
        ran = set()
        for node, seconds in self._seconds.items():
            for member in (own := members(node)):
                profile.apply_time[self._fgraph, member] += seconds / len(own)
                ran.add(member)
        for member in ran:
            profile.apply_callcount[self._fgraph, member] += 1
            profile.apply_cimpl[member] = True
        self._seconds.clear()
