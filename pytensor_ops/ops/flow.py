"""Horn-Schunck optical flow."""

from typing import Any

import pytensor
import pytensor.tensor as pt
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops._native.call import Result
from pytensor_ops.ops._arguments import ANY_RANK, Arguments, is_sequence, promote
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
    has_initial: bool = False

    def output_count(self) -> int:
        return 2

    def results(self, inputs: Variables) -> list[Result]:
        return super().results(inputs) * self.output_count()

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return shapes[:1] * self.output_count()


class HornSchunck(FlowOp):
    """frame0, frame1, any starting u and v -> u, v"""

    operation = "horn_schunck"

    def graph(self, inputs: Variables) -> Variables:
        frame0, frame1, *initial = inputs
        ix, iy, it = _slope(frame1, -1), _slope(frame1, -2), frame1 - frame0
        denom = ix**2 + iy**2 + it.type.numpy_dtype.type(self.alpha**2)

        def step(
            flow: TensorVariable, slopes: TensorVariable, *rest: TensorVariable
        ) -> TensorVariable:
            mean = _average(flow)
            return mean - slopes * (((slopes * mean).sum(0) + rest[0]) / rest[1])

        slopes = pt.stack([ix, iy])
        if initial:
            # The frames stay connected, so that with no iterations their gradients are zeros.
            flow = pt.stack(initial)
            flow = step(flow, slopes, it, denom) if self.iterations else flow + 0 * (slopes * it)
        else:
            flow = -slopes * (it / denom) if self.iterations else 0 * (slopes * it)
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
        others = (0, 2, 3) if self.has_initial else (0,)
        return self.relative(HornSchunckGrad, others=others)(*inputs, *upstreams)


@with_props
class HornSchunckGrad(FlowOp):
    """HornSchunck's inputs, du, dv -> the gradients of the `wanted` inputs"""

    operation = "horn_schunck_grad"

    both: bool = True  # Whether frame1's is wanted, which costs the most.
    others: tuple[int, ...] = (0,)

    @property
    def wanted(self) -> list[int]:
        return sorted(self.others + (1,) * self.both)

    def options(self) -> dict[str, Any]:
        return super().options() | {"wanted": self.wanted}

    def output_count(self) -> int:
        return len(self.wanted)

    def for_outputs(self, used: list[int]) -> NativeOp:
        wanted = [self.wanted[i] for i in used]
        others = tuple(i for i in wanted if i != 1)
        return self.relative(HornSchunckGrad, both=1 in wanted, others=others)

    def graph(self, inputs: Variables) -> Variables:
        flow = self.relative(HornSchunck).graph(inputs[:-2])
        known = dict(zip(flow, inputs[-2:], strict=True))
        return pytensor.grad(None, [inputs[i] for i in self.wanted], known_grads=known)


def horn_schunck(
    frame0: TensorLike,
    frame1: TensorLike,
    *,
    alpha: float = 15.0,
    iterations: int = 100,
    initial: tuple[TensorLike, TensorLike] | None = None,
) -> tuple[TensorVariable, TensorVariable]:
    """Estimate how each pixel moves from one frame to the next, by Horn and Schunck's method.

    It finds motion of up to about a pixel. For larger motion, work from coarse images to fine ones
    and warp with `grid_sample`, as ``notebooks/6-optical-flow.ipynb`` does.

    Parameters
    ----------
    frame0, frame1 : tensor_like
        ``(..., height, width)``, both of one shape.
    alpha : float
        The weight of smoothness, above 0, in units of intensity: 15 suits frames in 0..255, and
        15 / 255 frames in 0..1.
    iterations : int
        How many iterations to run. Each spreads information by one pixel.
    initial : (u, v), optional
        The flow to start from, with the frames' shape. The default is zero. Passing one call's
        result to the next continues the iterations. It has gradients too. It is only a first guess
        at the same small motion: `frame1` is not warped by it.

    Returns
    -------
    u, v : TensorVariable
        The motion in pixels along the width and along the height, with the frames' shape.

    Notes
    -----
    Edges are replicated. ``Ix`` and ``Iy`` are the derivatives of `frame1` by the filter
    ``(1, -8, 0, 8, -1) / 12``, and ``It = frame1 - frame0``. Each iteration averages ``u`` and
    ``v`` over their neighbours, with weights of 1/6 at the sides and 1/12 at the corners, and then
    computes::

        t = (Ix * u + Iy * v + It) / (Ix**2 + Iy**2 + alpha**2)
        u, v = u - Ix * t, v - Iy * t

    The gradient's memory grows with the square root of `iterations`. Higher derivatives run as a
    plain ``scan`` on the CPU, which is far slower and stores every iteration.

    Ctrl-C can interrupt a long call.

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
    inputs = [frame0, frame1]
    if initial is not None:
        if not is_sequence(initial) or len(initial) != 2:
            raise args.error(TypeError, "initial", "be a pair (u, v)", initial)
        for name, part in zip("uv", initial, strict=True):
            inputs.append(args.tensor(f"initial {name}", part, [frame0.ndim], "like frame0"))
    op = HornSchunck(
        function=args.function,
        alpha=args.real("alpha", alpha, above=0),
        iterations=args.integer("iterations", iterations, least=0),
        has_initial=initial is not None,
    )
    u, v = op(*promote(*inputs))
    return u, v
