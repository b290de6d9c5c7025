"""The driver that CUDA tests run on: the simulator, or with --gpu a card's."""

import ctypes
import os
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import numpy as np

from pytensor_ops._native.library import core
from pytensor_ops.cuda import _cublas, _cudnn, _device, _generated, _replay
from tests.cuda_sim import build

# The simulator's library, once started.
simulator = None
VARIANTS = ({}, {"reverse": True}, {"wide": True})


@cache
def start(simulated):
    global simulator
    if simulated:
        # Under tests/cuda_sim/run these are set already, perhaps for other kernels.
        if "CUDA_SIM_KERNELS" not in os.environ:
            os.environ.update(build.environment())
        simulator = ctypes.CDLL(str(build.driver()))
        simulator.sim_launch_name.restype = ctypes.c_char_p
        for name in ("bytes_in_use", "graph", "transfer", "wait"):
            getattr(simulator, f"sim_{name}").restype = ctypes.c_long
        # The pool rounds sizes up, which would hide overruns. A card keeps it, since only there
        # can a block be reused while a kernel still runs on it.
        _device.gpu().pooled = False


def launch_count():
    """From the simulated driver's log; a card has none, so there from the launchers' own count."""
    if simulator:
        return simulator.sim_launch_count()
    return core.po_cuda_launch_count()


@contextmanager
def variant(reverse=False, wide=False, tile=-1):
    """The simulator's order of threads, 64-bit indices, and a row of convolution's kTiles."""
    core.po_cuda_override(wide, tile)
    try:
        with patch.dict(os.environ, CUDA_SIM_REVERSED=str(int(reverse))):
            yield
    finally:
        core.po_cuda_override(False, -1)


def watching(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@contextmanager
def library_calls():
    """Mocks that count the products and the convolutions that the libraries are given."""
    with watching(_cublas, "multiply") as products, watching(_cudnn.Plan, "__call__") as layers:
        yield products, layers


@contextmanager
def driver_log():
    """Afterwards, what the simulated driver was asked. A download's bytes are negative,
    and a graph's launch is listed by its count of nodes."""
    kinds = ("allocation", "graph", "module", "transfer", "wait")
    before, log = [getattr(simulator, f"sim_{kind}_count")() for kind in kinds], {}
    yield log
    for kind, first in zip(kinds, before, strict=True):
        numbers = range(first, getattr(simulator, f"sim_{kind}_count")())
        entry = getattr(simulator, f"sim_{kind}", None)
        log[f"{kind}s"] = list(map(entry, numbers)) if entry else len(numbers)


def calls(function, *values, variants):
    """A function's results in each variant, with proof that kernels gave them."""
    for options in variants:
        before = launch_count()
        with (
            variant(**options),
            watching(_generated.GeneratedKernel, "launch_as") as generated,
            watching(_replay.Replay, "__call__") as replayed,
            library_calls() as handed,
        ):
            results = function(*values)
        empty = not any(map(np.size, results if isinstance(results, list) else [results]))
        ran = launch_count() > before or any(h.called for h in (generated, replayed, *handed))
        assert empty or ran, "no kernel was launched"
        yield results
