"""The modes that `check_op` compares, and whether each can run here."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.mode import Mode, get_mode
from pytensor.graph.fg import FunctionGraph
from pytensor.link.pytorch.linker import PytorchLinker

from pytensor_ops._checking.values import Arrays
from pytensor_ops.cuda import _discovery
from pytensor_ops.ops.kernel_op import KernelOp
from pytensor_ops.rewrites._inner import all_nodes, core_op


@dataclass
class Runner:
    name: str
    mode: Mode
    # From a graph's outputs to the reason that this mode cannot run it here, if there is one.
    obstacle: Callable[[Sequence[Any]], str | None] = lambda outputs: None

    def compile(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Callable[..., Arrays]:
        function = pytensor.function(inputs, outputs, mode=self.mode, on_unused_input="ignore")
        is_pytorch = isinstance(self.mode.linker, PytorchLinker)

        def call(*values: np.ndarray) -> Arrays:
            before = [value.tobytes() for value in values]
            with ExitStack() as stack:
                if is_pytorch:
                    import torch

                    # torch.compile takes long, and PyTorch takes no negative strides.
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
                    values = tuple(v.copy() if min(v.strides, default=0) < 0 else v for v in values)
                results = list(map(np.array, function(*values)))
            for i, value in enumerate(values):
                if value.tobytes() != before[i]:
                    raise AssertionError(f"The call changed input {i}.")
            return results

        return call


# Nothing is rewritten, so the graph runs as it was written.
CHECKED = Runner("checked build", Mode("py", None).including("po_checked"))


def _without_compiler(outputs: Sequence[Any]) -> str | None:
    return None if pytensor.config.cxx else "PyTensor has no C compiler"


def _without_gpu(outputs: Sequence[Any]) -> str | None:
    try:
        _discovery.check_usable()
    except RuntimeError as error:
        return str(error).partition(" (")[0]
    return None


def _needing(package: str) -> Callable[[Sequence[Any]], str | None]:
    def obstacle(outputs: Sequence[Any]) -> str | None:
        if not find_spec(package):
            return f"{package} is not installed"
        for op in map(core_op, all_nodes(FunctionGraph(outputs=list(outputs)))):
            if isinstance(op, KernelOp) and type(op).graph is KernelOp.graph:
                return f"{op.function} has no `graph`"
        return None

    return obstacle


def runners_for(modes: Sequence[Any] | None) -> list[Runner]:
    if modes is not None:
        given = [modes] if isinstance(modes, str | Mode) else modes
        return [
            Runner(m if isinstance(m, str) else f"{i} ({type(m.linker).__name__})", get_mode(m))
            for i, m in enumerate(given)
        ]
    python = Mode("py", None)
    return [
        Runner("Python", python),
        Runner("NUMBA", get_mode("NUMBA")),
        Runner("CVM", get_mode("CVM"), _without_compiler),
        Runner("NATIVE", get_mode("NATIVE")),
        Runner("cuda_ops", python.including("cuda_ops"), _without_gpu),
        Runner("CUDA", get_mode("CUDA"), _without_gpu),
        Runner("JAX", get_mode("JAX"), _needing("jax")),
        Runner("PYTORCH", get_mode("PYTORCH"), _needing("torch")),
    ]
