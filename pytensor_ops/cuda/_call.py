"""One call of a function in the "CUDA" mode: its inputs, its outputs and its updates."""

from contextlib import suppress
from typing import Any

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.random.type import RandomGeneratorType
from pytensor.tensor.type import DenseTensorType

from pytensor_ops._shared import Storage
from pytensor_ops.cuda import _arrays, _device, _driver, _foreign
from pytensor_ops.cuda._arrays import DeviceArray
from pytensor_ops.cuda._lower import CudaDevice
from pytensor_ops.cuda._replays import Replays
from pytensor_ops.program._arrays import astype, copy, dense
from pytensor_ops.program._graph import Graph
from pytensor_ops.program._host_steps import downloader, is_array
from pytensor_ops.program._planner import Planner
from pytensor_ops.program._steps import Place


def _place(variable: Variable, cell: list[Any]) -> Place:
    """A scalar stays on the host, where it can be a size or a condition."""
    is_scalar = is_array(variable) and variable.type.ndim == 0
    return Place.SETTING if is_scalar and not isinstance(cell, Storage) else Place.EITHER


def _layout(x: Any) -> Any:
    """What a graph depends on. It copies an array from the host whatever its strides."""
    return (x.shape, x.strides) if isinstance(x, DeviceArray) else x.shape


class Call:
    """What PyTensor's Function calls, with the inputs in their `cells`."""

    need_update_inputs = False
    allow_gc, lazy = True, False

    def __init__(self, linker: Any, cells: list[Any], storage_map: Any) -> None:
        fgraph: FunctionGraph = linker.fgraph
        self.linker, self.fgraph, self.cells, self.storage_map = linker, fgraph, cells, storage_map
        self.updates: dict[int, int] = dict(fgraph.update_mapping or {})
        self.updated = set(self.updates.values())
        self.places = list(map(_place, fgraph.inputs, cells))
        self.device = device = CudaDevice(linker)
        self.scalars: list[Any] = [None] * len(cells)
        self.downloads = [downloader(variable, device) for variable in fgraph.outputs]
        # A user's own array must not be written to, and nor may a scalar that is remembered.
        overwritten = {
            fgraph.outputs[output]: fgraph.inputs[i]
            for output, i in self.updates.items()
            if isinstance(fgraph.inputs[i], SharedVariable) and self.places[i] is not Place.SETTING
        }
        planner = Planner(device)
        self.program = planner.plan(Graph(fgraph.inputs, fgraph.outputs, overwritten), self.places)
        planner.report_fallbacks("CUDA", "on the host, which costs transfers")
        self._sort_inputs()
        self.replays = Replays(self._obstacle(planner.performed))

    def _sort_inputs(self) -> None:
        """`stored` and `passed` are positions among the inputs, and the next two in `passed`."""
        inputs = self.fgraph.inputs
        self.stored = [i for i, cell in enumerate(self.cells) if isinstance(cell, Storage)]
        self.passed = [i for i, cell in enumerate(self.cells) if not isinstance(cell, Storage)]
        self.arrays: list[int] = []
        self.traced: list[int] = []  # The scalars and the generators.
        for n, i in enumerate(self.passed):
            is_data = self.places[i] is Place.EITHER and is_array(inputs[i])
            (self.arrays if is_data else self.traced).append(n)
        self.tensors = [(n, i) for n, i in enumerate(self.passed) if is_array(inputs[i])]
        self.updates_on_host = [(k, i) for k, i in self.updates.items() if not self.stays(k)]

    def _obstacle(self, performed: list[str]) -> str | None:
        if not self.linker.replay:
            return "the mode has replay=False"
        if performed:
            return f"these Ops run on the host: {'; '.join(dict.fromkeys(performed))}"
        for variable in self.fgraph.inputs:
            if not is_array(variable) and not isinstance(variable.type, RandomGeneratorType):
                return f"an input is a {variable.type}"
        return None

    def _input(self, i: int, gpu: _device.Gpu, borrowed: list[Any]) -> Any:
        value, kind = self.cells[i][0], self.fgraph.inputs[i].type
        if isinstance(value, DeviceArray) and value.gpu is gpu:
            value = astype(value, np.dtype(kind.dtype))
        elif (array := _foreign.on_device(value)) is not None:
            borrowed.append(array)
            value = astype(_foreign.borrow(array), np.dtype(kind.dtype))
        else:
            value = np.asarray(value)
        # Only `trust_input` lets these through, and a kernel would read out of bounds.
        if value.dtype != kind.dtype or value.ndim != kind.ndim:
            raise TypeError(f"input {i} must be a {kind}, got {value.dtype} of shape {value.shape}")
        if self.places[i] is not Place.SETTING:
            return value
        value, last = np.array(value), self.scalars[i]
        if last is None or last.tobytes() != value.tobytes():
            self.scalars[i] = value if isinstance(kind, DenseTensorType) else value[()]
        return self.scalars[i]

    def stays(self, output: int) -> bool:
        """Whether an output is wanted on the device."""
        if output in self.updates:
            return isinstance(self.cells[self.updates[output]], Storage)
        is_dense = isinstance(self.fgraph.outputs[output].type, DenseTensorType)
        return is_dense and self.linker.device_outputs

    def separate(self, values: list[Any], inputs: list[Any]) -> None:
        """Gives each result on the device dense memory of its own, unless it was made in place."""
        taken = {id(x.memory) for x in inputs if isinstance(x, DeviceArray)}
        for k, value in enumerate(values):
            in_place = k in self.updates and value is inputs[self.updates[k]]
            if isinstance(value, DeviceArray) and not in_place:
                shared = id(value.memory) in taken or isinstance(value.memory, _arrays.Kept)
                values[k] = copy(value) if shared else dense(value)
                taken.add(id(values[k].memory))

    def _stepped(self, gpu: _device.Gpu, passed: list[Any]) -> list[Any]:
        """Runs the steps in Python. Each result is where it is wanted."""
        inputs: list[Any] = [None] * len(self.cells)
        for i, value in zip(self.passed, passed, strict=True):
            inputs[i] = value
        for i in self.stored:
            inputs[i] = _arrays.stored(self.cells[i], gpu)
            self.cells[i].claim(inputs[i], writes=i in self.updated)  # An optimiser may, in place.
        values = self.program(*inputs)
        self.device.settle()
        for k, value in enumerate(values):
            if not isinstance(self.fgraph.outputs[k].type, DenseTensorType):
                [values[k]] = self.downloads[k](value)
            elif not isinstance(value, DeviceArray):
                leave = k not in self.updates and self.stays(k)
                values[k] = _arrays.send(np.asarray(value)) if leave else np.array(value)
            elif not self.stays(k):
                values[k] = value.get()
        self.separate(values, inputs)
        return values

    def __call__(self) -> list[Any]:
        borrowed: list[Any] = []
        with _device.gpu(self.linker.device) as gpu:
            try:
                passed = [self.cells[i][0] for i in self.passed]
                for n, i in self.tensors:
                    passed[n] = self._input(i, gpu, borrowed)
                key = tuple([_layout(passed[n]) for n in self.arrays])
                if (values := self.replays.run(key, passed)) is not None:
                    for k, i in self.updates_on_host:
                        if values[k] is not None:
                            self.cells[i][0] = values[k]
                    return values
                values = self._stepped(gpu, passed)
            except BaseException:
                self.device.status.forget()
                if borrowed:
                    with suppress(RuntimeError):
                        _driver.wait()
                raise
            if borrowed:  # Their owners may free them or write to them after the call.
                _driver.wait()
            for k, i in self.updates.items():
                if isinstance(values[k], DeviceArray):
                    self.cells[i].keep(values[k], newer=True)
                else:
                    self.cells[i][0] = values[k]
            self.replays.after_steps(self, gpu, key, passed)
        return values
