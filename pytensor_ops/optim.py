"""Optimisers, with the arithmetic of `torch.optim`.

Each optimiser takes a scalar loss or a list of gradients, and the shared variables to train. It
returns the ``updates`` for `pytensor.function`. These rules hold for all of them:

- The learning rate and the other numbers may be symbolic scalars, as for a schedule. Only constants
  are checked for their range.
- A parameter that the loss does not depend on is an error, which names the parameter.
- One kernel updates a parameter and its state in place. It runs only after every gradient has been
  computed and every check has passed. So a bad label, a gradient of the wrong shape or a failed
  ``Assert`` changes nothing. If you check an update itself, it is computed in a copy.
- State that decays below the smallest normal float is stored as 0, since subnormal numbers are
  slow.
- If a parameter was made by `pytensor_ops.shared`, its state stays on the GPU too.
- The updates are not differentiable.

The keys of the updates are each parameter followed by its state. A state variable is named
``<parameter>/<slot>``, with the slot names of `torch.optim`, or ``param<index>/<slot>`` if the
parameter has no name. To resume training with bit-identical results, save and restore all the
keys::

    updates = po.optim.adam(loss, params)
    np.savez("state.npz", *(variable.get_value() for variable in updates))
    for variable, value in zip(updates, np.load("state.npz").values(), strict=True):
        variable.set_value(value)
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.gradient import DisconnectedInputError
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorLike, TensorVariable
from pytensor.tensor.elemwise import DimShuffle

from pytensor_ops._shared import Storage, shared
from pytensor_ops.ops._arguments import ANY_RANK, Arguments, cast, promote
from pytensor_ops.ops.optim import CheckGradients, GlobalNorm, OptimiserStep

__all__ = ["adadelta", "adagrad", "adam", "adamw", "clip_by_global_norm", "rmsprop", "sgd"]

_LossOrGrads: TypeAlias = TensorVariable | Sequence[TensorLike]
_Params = Iterable[SharedVariable]
_Scalar: TypeAlias = float | TensorVariable
_Updates = dict[SharedVariable, TensorVariable]
_Function = TypeVar("_Function", bound=Callable[..., _Updates])

# Numba compiles a node slowly if it has many inputs. See also kMostArrays in
# common_src/ops/global_norm.h.
_ARRAYS_AT_ONCE = 8


def _setting(args: Arguments, name: str, value: _Scalar, **limits: float) -> TensorVariable:
    """A float64 scalar. Only a constant can be held to the `limits`."""
    if isinstance(value, Variable) and not isinstance(value, Constant):
        return cast(args.tensor(name, value, [0], "a scalar"), "float64")
    return pt.constant(args.real(name, value, least=0, **limits), dtype="float64")


def _is_zero(setting: TensorVariable) -> bool:
    return isinstance(setting, Constant) and bool(setting.data == 0)


def _parameters(args: Arguments, params: _Params) -> list[SharedVariable]:
    if isinstance(params, Variable | np.ndarray) or not isinstance(params, Iterable):
        raise args.error(TypeError, "params", "be a list of shared variables", params)
    listed, seen = list(params), set()
    if not listed:
        raise args.error(ValueError, "params", "hold at least one shared variable", listed)
    for i, param in enumerate(listed):
        if not isinstance(param, SharedVariable) or not isinstance(param.type, pt.TensorType):
            what = param if isinstance(param, Variable) else type(param)
            raise args.error(TypeError, f"params[{i}]", "be a shared variable of a tensor", what)
        if param.dtype not in ("float32", "float64"):
            raise args.error(TypeError, f"params[{i}]", "be float32 or float64", param.dtype)
        if param in seen:
            raise args.error(ValueError, f"params[{i}]", "be listed only once", param)
        seen.add(param)
    return listed


def _label(param: SharedVariable, index: int) -> str:
    return f"params[{index}]" + (f" ({param.name})" if param.name else "")


def _gradients(
    args: Arguments, loss_or_grads: _LossOrGrads, params: list[SharedVariable]
) -> list[TensorVariable]:
    if isinstance(loss_or_grads, list | tuple):
        given = list(loss_or_grads)
    else:
        layout = "a scalar loss, or else be a list of gradients"
        loss = args.tensor("loss_or_grads", loss_or_grads, [0], layout)
        given = pytensor.grad(
            loss, params, disconnected_inputs="ignore", return_disconnected="none"
        )
        if unused := [_label(p, i) for i, p in enumerate(params) if given[i] is None]:
            raise DisconnectedInputError(
                f"{args.function}: the loss does not depend on {', '.join(unused)}. Leave such a "
                "parameter out, or pass a list of gradients with zeros for it."
            )
    if len(given) != len(params):
        rule = f"have one gradient for each of the {len(params)} parameters"
        raise args.error(ValueError, "loss_or_grads", rule, len(given))
    gradients = []
    for i, (param, value) in enumerate(zip(params, given, strict=True)):
        name, shape = f"the gradient of params[{i}]", param.get_value(borrow=True).shape
        gradient = args.tensor(name, value, [param.ndim], f"like the parameter's shape {shape}")
        seen = gradient.type.shape
        if any(a not in (None, b) for a, b in zip(seen, shape, strict=True)):
            raise args.error(ValueError, name, f"have shape {shape}", seen)
        gradients.append(cast(gradient, param.dtype))
    return gradients


def _before_clipping(
    gradients: list[TensorVariable],
) -> tuple[list[TensorVariable], TensorVariable | float]:
    """What `clip_by_global_norm` was given and its factor, or else these gradients and 1.

    The steps apply the factor as they read, which saves a pass and a copy of every gradient.
    """
    nodes = [gradient.owner for gradient in gradients]
    if not all(node and node.op == pt.mul and len(node.inputs) == 2 for node in nodes):
        return gradients, 1.0
    unclipped, spread = map(list, zip(*(node.inputs for node in nodes), strict=True))
    [factor, *others] = {
        v.owner.inputs[0] if v.owner and isinstance(v.owner.op, DimShuffle) else v for v in spread
    }
    if others or factor.ndim or any(g.dtype != factor.dtype for g in unclipped):
        return gradients, 1.0
    if not any(v.owner and isinstance(v.owner.op, GlobalNorm) for v in ancestors([factor])):
        return gradients, 1.0
    return unclipped, factor


def _state(param: SharedVariable, index: int, slot: str) -> SharedVariable:
    like = np.int64(0) if slot == "step" else param.get_value(borrow=True)
    name = f"{param.name or f'param{index}'}/{slot}"
    # With a static shape, so that restoring a wrong array fails at once.
    if isinstance(param.container.storage, Storage):
        return shared(np.zeros(like.shape, like.dtype), name, shape=like.shape)
    return pytensor.shared(np.zeros(like.shape, like.dtype), name, shape=like.shape, borrow=True)


def _updates(
    args: Arguments,
    loss_or_grads: _LossOrGrads,
    params: _Params,
    rule: str,
    slots: Sequence[str],
    learning_rate: _Scalar,
    *,
    momentum: TensorVariable | None = None,
    decay: TensorVariable | None = None,
    epsilon: _Scalar = 0.0,
    weight_decay: _Scalar,
    decoupled: bool = False,
) -> _Updates:
    params = _parameters(args, params)
    gradients, factor = _before_clipping(_gradients(args, loss_or_grads, params))
    groups = [[p, *(_state(p, i, slot) for slot in slots)] for i, p in enumerate(params)]
    rate, zero = _setting(args, "learning_rate", learning_rate), pt.constant(0, dtype="float64")
    optional = [zero if setting is None else setting for setting in (momentum, decay)]
    penalty = _setting(args, "weight_decay", weight_decay)
    penalties = [zero, penalty] if decoupled else [penalty, zero]
    scale = _setting(args, "the clipping's factor", factor)
    settings = pt.stack([rate, *optional, _setting(args, "epsilon", epsilon), *penalties, scale])

    # The state has the shape that the parameter must keep.
    pairs = [(group[bool(slots)], g) for group, g in zip(groups, gradients, strict=True)]
    for first in range(0, len(pairs), _ARRAYS_AT_ONCE):
        some = [value for pair in pairs[first : first + _ARRAYS_AT_ONCE] for value in pair]
        settings = CheckGradients(function=args.function)(settings, np.int64(first), *some)

    step = OptimiserStep(function=args.function, rule=rule)
    updates: _Updates = {}
    for group, gradient in zip(groups, gradients, strict=True):
        updates.update(zip(group, step(settings, gradient, *group, return_list=True), strict=True))
    return updates


def _documented(function: _Function) -> _Function:
    common = """loss_or_grads : TensorVariable or list of tensor_like
    A scalar loss, or a gradient for each parameter.
params : list of SharedVariable
    What to train, in float32 or float64.
learning_rate : float or TensorVariable
    At least 0. This and the numbers below may be symbolic scalars."""
    weight_decay = """weight_decay : float or TensorVariable
    ``weight_decay * parameter`` is added to each gradient."""
    returns = """Returns
-------
dict
    The ``updates`` for `pytensor.function`: each parameter, and then its state. See
    `pytensor_ops.optim` for the rules that all optimisers share, and for saving their state."""
    function.__doc__ = inspect.cleandoc(function.__doc__ or "").format(
        common=common, weight_decay=weight_decay, returns=returns
    )
    return function


@_documented
def sgd(
    loss_or_grads: _LossOrGrads,
    params: _Params,
    learning_rate: _Scalar,
    *,
    momentum: _Scalar = 0.0,
    nesterov: bool = False,
    weight_decay: _Scalar = 0.0,
) -> _Updates:
    """Gradient descent: ``b = momentum * b + gradient``, then a step along ``b``.

    Parameters
    ----------
    {common}
    momentum : float or TensorVariable
        If it is the constant 0, the optimiser keeps no state.
    nesterov : bool
        Step along ``gradient + momentum * b`` instead. `momentum` must be above 0.
    {weight_decay}

    {returns}

    Examples
    --------
    >>> import pytensor, pytensor_ops as po
    >>> w = pytensor.shared(1.0, "w")
    >>> updates = po.optim.sgd(w**2, [w], 0.1, momentum=0.9)
    >>> _ = pytensor.function([], updates=updates)()
    >>> round(float(w.get_value()), 4), [variable.name for variable in updates]
    (0.8, ['w', 'w/momentum_buffer'])
    """
    args = Arguments("sgd")
    setting = _setting(args, "momentum", momentum)
    rule = "nesterov" if args.flag("nesterov", nesterov) else "sgd"
    if nesterov and _is_zero(setting):
        raise args.error(ValueError, "momentum", "be above 0 with nesterov=True", momentum)
    slots = [] if _is_zero(setting) else ["momentum_buffer"]
    return _updates(
        args,
        loss_or_grads,
        params,
        rule,
        slots,
        learning_rate,
        momentum=setting,
        weight_decay=weight_decay,
    )


@_documented
def adagrad(
    loss_or_grads: _LossOrGrads,
    params: _Params,
    learning_rate: _Scalar = 0.01,
    *,
    epsilon: _Scalar = 1e-10,
    weight_decay: _Scalar = 0.0,
) -> _Updates:
    """Divide each gradient by the root of the sum of its squares so far.

    Parameters
    ----------
    {common}
    epsilon : float or TensorVariable
        Added to the divisor.
    {weight_decay}

    {returns}

    Examples
    --------
    >>> import pytensor, pytensor_ops as po
    >>> w = pytensor.shared(1.0, "w")
    >>> updates = po.optim.adagrad(w**2, [w])
    >>> _ = pytensor.function([], updates=updates)()
    >>> round(float(w.get_value()), 4), [variable.name for variable in updates]
    (0.99, ['w', 'w/sum'])
    """
    args = Arguments("adagrad")
    return _updates(
        args,
        loss_or_grads,
        params,
        "adagrad",
        ["sum"],
        learning_rate,
        epsilon=epsilon,
        weight_decay=weight_decay,
    )


@_documented
def adadelta(
    loss_or_grads: _LossOrGrads,
    params: _Params,
    learning_rate: _Scalar = 1.0,
    *,
    rho: _Scalar = 0.9,
    epsilon: _Scalar = 1e-6,
    weight_decay: _Scalar = 0.0,
) -> _Updates:
    """Scale each gradient by the ratio of recent steps' size to recent gradients' size.

    Parameters
    ----------
    {common}
    rho : float or TensorVariable
        The decay of both mean squares, from 0 to 1.
    epsilon : float or TensorVariable
        Added to both mean squares.
    {weight_decay}

    {returns}

    Examples
    --------
    >>> import pytensor, pytensor_ops as po
    >>> w = pytensor.shared(1.0, "w")
    >>> updates = po.optim.adadelta(w**2, [w])
    >>> _ = pytensor.function([], updates=updates)()
    >>> round(float(w.get_value()), 4), [variable.name for variable in updates]
    (0.9968, ['w', 'w/square_avg', 'w/acc_delta'])
    """
    args, slots = Arguments("adadelta"), ["square_avg", "acc_delta"]
    decay = _setting(args, "rho", rho, most=1)
    return _updates(
        args,
        loss_or_grads,
        params,
        "adadelta",
        slots,
        learning_rate,
        decay=decay,
        epsilon=epsilon,
        weight_decay=weight_decay,
    )


@_documented
def rmsprop(
    loss_or_grads: _LossOrGrads,
    params: _Params,
    learning_rate: _Scalar = 0.01,
    *,
    rho: _Scalar = 0.99,
    epsilon: _Scalar = 1e-8,
    momentum: _Scalar = 0.0,
    centered: bool = False,
    weight_decay: _Scalar = 0.0,
) -> _Updates:
    """Divide each gradient by its recent root mean square.

    Parameters
    ----------
    {common}
    rho : float or TensorVariable
        The decay of the means, from 0 to 1. PyTorch calls it ``alpha``.
    epsilon : float or TensorVariable
        Added to the divisor.
    momentum : float or TensorVariable
        The momentum, which is applied after the division.
    centered : bool
        Divide by the recent standard deviation instead. A variance that rounds below zero counts as
        zero, where PyTorch gives NaN.
    {weight_decay}

    {returns}

    Examples
    --------
    >>> import pytensor, pytensor_ops as po
    >>> w = pytensor.shared(1.0, "w")
    >>> updates = po.optim.rmsprop(w**2, [w])
    >>> _ = pytensor.function([], updates=updates)()
    >>> round(float(w.get_value()), 4), [variable.name for variable in updates]
    (0.9, ['w', 'w/square_avg'])
    """
    args = Arguments("rmsprop")
    centered, setting = args.flag("centered", centered), _setting(args, "momentum", momentum)
    return _updates(
        args,
        loss_or_grads,
        params,
        "centred rmsprop" if centered else "rmsprop",
        ["square_avg"] + ["grad_avg"] * centered + ["momentum_buffer"] * (not _is_zero(setting)),
        learning_rate,
        momentum=setting,
        decay=_setting(args, "rho", rho, most=1),
        epsilon=epsilon,
        weight_decay=weight_decay,
    )


@_documented
def adam(
    loss_or_grads: _LossOrGrads,
    params: _Params,
    learning_rate: _Scalar = 1e-3,
    *,
    beta1: _Scalar = 0.9,
    beta2: _Scalar = 0.999,
    epsilon: _Scalar = 1e-8,
    weight_decay: _Scalar = 0.0,
) -> _Updates:
    """Step along each gradient's recent mean divided by its root mean square, both unbiased.

    Parameters
    ----------
    {common}
    beta1, beta2 : float or TensorVariable
        The decay of the mean and of the mean square, from 0 to below 1.
    epsilon : float or TensorVariable
        Added to the divisor.
    {weight_decay}

    {returns}

    Examples
    --------
    >>> import pytensor, pytensor_ops as po
    >>> w = pytensor.shared(1.0, "w")
    >>> updates = po.optim.adam(w**2, [w])
    >>> _ = pytensor.function([], updates=updates)()
    >>> round(float(w.get_value()), 4), [variable.name for variable in updates]
    (0.999, ['w', 'w/exp_avg', 'w/exp_avg_sq', 'w/step'])
    """
    return _adam("adam", loss_or_grads, params, learning_rate, beta1, beta2, epsilon, weight_decay)


@_documented
def adamw(
    loss_or_grads: _LossOrGrads,
    params: _Params,
    learning_rate: _Scalar = 1e-3,
    *,
    weight_decay: _Scalar = 0.01,
    beta1: _Scalar = 0.9,
    beta2: _Scalar = 0.999,
    epsilon: _Scalar = 1e-8,
) -> _Updates:
    """`adam`, with a weight decay that acts on the parameters and not on their gradients.

    Parameters
    ----------
    {common}
    weight_decay : float or TensorVariable
        Each step first multiplies a parameter by ``1 - learning_rate * weight_decay``.
    beta1, beta2, epsilon : float or TensorVariable
        As in `adam`.

    {returns}

    Examples
    --------
    >>> import pytensor, pytensor_ops as po
    >>> w = pytensor.shared(1.0, "w")
    >>> _ = pytensor.function([], updates=po.optim.adamw(w**2, [w], weight_decay=0.5))()
    >>> round(float(w.get_value()), 4)
    0.9985
    """
    return _adam("adamw", loss_or_grads, params, learning_rate, beta1, beta2, epsilon, weight_decay)


def _adam(
    function: str,
    loss_or_grads: _LossOrGrads,
    params: _Params,
    learning_rate: _Scalar,
    beta1: _Scalar,
    beta2: _Scalar,
    epsilon: _Scalar,
    weight_decay: _Scalar,
) -> _Updates:
    args = Arguments(function)
    return _updates(
        args,
        loss_or_grads,
        params,
        "adam",
        ["exp_avg", "exp_avg_sq", "step"],
        learning_rate,
        momentum=_setting(args, "beta1", beta1, below=1),
        decay=_setting(args, "beta2", beta2, below=1),
        epsilon=epsilon,
        weight_decay=weight_decay,
        decoupled=function == "adamw",
    )


def clip_by_global_norm(
    grads: Sequence[TensorLike], limit: _Scalar
) -> tuple[list[TensorVariable], TensorVariable]:
    """Scale gradients down together, so that the L2 norm of all their elements is at most `limit`.

    The norm is accurate even where the squares would overflow or underflow, and is differentiable.
    If the clipped gradients all have one type and go straight to one of our optimisers, it applies
    the factor itself, so they are never stored.

    Parameters
    ----------
    grads : list of tensor_like
        Of any shapes.
    limit : float or TensorVariable
        At least 0. It may be a symbolic scalar.

    Returns
    -------
    grads : list of TensorVariable
        Each gradient times ``min(1, limit / norm)``. PyTorch adds 1e-6 to the norm, and we do not.
    norm : TensorVariable
        The norm before clipping, in the gradients' widest type.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> grads, norm = po.optim.clip_by_global_norm([[3.0], [0.0, 4.0]], 2.5)
    >>> [gradient.eval().tolist() for gradient in grads], norm.eval().item()
    ([[1.5], [0.0, 2.0]], 5.0)
    """
    args = Arguments("clip_by_global_norm")
    if not isinstance(grads, list | tuple):
        raise args.error(TypeError, "grads", "be a list of gradients", grads)
    if not grads:
        raise args.error(ValueError, "grads", "hold at least one gradient", grads)
    tensors = [
        promote(args.tensor(f"grads[{i}]", g, ANY_RANK, "any shape"))[0]
        for i, g in enumerate(grads)
    ]
    most, norm = _setting(args, "limit", limit), pt.constant(0, dtype="float64")
    dtypes = sorted({g.dtype for g in tensors})
    for dtype in dtypes:
        alike = [g for g in tensors if g.dtype == dtype]
        for first in range(0, len(alike), _ARRAYS_AT_ONCE):
            norm = GlobalNorm(function=args.function)(norm, *alike[first : first + _ARRAYS_AT_ONCE])
    # Both sides of the fraction are chosen, so that a norm of 0 divides nothing.
    within = norm <= most
    factor = pt.switch(within, 1, most) / pt.switch(within, 1, norm)
    factors = {dtype: factor.astype(dtype) for dtype in dtypes}
    return [g * factors[g.dtype] for g in tensors], norm.astype(dtypes[-1])
