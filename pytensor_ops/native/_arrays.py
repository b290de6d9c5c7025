"""Arrays in the host's memory. Whatever is done to them is also recorded, for replaying it."""

import weakref
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from pytensor_ops._native.library import core
from pytensor_ops.native._assembler import Assembler
from pytensor_ops.native._encoding import Action, Kernel
from pytensor_ops.native._recording import Buffer, KernelCall, PythonCall, View, current
from pytensor_ops.program._arrays import (
    Array,
    Shape,
    broadcast_to,
    dense,
    dense_layout,
    inverse,
    memory_order,
    transpose,
    view,
)

_LOOP = Kernel("loop")
_COMPARE = Kernel("compare", action=Action.COMPARE, may_fail=True)
# A smaller constant takes no time to prepare.
_LEAST_PREPARED_BYTES = 1024


class Memory(NamedTuple):
    buffer: Buffer
    owner: Any  # The NumPy array that keeps it alive.
    pointer: int


_NOWHERE = Memory(Buffer(constant=np.empty(0)), None, 0)


class _Interface:
    __slots__ = ("__array_interface__",)


def numpy_view(pointer: int, like: Any) -> np.ndarray:
    """It does not keep the memory alive."""
    if 0 in like.shape:
        return np.empty(like.shape, like.dtype)
    holder: Any = _Interface()
    holder.__array_interface__ = {
        "version": 3,
        "shape": like.shape,
        "typestr": like.dtype.str,
        "data": (pointer, False),
        "strides": like.strides,
    }
    return np.asarray(holder)


def _declare_constant(value: np.ndarray) -> None:
    """While it lives, kernels may keep what they prepare from it: see runtime/prepared.h."""
    core.po_hold_constant(pointer := value.ctypes.data)
    weakref.finalize(value, core.po_drop_constant, pointer)


class NativeArray(Array):
    __slots__ = ()

    @classmethod
    def over(cls, owner: np.ndarray, buffer: Buffer) -> "NativeArray":
        pointer = owner.ctypes.data
        return cls(Memory(buffer, owner, pointer), pointer, owner.dtype, owner.shape, owner.strides)

    @classmethod
    def empty(cls, shape: Shape, dtype: np.dtype) -> Any:
        strides, size = dense_layout(shape, dtype.itemsize)
        try:
            array = cls.over(np.empty(shape, dtype), Buffer(size))
        except MemoryError:
            raise MemoryError(f"cannot allocate {size} bytes") from None
        array.strides = strides  # NumPy's are 0 for an empty array.
        return array

    @classmethod
    def empty_like(cls, others: Sequence[Array], shape: Shape, dtype: np.dtype) -> Any:
        """With their order of axes in memory if they agree on one, which spares a transposition."""
        orders = set(map(memory_order, others)) - {None}
        if len(orders) != 1 or (order := orders.pop()) is None:
            return cls.empty(shape, dtype)
        return transpose(cls.empty(tuple(shape[d] for d in order), dtype), inverse(order))

    @classmethod
    def from_host(cls, value: np.ndarray, kept: bool = False) -> Any:
        """What Python computes follows from shapes and from `get`, so a plan may keep it."""
        value = np.require(value, value.dtype.newbyteorder("="), "A")
        if kept and value.nbytes >= _LEAST_PREPARED_BYTES:
            _declare_constant(value := value.view())
        return cls.over(value, Buffer(constant=value))

    @classmethod
    def outline(cls, shape: Shape, dtype: np.dtype) -> "NativeArray":
        """An array that has only its shape."""
        return cls(_NOWHERE, 0, dtype, shape, (0,) * len(shape))

    def recorded(self) -> View:
        buffer, _, start = self.memory
        offset = self.pointer if buffer.constant is not None else self.pointer - start
        return View(buffer, offset, self.dtype, self.shape, self.strides)

    def assign(self, source: Any) -> Any:
        to, source = self, broadcast_to(source, self.shape)
        if to.dtype != source.dtype:
            program = _conversion(to.dtype.name, source.dtype.name)
        else:
            to, source = _as_words(to), _as_words(source)
            program = _conversion(to.dtype.name, to.dtype.name)
        run_loop(program, to.shape, [source], [to])
        return self

    def add(self, source: Any) -> None:
        operands = [self, broadcast_to(source, self.shape)]
        run_loop(_addition(self.dtype.name, source.dtype.name), self.shape, operands, [self])

    def get(self) -> np.ndarray:
        """What happens next may depend on the value, so a replay checks that it is the same."""
        value = numpy_view(self.pointer, self).copy()
        if value.size and self.memory.buffer.constant is None:
            record(_COMPARE, [dense(self), self.from_host(value.copy())], [])
        return value


def _as_words(x: NativeArray) -> NativeArray:
    """For copying, as unsigned integers. A complex128 is two of them."""
    is_pair = x.dtype.itemsize > 8
    words = view(x, x.shape + (2,) * is_pair, x.strides + (8,) * is_pair)
    words.dtype = np.dtype(f"u{min(x.dtype.itemsize, 8)}")
    return words


class LoopProgram(NamedTuple):
    words: NativeArray
    constants: list[NativeArray]  # They follow its other operands.

    @classmethod
    def of(cls, code: Assembler) -> "LoopProgram":
        words = NativeArray.from_host(code.finish())
        return cls(words, list(map(NativeArray.from_host, code.constants)))


@cache
def _conversion(to: str, source: str) -> LoopProgram:
    code = Assembler()
    code.store(code.cast(code.operand(source), to) if to != source else code.operand(source))
    return LoopProgram.of(code)


@cache
def _addition(to: str, source: str) -> LoopProgram:
    code = Assembler()
    total = code.arithmetic(
        "add", np.result_type(to, source).name, *map(code.operand, (to, source))
    )
    code.store(code.cast(total, to))
    return LoopProgram.of(code)


def record(
    kernel: Kernel,
    inputs: Sequence[NativeArray],
    outputs: Sequence[NativeArray],
    overwrites: Collection[tuple[int, int]] = (),
) -> None:
    recording = current.get()
    views = [x.recorded() for x in inputs], [y.recorded() for y in outputs]
    recording.add(KernelCall(kernel, *views, overwrites, recording.node))


def run_kernel(
    kernel: Kernel,
    inputs: Sequence[NativeArray],
    outputs: Sequence[NativeArray],
    overwrites: Collection[tuple[int, int]] = (),
) -> None:
    kernel.run(len(inputs), [*inputs, *outputs])
    record(kernel, inputs, outputs, overwrites)


def run_loop(
    program: LoopProgram,
    shape: Shape,
    operands: Sequence[NativeArray],
    outputs: Sequence[NativeArray],
) -> None:
    """Each array has the rank of `shape`. A reduction's output has size 1 on its reduced axes."""
    if 0 not in shape:
        stored = [i for i, y in enumerate(outputs) if y.shape == shape]
        pairs = [(i, 2 + k) for i in stored for k, x in enumerate(operands) if x.shape == shape]
        constants = [view(x, (1,) * len(shape), (0,) * len(shape)) for x in program.constants]
        domain = NativeArray.outline(shape, program.words.dtype)
        run_kernel(_LOOP, [program.words, domain, *operands, *constants], outputs, pairs)


def copy_call(to: View, source: View) -> KernelCall:
    """Copies a whole buffer. It is made for a plan, and does not run now."""
    word = np.dtype(f"u{min(source.dtype.itemsize, 8)}")
    shape = (source.buffer.size // word.itemsize,)
    to, source = (View(x.buffer, 0, word, shape, (word.itemsize,)) for x in (to, source))
    program, domain = _conversion(word.name, word.name).words, NativeArray.outline(shape, word)
    return KernelCall(_LOOP, [program.recorded(), domain.recorded(), source], [to], (), None)


class Box:
    """Holds a value that is no dense array, such as a random generator. A replay fills it anew."""

    def __init__(self, value: Any) -> None:
        self.value = value
        current.get().boxes.append(self)

    @staticmethod
    def constant(value: Any) -> Any:
        [box] = call_python(lambda: [value], [], [False])
        return box

    @property
    def shape(self) -> Shape:
        [sizes] = call_python(lambda x: [np.array(x.shape, "int64")], [self], [True])
        return tuple(sizes.get().tolist())


def call_python(
    function: Callable[..., Sequence[Any]], inputs: Sequence[Any], are_arrays: Sequence[bool]
) -> list[Any]:
    """`function` gets views, which it must not keep or change. `are_arrays` is of its results."""
    given = [
        numpy_view(x.pointer, x)
        if isinstance(x, NativeArray)
        else x.value
        if isinstance(x, Box)
        else x
        for x in inputs
    ]
    outputs: list[Any] = []
    for value, is_array in zip(function(*given), are_arrays, strict=True):
        if is_array:
            outputs.append(NativeArray.empty(np.shape(value), np.asarray(value).dtype))
            outputs[-1].memory.owner[...] = value
        else:
            outputs.append(Box(value))
    recording = current.get()
    views = (
        [x.recorded() if isinstance(x, NativeArray) else x for x in xs] for xs in (inputs, outputs)
    )
    recording.add(PythonCall(function, next(views), next(views), recording.node))
    return outputs
