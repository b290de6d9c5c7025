"""Runs a command with the simulator in place of NVIDIA's driver: see `run`."""

import os
import sys

from tests.cuda_sim.build import environment

if len(sys.argv) < 2:
    sys.exit("usage: [PYTHON=python] [CUDA_SIM_SANITIZE=1] tests/cuda_sim/run COMMAND...")
variables = environment(sanitized=os.environ.get("CUDA_SIM_SANITIZE") == "1")
os.execvpe(sys.argv[1], sys.argv[1:], os.environ | variables)
