"""Records the native calls of the property tests, which check them against the references.

A file is 8-byte words. A call is two texts, its options, and its inputs and outputs.
Each of those starts with its length; a tensor is its type, its shape and its bytes.
"""

import struct
from unittest.mock import patch

import numpy as np

from pytensor_ops._native import call, library
from tests.support import stress
from tests.support.backends import PERFORM
from tests.support.families import other_graphs

CASES = 40


def counted(payload, count=None):
    return (
        struct.pack("q", len(payload) if count is None else count)
        + payload
        + b"\0" * (-len(payload) % 8)
    )


def numbers(values, dtype):
    return counted(np.array(values, dtype).tobytes())


def tensors(arrays):
    parts = (
        struct.pack("q", call.dtype_code(a.dtype))
        + numbers(a.shape, "int64")
        + counted(a.tobytes())
        for a in map(np.asarray, arrays)
    )
    return counted(b"".join(parts), len(arrays))


def record(path):
    real = call.run
    with path.open("wb") as file:

        def recording(spec, inputs, results):
            given = tensors(inputs)
            outputs = real(spec, inputs, results)
            if library.isa == "baseline":  # Arm's vectors have that width, and so its algorithms.
                file.writelines(counted(f"{name}\0".encode()) for name in spec[:2])
                file.write(counted(spec.options))
                file.write(given + tensors(outputs))
            return outputs

        with patch.object(call, "run", recording):
            for name in stress.all_jobs():
                stress.run(name, 0, CASES)
            for dtype in ("float32", "float64"):
                for inputs, outputs, values in other_graphs(dtype):
                    list(PERFORM.calls(PERFORM.function(inputs, outputs), *values))
