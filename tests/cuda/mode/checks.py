"""Short names for the tests that are only of the "CUDA" mode."""

from tests.support.modes import CUDA_MODE

STRICT, compare, compiled = CUDA_MODE.strict, CUDA_MODE.compare, CUDA_MODE.compiled
