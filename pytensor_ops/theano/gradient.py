"""In place of `theano.grad`, and of what else `pytensor.gradient` lacks."""

from typing import Any

import pytensor
from pytensor.gradient import zero_grad
from pytensor.graph.basic import Variable

from pytensor_ops.theano._arguments import variables_in
from pytensor_ops.theano._lasagne_norm import using_our_norms

__all__ = ["consider_constant", "grad"]

consider_constant = zero_grad


def grad(
    cost: Variable | None,
    wrt: Any,
    consider_constant: Any = None,
    disconnected_inputs: Any = "raise",
    add_names: bool = True,
    known_grads: Any = None,
    return_disconnected: Any = "zero",
    null_gradients: Any = "raise",
) -> Any:
    """`pytensor.grad`, with the same arguments, but with our Ops for Lasagne's batch norm.

    Examples
    --------
    >>> import pytensor.tensor as pt
    >>> from pytensor_ops.theano.gradient import grad
    >>> x = pt.dscalar()
    >>> float(grad(x**2, x).eval({x: 3}))
    6.0
    """
    known = list(known_grads or ())
    consider_constant = None if consider_constant is None else list(consider_constant)
    with using_our_norms(variables_in(cost, known), variables_in(wrt, consider_constant, known)):
        return pytensor.grad(
            cost,
            wrt,
            consider_constant=consider_constant,
            disconnected_inputs=disconnected_inputs,
            add_names=add_names,
            known_grads=known_grads,
            return_disconnected=return_disconnected,
            null_gradients=null_gradients,
        )
