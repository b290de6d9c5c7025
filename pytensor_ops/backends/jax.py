"""Our Ops on JAX's primitives."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.link.jax.dispatch.basic import jax_funcify

from pytensor_ops.backends import arrays
from pytensor_ops.backends.arrays import Array, Framework, Slide


class Jax(Framework):
    xp = jnp

    def values(self, x: Any) -> np.ndarray | None:
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x))
        return None if traced else np.asarray(x)

    def array(self, values: Any, like: Array | None = None) -> Array:
        return jnp.asarray(values)

    def dtype(self, name: str) -> Any:
        # 32 bits, unless JAX has been set to allow 64.
        return jax.dtypes.canonicalize_dtype(name)

    def cast(self, x: Array, dtype: Any) -> Array:
        return x.astype(dtype)

    def take(self, x: Array, indices: np.ndarray, axis: int) -> Array:
        return jnp.take(x, indices, axis, mode="clip")

    def take_along(self, x: Array, indices: Array, axis: int) -> Array:
        return jnp.take_along_axis(x, indices, axis, mode="clip")

    def pullback(self, function: Callable[..., Any], *at: Array) -> Callable[..., Any]:
        return jax.vjp(function, *at)[1]

    def repeat(self, count: int, step: Callable[[Any], Any], state: Any) -> Any:
        return jax.lax.fori_loop(0, count, lambda _, state: step(state), state)

    def map(self, function: Callable[..., Any], inputs: Sequence[Any], mapped: list[bool]) -> Any:
        def of_mapped(*some: Any) -> Any:
            own = iter(some)
            return function(*(next(own) if m else x for x, m in zip(inputs, mapped, strict=True)))

        return jax.vmap(of_mapped)(*(x for x, m in zip(inputs, mapped, strict=True) if m))

    def conv(self, x: Array, w: Array, slide: Slide, groups: int) -> Array:
        return jax.lax.conv_general_dilated(
            x,
            w,
            [axis.stride for axis in slide],
            [(axis.before, axis.after) for axis in slide],
            rhs_dilation=[axis.dilation for axis in slide],
            feature_group_count=groups,
            precision=jax.lax.Precision.HIGHEST,  # A GPU would otherwise round to TF32.
        )

    def matmul(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


arrays.register(jax_funcify, Jax(), lambda function: function)
