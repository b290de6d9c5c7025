"""Horn-Schunck optical flow."""

import pytensor
import pytensor.tensor as pt
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops._native.call import Result
from pytensor_ops.ops._arguments import ANY_RANK, Arguments, promote
from pytensor_ops.ops._base import NativeOp, SymbolicShape, Variables, with_props
from pytensor_ops.ops._declarations import (
    Batching,
)

__all__ = ["horn_schunck"]


def _neighbours(x: TensorVariable, axis: int) -> tuple[TensorVariable, TensorVariable]:
    """The elements before and after each one on axis -1 or -2, with replicated edges."""

    def part(start: int | None, stop: int | None) -> TensorVariable:
        return x[(..., slice(start, stop), *[slice(None)] * (-1 - axis))]

    # Not a concatenation, whose gradient JAX can take only with static sizes.
    return part(1, None).set(part(None, -1)), part(None, -1).set(part(1, None))


def _slope(x: TensorVariable, axis: int) -> TensorVariable:
    before, after = _neighbours(x, axis)
    return (
        8 * (after - before) - (_neighbours(after, axis)[1] - _neighbours(before, axis)[0])
    ) / 12


def _average(x: TensorVariable) -> TensorVariable:
    sides = pt.add(*_neighbours(x, -1))
    return (pt.add(*_neighbours(sides + 2 * x, -2)) + 2 * sides) / 12


@with_props
class FlowOp(NativeOp):
    batching = Batching.ANY_RANK

    alpha: float
    iterations: int

    def output_count(self) -> int:
        return 2

    def results(self, inputs: Variables) -> list[Result]:
        return super().results(inputs) * self.output_count()

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return shapes[:1] * self.output_count()


class HornSchunck(FlowOp):
    """frame0, frame1 -> u, v"""

    operation = "horn_schunck"

    def graph(self, inputs: Variables) -> Variables:
        frame0, frame1 = inputs
        ix, iy, it = _slope(frame1, -1), _slope(frame1, -2), frame1 - frame0
        denom = ix**2 + iy**2 + it.type.numpy_dtype.type(self.alpha**2)

        def step(
            flow: TensorVariable, slopes: TensorVariable, *rest: TensorVariable
        ) -> TensorVariable:
            mean = _average(flow)
            return mean - slopes * (((slopes * mean).sum(0) + rest[0]) / rest[1])

        slopes = pt.stack([ix, iy])
        flow = 0 * (slopes * it) if self.iterations == 0 else -slopes * (it / denom)
        if self.iterations > 1:
            flow = pytensor.scan(
                step,
                outputs_info=flow,
                non_sequences=[slopes, it, denom],
                n_steps=self.iterations - 1,
                return_updates=False,
            )[-1]
        return [flow[0], flow[1]]

    def joint_gradients(self, inputs: Variables, upstreams: Variables) -> Variables:
        return self.relative(HornSchunckGrad)(*inputs, *upstreams)


@with_props
class HornSchunckGrad(FlowOp):
    """frame0, frame1, du, dv -> dframe0, and if `both`, the costlier dframe1"""

    operation = "horn_schunck_grad"

    both: bool = True

    def output_count(self) -> int:
        return 1 + self.both

    def for_outputs(self, used: list[int]) -> NativeOp | None:
        return self.relative(HornSchunckGrad, both=False) if used == [0] else None

    def graph(self, inputs: Variables) -> Variables:
        frames = list(inputs[:2])
        flow = self.relative(HornSchunck).graph(frames)
        known = dict(zip(flow, inputs[2:], strict=True))
        return pytensor.grad(None, frames, known_grads=known)[: self.output_count()]


def horn_schunck(
    frame0: TensorLike, frame1: TensorLike, *, alpha: float = 15.0, iterations: int = 100
) -> tuple[TensorVariable, TensorVariable]:
    """Estimate how each pixel moves from one frame to the next, by Horn and Schunck's method.

    It sees motion of about a pixel; for more, go from coarse images to fine ones. Edges are
    replicated. The gradient's memory grows with the square root of `iterations`.

    Parameters
    ----------
    frame0, frame1 : tensor_like
        ``(..., height, width)``, both of one shape.
    alpha : float
        The weight of smoothness, above 0, in units of intensity: 15 suits frames in 0..255, and
        15 / 255 frames in 0..1.
    iterations : int
        Steps from zero flow. Each spreads information by one pixel.

    Returns
    -------
    u, v : TensorVariable
        The motion in pixels along the width and along the height, with the frames' shape.

    Examples
    --------
    >>> import numpy as np, pytensor_ops as po
    >>> ramp = np.tile(10 * np.arange(40.0), (8, 1))
    >>> u, v = po.horn_schunck(ramp, ramp - 5)  # Half a pixel to the right.
    >>> round(float(u.eval()[4, 20]), 3), round(abs(float(v.eval()[4, 20])), 3)
    (0.5, 0.0)
    """
    args = Arguments("horn_schunck")
    frame0 = args.tensor("frame0", frame0, ANY_RANK[2:], "(..., height, width)")
    frame1 = args.tensor("frame1", frame1, [frame0.ndim], "like frame0")
    op = HornSchunck(
        function=args.function,
        alpha=args.real("alpha", alpha, above=0),
        iterations=args.integer("iterations", iterations, least=0),
    )
    u, v = op(*promote(frame0, frame1))
    return u, v
