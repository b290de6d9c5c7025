"""The ways of running PyTorch that the GPU benchmark times."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple


class Peer(NamedTuple):
    title: str
    channels_last: bool = False
    compiled: bool = False
    graphs: bool = False  # As torch.compile's mode "reduce-overhead".

    @property
    def name(self) -> str:
        return self.title + ", channels last" * self.channels_last

    def with_settings(self, run: Callable[[], Any], precision: str) -> Callable[[], Any]:
        import torch
        import torch._inductor.config

        def set_and_run() -> Any:
            torch.backends.cudnn.allow_tf32 = precision == "tf32"
            torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
            if self.compiled:
                torch._inductor.config.triton.cudagraphs = self.graphs
                torch.compiler.cudagraph_mark_step_begin()
            return run()

        return set_and_run


EAGER = [Peer("PyTorch"), Peer("PyTorch", channels_last=True)]
# It chooses its own memory format.
COMPILED = [
    Peer("torch.compile with CUDA graphs", compiled=True, graphs=True),
    Peer("torch.compile", compiled=True),
]


class Setup(NamedTuple):
    rehearsal: bool
    device: str | None  # PyTorch's.
    precision: str = "full"  # For both sides.

    @property
    def tolerance(self) -> float:
        """TF32 keeps 10 bits of each factor."""
        return 1e-2 if self.precision == "tf32" else 2e-4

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
