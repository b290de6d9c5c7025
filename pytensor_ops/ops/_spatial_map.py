"""What padding, resizing and adaptive pooling share: each gives the spatial axes new sizes."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import MakeVector

from pytensor_ops.ops._arguments import Arguments
from pytensor_ops.ops._base import (
    NativeOp,
    SymbolicShape,
    Variables,
    sizes_of,
    wide_integers,
    with_props,
)
from pytensor_ops.ops._declarations import Integers, PerSample, Uses
from pytensor_ops.ops._folding import folded

Sizes: TypeAlias = int | TensorVariable | Sequence[int | TensorVariable | None]


@with_props
class SpatialMapOp(NativeOp):
    """x, a shape -> y, which has that shape's spatial sizes

    The map is linear. So its gradient is the `transposed` map, whose gradient is the map again.
    """

    batching = PerSample(0)

    channels_last: bool
    transposed: bool = False

    @property
    def spatial(self) -> slice:
        return slice(1, -1) if self.channels_last else slice(2, None)

    def integer_inputs(self) -> Uses:
        return {-1: Integers.SHAPE}

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        shape = list(shapes[0])
        shape[self.spatial] = shapes[-1][self.spatial]
        return [shape]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        adjoint = self.changed(transposed=not self.transposed)
        return [adjoint(upstream, *inputs[1:-1], self.shape_like(inputs[0]))]

    def shape_with(self, x: TensorVariable, sizes: Sequence[Any]) -> TensorVariable:
        """The shape input that gives x these spatial sizes. Its other entries are never read."""
        shape = [0] * x.ndim
        shape[self.spatial] = sizes
        if not any(isinstance(size, Variable) for size in sizes):
            return pt.constant(np.array(shape, "int64"))
        # PyTensor's pushforward fails on a vector of integers unless one of them has no tangent.
        shape[0] = x.shape[0]
        return MakeVector("int64")(*(pt.as_tensor(size, dtype="int64") for size in shape))

    def shape_like(self, x: TensorVariable) -> TensorVariable:
        sizes = x.type.shape[self.spatial]
        return x.shape if None in sizes else self.shape_with(x, sizes)

    def sizes_of(self, x: TensorVariable) -> list[Any]:
        """The spatial sizes, with plain integers where they are static."""
        return sizes_of(x)[self.spatial]


def spatial_data(args: Arguments, x: Any, channels_last: bool) -> TensorVariable:
    layout = "(batch, *spatial, channels)" if channels_last else "(batch, channels, *spatial)"
    return args.tensor("x", x, range(3, 6), layout)


@wide_integers()
def new_sizes(args: Arguments, name: str, value: Any, old: Sequence[Any]) -> list[Any]:
    """One size for each of the `old` ones, which None keeps. They may be symbolic."""
    if isinstance(value := folded(value), Variable):
        value = args.index_tensor(name, value, [0, 1], "a size or one per spatial axis")
        if value.ndim:
            if value.type.shape[0] is None:
                value = pt.specify_shape(value, len(old))
            value = [value[d] for d in range(value.type.shape[0])]
    sizes = []
    for size, kept in zip(map(folded, args.per_axis(name, value, len(old))), old, strict=True):
        if isinstance(size, Variable):
            # Validation would take a negative size for one that is not known yet.
            sizes.append(pt.maximum(args.index_tensor(name, size, [0], "a size"), 0))
        else:
            sizes.append(kept if size is None else args.integer(name, size, least=1))
    return sizes
