"""One launch for many arrays, which a table on the device lists: see cuda_src/graph/table.cuh."""

import struct
from collections.abc import Sequence

import numpy as np

from pytensor_ops.cuda._arrays import DeviceArray
from pytensor_ops.cuda._generated import GeneratedKernel

_STRETCH_BYTES = 16384  # kStretchBytes
_COPY = GeneratedKernel(["table"], "", "for_each_stretch", "TableArguments", "po::cuda::CopyRows")


def launch(kernel: GeneratedKernel, rows: Sequence[Sequence[int]], status: int) -> None:
    """Each row starts with its array's bytes. `status` is the address of a word, or 0 for none."""
    if not rows:
        return
    table = np.array(rows, "int64")
    stretches = np.maximum(-(-table[:, 0] // _STRETCH_BYTES), 1)
    total, firsts = int(stretches.sum()), stretches.cumsum() - stretches
    on_device = DeviceArray.from_host(np.column_stack([firsts, table]))
    kernel.launch(total, struct.pack("4q", on_device.pointer, len(rows), total, status))


def copy_all(pairs: Sequence[tuple[DeviceArray, DeviceArray]], status: int) -> None:
    """To the first of each pair from the second. All are dense, and none overlap."""
    launch(_COPY, [(x.size * x.dtype.itemsize, to.pointer, x.pointer) for to, x in pairs], status)
