"""The ways of running PyTorch that the GPU benchmark times."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple


class Peer(NamedTuple):
    title: str
    channels_last: bool
    tf32: bool  # For convolutions, where it is PyTorch's default.
    compiled: bool = False

    @property
    def name(self) -> str:
        return self.title + ", channels last" * self.channels_last

    @property
    def tolerance(self) -> float:
        """TF32 keeps 10 bits of each factor."""
        return 1e-2 if self.tf32 else 2e-4

    def with_precision(self, run: Callable[[], Any]) -> Callable[[], Any]:
        import torch

        def set_and_run() -> Any:
            torch.backends.cudnn.allow_tf32 = self.tf32
            return run()

        return set_and_run


EAGER = [
    Peer(title, channels_last, tf32)
    for title, tf32 in [("PyTorch, full precision", False), ("PyTorch, TF32", True)]
    for channels_last in (False, True)
]
# It chooses its own memory format.
COMPILED = [Peer("torch.compile, TF32", channels_last=False, tf32=True, compiled=True)]


class Setup(NamedTuple):
    rehearsal: bool
    device: str | None  # PyTorch's.

    @classmethod
    def find(cls, rehearsal: bool) -> "Setup":
        if not find_spec("torch"):
            return cls(rehearsal, None)
        import torch

        torch.backends.cudnn.benchmark = True
        return cls(rehearsal, "cpu" if rehearsal else "cuda" if torch.cuda.is_available() else None)

    def __str__(self) -> str:
        if not self.device:
            return (
                "PyTorch with CUDA is missing, so there is no peer, and times include launch gaps."
            )
        import torch

        return f"PyTorch {torch.__version__} runs on {self.device}."
