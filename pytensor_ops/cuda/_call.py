"""One call of a function in the "CUDA" mode: its inputs, its outputs and its updates."""

from contextlib import suppress
from typing import Any

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.type import DenseTensorType

from pytensor_ops._shared import Storage
from pytensor_ops.cuda import _arrays, _device, _driver, _foreign
from pytensor_ops.cuda._arrays import DeviceArray
from pytensor_ops.cuda._lower import CudaDevice
from pytensor_ops.program._arrays import astype, copy, dense
from pytensor_ops.program._graph import Graph
from pytensor_ops.program._host_steps import downloader, is_array
from pytensor_ops.program._planner import Planner
from pytensor_ops.program._steps import Place


def _place(variable: Variable, cell: list[Any]) -> Place:
    """A scalar stays on the host, where it can be a size or a kernel's argument."""
    is_scalar = is_array(variable) and variable.type.ndim == 0
    return Place.HOST if is_scalar and not isinstance(cell, Storage) else Place.EITHER


class Call:
    """What PyTensor's Function calls, with the inputs in their `cells`."""

    need_update_inputs = False
    allow_gc, lazy = True, False

    def __init__(self, linker: Any, cells: list[list[Any]], storage_map: Any) -> None:
        fgraph: FunctionGraph = linker.fgraph
        self.linker, self.fgraph, self.cells, self.storage_map = linker, fgraph, cells, storage_map
        self.updates: dict[int, int] = dict(fgraph.update_mapping or {})
        self.updated = set(self.updates.values())
        self.places = list(map(_place, fgraph.inputs, cells))
        device = CudaDevice(linker)
        self.status = device.status
        self.scalars: list[Any] = [None] * len(cells)
        self.downloads = [downloader(variable, device) for variable in fgraph.outputs]
        # A user's own array must not be written to, and nor may a scalar that is remembered.
        overwritten = {
            fgraph.outputs[output]: fgraph.inputs[i]
            for output, i in self.updates.items()
            if isinstance(fgraph.inputs[i], SharedVariable) and self.places[i] is not Place.HOST
        }
        planner = Planner(device)
        self.program = planner.plan(Graph(fgraph.inputs, fgraph.outputs, overwritten), self.places)
        planner.report_fallbacks("CUDA", "on the host, which costs transfers")

    def _stored(self, i: int, cell: Storage, gpu: _device.Gpu) -> DeviceArray:
        array = cell.on_device()
        if array is None or array.gpu is not gpu:
            cell.keep(array := _arrays.upload(cell.peek()), newer=False)
        if i in self.updated:  # From here on an optimiser may write to it.
            cell.keep(array, newer=True)
        return array

    def _input(self, i: int, gpu: _device.Gpu, borrowed: list[Any]) -> Any:
        cell, kind = self.cells[i], self.fgraph.inputs[i].type
        if isinstance(cell, Storage):
            return self._stored(i, cell, gpu)
        value = cell[0]
        if not is_array(self.fgraph.inputs[i]):
            return value
        if isinstance(value, DeviceArray) and value.gpu is gpu:
            value = astype(value, np.dtype(kind.dtype))
        elif _foreign.is_on_device(value):
            borrowed.append(value)
            value = astype(_foreign.borrow(value), np.dtype(kind.dtype))
        else:
            value = np.asarray(value)
        # Only `trust_input` lets these through, and a kernel would read out of bounds.
        if value.dtype != kind.dtype or value.ndim != kind.ndim:
            raise TypeError(f"input {i} must be a {kind}, got {value.dtype} of shape {value.shape}")
        if self.places[i] is not Place.HOST:
            return value
        value, last = np.array(value), self.scalars[i]
        if last is None or last.tobytes() != value.tobytes():
            self.scalars[i] = value if isinstance(kind, DenseTensorType) else value[()]
        return self.scalars[i]

    def _stays(self, output: int) -> bool:
        if output in self.updates:
            return isinstance(self.cells[self.updates[output]], Storage)
        return bool(self.linker.device_outputs)

    def _results(self, inputs: list[Any]) -> list[Any]:
        """Each where it is wanted, and in memory of its own."""
        values = self.program(*inputs)
        self.status.settle()
        taken = {id(x.memory) for x in inputs if isinstance(x, DeviceArray)}
        for k, value in enumerate(values):
            if not isinstance(self.fgraph.outputs[k].type, DenseTensorType):
                [values[k]] = self.downloads[k](value)
            elif not isinstance(value, DeviceArray):
                leave = k not in self.updates and self._stays(k)
                values[k] = _arrays.send(np.asarray(value)) if leave else np.array(value)
            elif not self._stays(k):
                values[k] = value.get()
            elif k not in self.updates or value is not inputs[self.updates[k]]:
                shared = id(value.memory) in taken or isinstance(value.memory, _arrays.Kept)
                values[k] = copy(value) if shared else dense(value)
                taken.add(id(values[k].memory))
        return values

    def __call__(self) -> list[Any]:
        borrowed: list[Any] = []
        with _device.gpu(self.linker.device) as gpu:
            try:
                values = self._results(
                    [self._input(i, gpu, borrowed) for i in range(len(self.cells))]
                )
            except BaseException:
                self.status.forget()
                if borrowed:
                    with suppress(RuntimeError):
                        _driver.wait()
                raise
            if borrowed:  # Their owners may free them or write to them after the call.
                _driver.wait()
            for k, i in self.updates.items():
                cell: Any = self.cells[i]
                if isinstance(values[k], DeviceArray):
                    cell.keep(values[k], newer=True)
                else:
                    cell[0] = values[k]
        return values
