"""The driver that CUDA tests run on: the simulator, or with --gpu a card's."""

import ctypes
import os
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import numpy as np

from pytensor_ops._native.library import core
from pytensor_ops.cuda import _device, _kernels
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
        simulator.sim_bytes_in_use.restype = ctypes.c_long
    # The pool rounds sizes up, which would hide overruns.
    _device.gpu().pooled = False


def launch_count():
    """From the simulated driver's log; a card has none, so there from the launchers' own count."""
    if simulator:
        return simulator.sim_launch_count()
    return sum(kernel.launches for kernel in _kernels.all_kernels())


@contextmanager
def variant(reverse=False, wide=False, tile=-1):
    """The simulator's order of threads, 64-bit indices, and a row of convolution's kTiles."""
    core.po_cuda_override(wide, tile)
    try:
        with patch.dict(os.environ, CUDA_SIM_REVERSED=str(int(reverse))):
            yield
    finally:
        core.po_cuda_override(False, -1)


def calls(function, *values, variants):
    """A function's results in each variant, with proof that kernels gave them."""
    for options in variants:
        before = launch_count()
        with variant(**options):
            results = function(*values)
        empty = not any(map(np.size, results if isinstance(results, list) else [results]))
        assert empty or launch_count() > before, "no kernel was launched"
        yield results
