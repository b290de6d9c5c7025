"""Optimisers, with the arithmetic of `torch.optim`.

Each returns the `updates` for `pytensor.function`. One kernel updates a parameter and its state,
in place. The keys are each parameter followed by its state, as shared variables named
``<parameter>/<slot>``: to resume training, save and restore the values of all the keys.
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
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops._shared import DeviceSharedVariable, shared
from pytensor_ops.ops._arguments import Arguments, cast
from pytensor_ops.ops.optim import CheckGradients, OptimiserStep

__all__ = ["adadelta", "adagrad", "adam", "rmsprop", "sgd"]

_LossOrGrads: TypeAlias = TensorVariable | Sequence[TensorLike]
_Params = Iterable[SharedVariable]
_Scalar: TypeAlias = float | TensorVariable
_Updates = dict[SharedVariable, TensorVariable]
_Function = TypeVar("_Function", bound=Callable[..., _Updates])

# Numba compiles a node slowly if it has many inputs.
_CHECKED_AT_ONCE = 8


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


def _state(param: SharedVariable, index: int, slot: str) -> SharedVariable:
    like = np.int64(0) if slot == "step" else param.get_value(borrow=True)
    name = f"{param.name or f'param{index}'}/{slot}"
    # With a static shape, so that restoring a wrong array fails at once.
    if isinstance(param, DeviceSharedVariable):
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
) -> _Updates:
    params = _parameters(args, params)
    gradients = _gradients(args, loss_or_grads, params)
    groups = [[p, *(_state(p, i, slot) for slot in slots)] for i, p in enumerate(params)]
    rate, zero = _setting(args, "learning_rate", learning_rate), pt.constant(0, dtype="float64")
    optional = [zero if setting is None else setting for setting in (momentum, decay)]
    settings = pt.stack([rate, *optional, _setting(args, "epsilon", epsilon)])

    # The state has the shape that the parameter must keep.
    pairs = [(group[bool(slots)], g) for group, g in zip(groups, gradients, strict=True)]
    for first in range(0, len(pairs), _CHECKED_AT_ONCE):
        some = [value for pair in pairs[first : first + _CHECKED_AT_ONCE] for value in pair]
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
    returns = """Returns
-------
dict
    The `updates` for `pytensor.function`: each parameter, and then its state."""
    function.__doc__ = inspect.cleandoc(function.__doc__ or "").format(
        common=common, returns=returns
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
) -> _Updates:
    """Gradient descent: ``b = momentum * b + gradient``, then a step along ``b``.

    Parameters
    ----------
    {common}
    momentum : float or TensorVariable
        With a constant 0 there is no state.
    nesterov : bool
        Step along ``gradient + momentum * b`` instead. It needs a momentum.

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
    return _updates(args, loss_or_grads, params, rule, slots, learning_rate, momentum=setting)


@_documented
def adagrad(
    loss_or_grads: _LossOrGrads,
    params: _Params,
    learning_rate: _Scalar = 0.01,
    *,
    epsilon: _Scalar = 1e-10,
) -> _Updates:
    """Divide each gradient by the root of the sum of its squares so far.

    Parameters
    ----------
    {common}
    epsilon : float or TensorVariable
        Added to the divisor.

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
    return _updates(args, loss_or_grads, params, "adagrad", ["sum"], learning_rate, epsilon=epsilon)


@_documented
def adadelta(
    loss_or_grads: _LossOrGrads,
    params: _Params,
    learning_rate: _Scalar = 1.0,
    *,
    rho: _Scalar = 0.9,
    epsilon: _Scalar = 1e-6,
) -> _Updates:
    """Scale each gradient by the size of recent steps over that of recent gradients.

    Parameters
    ----------
    {common}
    rho : float or TensorVariable
        The decay of both mean squares, from 0 to 1.
    epsilon : float or TensorVariable
        Added to both mean squares.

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
        args, loss_or_grads, params, "adadelta", slots, learning_rate, decay=decay, epsilon=epsilon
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
        Applied to the divided gradient.
    centered : bool
        Divide by the recent standard deviation instead.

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
) -> _Updates:
    """Step along each gradient's recent mean over its root mean square, both unbiased.

    Parameters
    ----------
    {common}
    beta1, beta2 : float or TensorVariable
        The decay of the mean and of the mean square, from 0 to below 1.
    epsilon : float or TensorVariable
        Added to the divisor.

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
    args = Arguments("adam")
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
    )
