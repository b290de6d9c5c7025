"""Runs a command with the simulator in place of NVIDIA's driver: see `run`."""

import os
import sys

from tests.cuda_sim.build import environment

if len(sys.argv) < 2:
    sys.exit("usage: [PYTHON=python] [CUDA_SIM_CHECK=memory|races] tests/cuda_sim/run COMMAND...")
variables = environment(os.environ.get("CUDA_SIM_CHECK"))
os.execvpe(sys.argv[1], sys.argv[1:], os.environ | variables)
