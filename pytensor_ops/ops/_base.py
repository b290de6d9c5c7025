"""The base class of every Op: what follows from naming a native operation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, fields
from itertools import zip_longest
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform
from weakref import WeakKeyDictionary

import numpy as np
import pytensor.tensor as pt
from pytensor import config
from pytensor.gradient import DisconnectedType, disconnected_type, grad, pushforward
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.replace import graph_replace
from pytensor.link.c.op import COp
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.shape import Shape

from pytensor_ops import _compat
from pytensor_ops._native import call
from pytensor_ops._native.call import CallSpec, Operand, Result
from pytensor_ops._native.options import pack
from pytensor_ops.ops import _c_code
from pytensor_ops.ops._declarations import (
    Batching,
    Convolution,
    Integers,
    PerSample,
    Shortcut,
    TableRow,
    Uses,
)
from pytensor_ops.ops._looped import older_pickles

Variables = Sequence[TensorVariable]
SymbolicShape = Sequence[Any]
OpClass = TypeVar("OpClass", bound=type)
# See docs/compatibility.md. Formats 1 to 3 did not store their number.
PICKLE_FORMAT = 4
_BASE_PROPS = "function", "device", "overwrites"
# What each node that has run in Python needs at every call.
_performed: WeakKeyDictionary[Apply, tuple[CallSpec, list[Result]]] = WeakKeyDictionary()
SomeOp = TypeVar("SomeOp", bound="NativeOp")


@dataclass_transform(kw_only_default=True)
def with_props(cls: OpClass) -> OpClass:
    """Make a class's annotated attributes its constructor's keywords and its `__props__`."""
    made: Any = dataclass(eq=False, repr=False, kw_only=True)(cls)
    made.__props__ = tuple(field.name for field in fields(made))
    return cls


@contextmanager
def wide_integers() -> Iterator[None]:
    """Makes plain integers int64 constants, as arithmetic on sizes needs.

    PyTensor otherwise picks the narrowest type, in which its Python linker then overflows.
    """
    with config.change_flags(cast_policy="numpy+floatX"):
        yield


def sizes_of(tensor: TensorVariable) -> list[Any]:
    """The shape, with plain integers where it is static."""
    return [tensor.shape[d] if size is None else size for d, size in enumerate(tensor.type.shape)]


def is_disconnected(variable: Variable) -> bool:
    return isinstance(variable.type, DisconnectedType)


@with_props
class NativeOp(COp):
    """An Op that a kernel of the native library validates and computes.

    A subclass names its `operation`, lists its props, declares its `batching` and any
    `integer_inputs`, and gives `output_shapes` and `gradients`.
    """

    # The name of its validation and its kernels in the native library.
    operation: ClassVar[str]
    # Required: with a default, an Op that mixes its samples would be vectorised wrongly.
    batching: ClassVar[Batching | PerSample]
    # Whether it gives the new values of stored arrays. Such a step waits for everything else, so
    # that it can work in place and a failure elsewhere changes nothing.
    is_update: ClassVar[bool] = False
    # Whether it only validates, and returns input 0.
    only_checks: ClassVar[bool] = False
    # For each of the first outputs, an input whose order of leading axes in memory it may take.
    # The CPU kernel must then follow those outputs' strides, which only the "NATIVE" mode gives.
    laid_out_like: ClassVar[tuple[int, ...]] = ()

    function: str  # The public function that errors name.
    device: str = "cpu"  # Users' graphs name none: the rewrite cuda_ops sets it.
    overwrites: tuple[tuple[int, int], ...] = ()  # Those of `may_overwrite` that a rewrite chose.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _compat.drop_generated_methods(cls)
        if hasattr(cls, "operation") and not hasattr(cls, "batching"):
            raise TypeError(f"{cls.__name__} must declare its `batching`: see ops/_declarations.py")

    @property
    def has_cuda(self) -> bool:
        """False only for an Op that a rewrite makes for the CPU."""
        return True

    def integer_inputs(self) -> Uses:
        """The use of each input that may not be a float, by its position. -1 is the last."""
        return {}

    def numba_shortcut(self, node: Apply) -> Shortcut | None:
        return None

    def as_convolution(self, node: Apply) -> Convolution | None:
        return None

    def as_table_row(self, node: Apply) -> TableRow | None:
        return None

    @property
    def destroy_map(self) -> dict[int, list[int]]:
        return {output: [source] for output, source in self.overwrites}

    def options(self) -> dict[str, Any]:
        """What the operation's Params can read by name. By default these are the props."""
        return {name: getattr(self, name) for name in self.__props__ if name not in _BASE_PROPS}

    def results(self, inputs: Variables) -> list[Result]:
        """Each output's type and rank."""
        return [Result(inputs[0].dtype, inputs[0].ndim)]

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        """Each output's symbolic shape, from the inputs' and any that an input holds."""
        return [shapes[0]]

    def graph(self, inputs: Variables) -> Variables:
        """The outputs, in PyTensor's own Ops. An Op that has this needs no `gradients`."""
        raise NotImplementedError

    def outputs_in_pytensor(self, inputs: Variables) -> Variables:
        """What `graph` gives, as a list."""
        try:
            outputs: Any = self.graph(inputs)
        except NotImplementedError as error:
            if error.args:
                raise
            reason = (
                "has no `graph`. JAX and PyTorch need one, and so does an Op with no `gradients`"
            )
            raise NotImplementedError(f"{type(self).__name__} {reason}") from None
        return list(outputs) if isinstance(outputs, list | tuple) else [outputs]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        """Each input's gradient given the output's. Those that have none are None, or left off."""
        return self._gradients_of_graph(inputs, [upstream])

    def joint_gradients(self, inputs: Variables, upstreams: Variables) -> Variables:
        """The same given every output's, for an Op that has several."""
        if len(upstreams) == 1:
            return self.gradients(inputs, upstreams[0])
        return self._gradients_of_graph(inputs, upstreams)

    def _gradients_of_graph(self, inputs: Variables, upstreams: Variables) -> Variables:
        # Stand-ins keep an input that appears twice, or depends on another, apart.
        stand_ins = [variable.type() for variable in inputs]
        seeds = [upstream.type() for upstream in upstreams]
        terms = [
            (y * seed).sum()
            for y, seed in zip(self.outputs_in_pytensor(stand_ins), seeds, strict=True)
        ]
        gradients = grad(pt.add(*terms), stand_ins, disconnected_inputs="ignore")
        actual = dict(zip(stand_ins + seeds, [*inputs, *upstreams], strict=True))
        return graph_replace(gradients, actual, strict=False)

    def may_overwrite(self, node: Apply) -> list[tuple[int, int]]:
        """The (output, input) pairs that both kernels allow to be one array, best first."""
        return []

    def for_outputs(self, used: list[int]) -> "NativeOp | None":
        """A cheaper Op with the same inputs, whose outputs are these of ours."""
        return None

    def differentiable(self, node: Apply) -> list[bool]:
        return [variable.dtype.startswith("float") for variable in node.inputs]

    def relative(self, cls: type[SomeOp], **changes: Any) -> SomeOp:
        """Another Op of the family, with the props that the two share."""
        shared = {name: getattr(self, name) for name in cls.__props__ if name in self.__props__}
        del shared["overwrites"]
        return cls(**shared | changes)

    def spec(self, inputs: Variables) -> CallSpec:
        options = pack(self.options())
        return CallSpec(self.operation, self.function, options, self.device, self.overwrites)

    def runnable_spec(self, inputs: Variables) -> CallSpec:
        """The same, for a caller that will run it and not only validate."""
        return self.spec(inputs)

    def changed(self, **props: Any) -> Self:
        """A copy, since other graphs may hold this Op."""
        op = copy(self)
        op.__dict__.update(props)
        return op

    def _identity(self) -> tuple[Any, ...]:
        return self._props()

    def _props(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self.__props__)

    def _props_dict(self) -> dict[str, Any]:
        return dict(zip(self.__props__, self._props(), strict=True))

    def __eq__(self, other: Any) -> bool:
        return type(self) is type(other) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash((type(self), self._identity()))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"format": PICKLE_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self.__dict__.pop("format", None) is None:
            older_pickles.note_opened()

    def __str__(self) -> str:
        device = "" if self.device == "cpu" else f", {self.device}"
        in_place = ", in place" if self.overwrites else ""
        return f"{type(self).__name__}{{{self.function}{device}{in_place}}}"

    def uses(self, inputs: Sequence[Any]) -> Uses:
        """`integer_inputs`, with no negative positions."""
        return {i % len(inputs): use for i, use in self.integer_inputs().items()}

    def shape_index(self, inputs: Sequence[Any]) -> int | None:
        """The position of the input that holds a shape, if there is one."""
        return next((i for i, use in self.uses(inputs).items() if use is Integers.SHAPE), None)

    def make_node(self, *inputs: Any) -> Apply:
        tensors = [pt.as_tensor_variable(value) for value in inputs]
        uses = self.uses(tensors)
        for i, tensor in enumerate(tensors):
            if i not in uses and not tensor.dtype.startswith("float"):
                raise TypeError(
                    f"{self.function}: input {i} is {tensor.dtype}, so it must be cast to a float "
                    f"or declared in {type(self).__name__}.integer_inputs"
                )
        operands = [
            Operand(t.dtype, t.type.shape, _known_values(t, uses.get(i) is Integers.SHAPE))
            for i, t in enumerate(tensors)
        ]
        results = self.results(tensors)
        shapes = call.infer(self.spec(tensors), operands, results)
        outputs = [pt.tensor(dtype=r.dtype, shape=s) for r, s in zip(results, shapes, strict=True)]
        return Apply(self, tensors, outputs)

    @wide_integers()
    def infer_shape(self, *args: Any) -> list[tuple[Any, ...]]:
        node, shapes = _compat.node_and_shapes(args)
        if (index := self.shape_index(shapes)) is not None:
            shapes[index] = [node.inputs[index][d] for d in range(node.outputs[0].ndim)]
        return [tuple(shape) for shape in self.output_shapes(shapes)]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[connected] * len(node.outputs) for connected in self.differentiable(node)]

    def pullback(self, inputs: Variables, outputs: Variables, cotangents: Variables) -> Variables:
        upstreams = [
            output.zeros_like() if is_disconnected(cotangent) else cotangent.astype(output.dtype)
            for output, cotangent in zip(outputs, cotangents, strict=True)
        ]
        gradients = zip_longest(self.joint_gradients(inputs, upstreams), inputs)
        return [disconnected_type() if gradient is None else gradient for gradient, _ in gradients]

    def pushforward(self, inputs: Variables, outputs: Variables, tangents: Variables) -> Variables:
        # The pullback is linear in the cotangent, so its own pullback is the pushforward.
        # Stand-ins keep an input that appears twice, or depends on another, apart.
        connected = [v.dtype.startswith("float") for v in inputs]
        stand_ins = [v.type() if c else v for v, c in zip(inputs, connected, strict=True)]
        moving = [i for i, t in enumerate(tangents) if connected[i] and not is_disconnected(t)]
        results = []
        for output in self.make_node(*stand_ins).outputs:
            if not moving or not output.dtype.startswith("float"):
                results.append(disconnected_type())
                continue
            tangent = pushforward(
                output,
                [stand_ins[i] for i in moving],
                [tangents[i] for i in moving],
                disconnected_outputs="ignore",
            )
            replacements = {s: v for s, v in zip(stand_ins, inputs, strict=True) if s is not v}
            results.append(graph_replace(tangent, replacements, strict=False))
        return results

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: list[list[Any]]) -> None:
        if node not in _performed:
            _performed[node] = self.runnable_spec(node.inputs), self.results(node.inputs)
        spec, results = _performed[node]
        values = call.run(spec, inputs, results)
        for storage, value in zip(output_storage, values, strict=True):
            storage[0] = value

    def c_support_code(self, **kwargs: Any) -> str:
        return _c_code.support_code()

    def c_code_cache_version_apply(self, node: Apply) -> tuple[Any, ...]:
        # The options too, since a release may encode the same props differently.
        return (_c_code.version(), *self.spec(node.inputs))

    def c_code(
        self, node: Apply, name: str, inputs: list[str], outputs: list[str], sub: dict[str, str]
    ) -> str:
        spec, results = self.runnable_spec(node.inputs), self.results(node.inputs)
        return _c_code.emit(spec, results, inputs, outputs, sub["fail"])

    def leading_ranks(self, inputs: Variables) -> list[int]:
        """For Batching.BROADCAST: how many leading axes each input has."""
        raise NotImplementedError

    def can_fold(self, batched: list[int]) -> bool:
        """Whether extra leading axes on these inputs are better merged into the batch."""
        return isinstance(self.batching, PerSample) and all(i in self.batching for i in batched)


def is_update(node: Apply) -> bool:
    return isinstance(node.op, NativeOp) and node.op.is_update


def _known_values(tensor: TensorVariable, is_shape: bool) -> np.ndarray | None:
    """A constant's values; for a shape vector its static sizes, with -1 for the others."""
    if isinstance(tensor, Constant):
        return np.require(tensor.data, requirements="A")
    if not is_shape:
        return None
    op = tensor.owner.op if tensor.owner else None
    sizes = [None] * pt.get_vector_length(tensor)
    if isinstance(op, Shape):
        sizes = tensor.owner.inputs[0].type.shape
    elif isinstance(op, MakeVector):
        sizes = [size.data if isinstance(size, Constant) else None for size in tensor.owner.inputs]
    return np.array([-1 if size is None else size for size in sizes], dtype="int64")
