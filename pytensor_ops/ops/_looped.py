"""The loop that `vectorize_graph` puts around an Op which cannot take the new axes itself."""

from collections.abc import Callable

from pytensor.tensor.blockwise import Blockwise


class Looped(Blockwise):
    """A Blockwise of one of our Ops.

    It has a class of its own so that the bridges to JAX and PyTorch can run it their way, and leave
    every other Blockwise to PyTensor.
    """


class OlderPickles:
    """Up to format 3, a stored graph has a plain Blockwise where it would now have a Looped.

    Our Op cannot change the Blockwise that holds it as they are unpickled. So the bridges look
    inside every Blockwise, but only in a process that has opened such a pickle.
    """

    def __init__(self) -> None:
        self._opened = False
        self._waiting: list[Callable[[], None]] = []

    def when_opened(self, action: Callable[[], None]) -> None:
        self._waiting.append(action)
        if self._opened:
            self.note_opened()

    def note_opened(self) -> None:
        self._opened = True
        while self._waiting:
            self._waiting.pop()()


older_pickles = OlderPickles()
