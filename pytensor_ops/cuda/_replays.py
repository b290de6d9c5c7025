"""The graphs that one function keeps, and when it captures another."""

from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from pytensor_ops.cuda import _device
from pytensor_ops.cuda._capture import Arena, Capture
from pytensor_ops.cuda._device import Gpu, NotCapturable
from pytensor_ops.cuda._libraries import note
from pytensor_ops.cuda._replay import Recorded, Replay, settle_in

if TYPE_CHECKING:
    from pytensor_ops.cuda._call import Call

# Graphs are kept for this many shapes of the inputs, and this many paths for each.
_MOST_SHAPES, _MOST_PATHS = 16, 4
# Once the inputs have taken a new path this much more often than a known one, capturing stops.
_MOST_MISSES = 8
_WARMING_UP = "a graph is captured after the second call with the same shapes"


@dataclass
class _Paths:
    """The graphs for one set of shapes. They differ where a scalar chooses a size or a branch."""

    replays: list[Replay] = field(default_factory=list)
    misses: int = 0
    obstacle: str | None = None


class Replays:
    """`obstacle` is the reason, if there is one, that the function can never be captured."""

    def __init__(self, obstacle: str | None) -> None:
        self.obstacle = obstacle
        self.reason: str | None = obstacle or _WARMING_UP  # Why the last call ran step by step.
        self._paths: OrderedDict[Any, _Paths] = OrderedDict()
        self._arena: Arena | None = None
        _device.graph_owners.add(self)

    def release(self) -> None:
        """Drops the graphs and their memory."""
        self._arena = None
        for paths in list(self._paths.values()):
            paths.replays = []

    def run(self, key: Any, passed: list[Any]) -> list[Any] | None:
        """The results, if one of the graphs suits these inputs and no check fails."""
        if (paths := self._paths.get(key)) is None:
            return None
        self._paths.move_to_end(key)
        replays = paths.replays
        for position, replay in enumerate(replays):
            if (results := replay(passed)) is not None:
                replays.insert(0, replays.pop(position))
                self.reason, paths.misses = None, max(paths.misses - 1, 0)
                return results
        return None

    def after_steps(self, call: "Call", gpu: Gpu, key: Any, passed: list[Any]) -> None:
        """The steps have just run, so every kernel is loaded and every library checked."""
        if self.obstacle:
            return
        self.reason = _WARMING_UP
        if (paths := self._paths.get(key)) is None:  # Many shapes never come again.
            self._paths[key] = _Paths()
            if len(self._paths) > _MOST_SHAPES:
                self._paths.popitem(last=False)
            return
        paths.misses = min(paths.misses + bool(paths.replays), _MOST_MISSES)
        if paths.obstacle:
            self.reason = paths.obstacle
        elif paths.misses == _MOST_MISSES:
            self._give_up("a size, an index or a branch keeps changing between calls")
        else:
            try:
                replay = self._captured(call, gpu, passed)
                paths.replays = [replay, *paths.replays[: _MOST_PATHS - 1]]
            except Exception as error:  # The steps have just succeeded, so only capturing fails.
                paths.obstacle = self._give_up(". ".join(str(error).splitlines()[:2]))

    def _give_up(self, reason: str) -> str:
        note(f"a function in the CUDA mode runs step by step, and not as one graph: {reason}")
        self.reason = reason
        return reason

    def _captured(self, call: "Call", gpu: Gpu, passed: list[Any]) -> Replay:
        """The first capture only measures the arena that the second one uses."""
        for i in call.stored:
            settle_in(call.cells[i], gpu)
        trial = Capture(gpu)
        trial.record(partial(Recorded, call, trial, passed))
        sizes, arena = trial.sizes, self._arena
        had = (arena.total, arena.transferred) if arena else (0, 0)
        if arena is None or sizes.total > had[0] or sizes.transferred > had[1]:
            del arena  # The old one goes first, with the graphs that point into it.
            self.release()
            arena = Arena(gpu, max(sizes.total, had[0]), max(sizes.transferred, had[1]))
        capture = Capture(gpu, arena, sizes)
        recorded, executable = capture.record(partial(Recorded, call, capture, passed))
        if executable is None:
            raise NotCapturable("two runs of its steps did not allocate alike")
        self._arena = arena
        return Replay(recorded, executable, arena)
