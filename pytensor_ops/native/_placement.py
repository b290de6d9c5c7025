"""Gives each buffer of a recording its place: in the arena, in an input, or in a returned array."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod

from pytensor_ops.native._recording import Buffer, Entry, View
from pytensor_ops.program._arrays import is_dense, memory_order
from pytensor_ops.program._layout import Layout

# A place is a base and an offset. These bases come first, then the inputs, then the new arrays.
ADDRESSES, ARENA, FIRST_INPUT = 0, 1, 2


def views_in(values: Sequence[object]) -> Iterator[View]:
    return (value for value in values if isinstance(value, View))


def without_dead_calls(entries: list[Entry], results: Sequence[object]) -> list[Entry]:
    """Such as those whose outputs were needed only for their shapes."""
    needed, kept = {view.buffer for view in views_in(results)}, []
    for entry in reversed(entries):
        if entry.may_fail or any(view.buffer in needed for view in views_in(entry.outputs)):
            needed.update(view.buffer for view in views_in(entry.inputs))
            kept.append(entry)
    return kept[::-1]


def is_whole(view: View) -> bool:
    """Whether it is all of a buffer, with its axes in any order."""
    size, order = prod(view.shape) * view.dtype.itemsize, memory_order(view)
    if view.offset or size != view.buffer.size or order is None:
        return False
    shape, strides = (tuple(each[d] for d in order) for each in (view.shape, view.strides))
    return is_dense(view._replace(shape=shape, strides=strides))


def _layout(view: View) -> tuple[object, ...]:
    return view.shape, view.dtype.itemsize, memory_order(view)


def _may_replace(entry: Entry, new: Buffer, old: Buffer) -> bool:
    """Whether a call may write all of `new` over `old`, which it reads."""
    [(i, written), *others] = [(i, y) for i, y in enumerate(entry.outputs) if y.buffer is new]
    return (
        not others
        and is_whole(written)
        and all(
            (i, j) in entry.overwrites and is_whole(x) and _layout(x) == _layout(written)
            for j, x in enumerate(entry.inputs)
            if x.buffer is old
        )
    )


class Placement:
    def __init__(self, entries: list[Entry]) -> None:
        self._entries = entries
        self._first: dict[Buffer, int] = {}
        self._last: dict[Buffer, int] = {}
        for position, entry in enumerate(entries):
            for view in views_in([*entry.inputs, *entry.outputs]):
                self._first.setdefault(view.buffer, position)
                self._last[view.buffer] = position
        # From this call on nothing can fail, so shared variables may change.
        self.commit = 1 + max((k for k, entry in enumerate(entries) if entry.may_fail), default=-1)
        self._places: dict[Buffer, tuple[int, int]] = {}

    def can_update_in_place(self, new: Buffer, old: Buffer) -> bool:
        start, last_read = self._first.get(new, -1), self._last.get(old, -1)
        return start >= self.commit and (
            last_read < start
            or (last_read == start and _may_replace(self._entries[start], new, old))
        )

    def first_use(self, buffer: Buffer) -> int:
        return self._first[buffer]

    def pin(self, buffer: Buffer, base: int) -> None:
        self._places[buffer] = base, 0

    def _needs_room(self, buffer: Buffer) -> bool:
        return buffer.constant is None and buffer.input is None and buffer not in self._places

    def fill_arena(self, kept: Sequence[Buffer]) -> int:
        """Places all other buffers, of which the `kept` last to the end. Gives the arena's size."""
        layout, born, dying = Layout(), defaultdict(list), defaultdict(list)
        self._last.update(dict.fromkeys(kept, len(self._entries)))
        for buffer in filter(self._needs_room, self._last):
            born[self._first.get(buffer, 0)].append(buffer)
            dying[self._last[buffer]].append(buffer)
        for position in range(len(self._entries) + 1):
            for buffer in born[position]:
                if old := self._replaced_by(buffer, position, dying[position]):
                    dying[position].remove(old)
                    self._places[buffer] = self._places[old]
                else:
                    self._places[buffer] = ARENA, layout.take(buffer.size)
            for buffer in dying[position]:
                layout.free(self._places[buffer][1])
        return layout.size

    def _replaced_by(self, new: Buffer, position: int, dying: list[Buffer]) -> Buffer | None:
        """An input of this call that is no longer needed, and whose memory `new` can take."""
        entry = self._entries[position] if position < len(self._entries) else None
        if not entry or not entry.overwrites or all(y.buffer is not new for y in entry.outputs):
            return None
        written = {y.buffer for y in entry.outputs}
        free = (old for old in dying if old in self._places and old not in written)
        return next((old for old in free if _may_replace(entry, new, old)), None)

    def of(self, view: View) -> tuple[int, int]:
        buffer = view.buffer
        if buffer.constant is not None:
            return ADDRESSES, view.offset
        if buffer.input is not None:
            return FIRST_INPUT + buffer.input, view.offset
        base, start = self._places[buffer]
        return base, start + view.offset
