"""The base class of a user's own Op. docs/own-op.md is its manual."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import pytensor.tensor as pt
from pytensor.gradient import grad_not_implemented
from pytensor.graph.basic import Apply
from pytensor.tensor import TensorVariable

from pytensor_ops import _compat
from pytensor_ops._native.call import CallSpec, Result
from pytensor_ops._native.options import pack
from pytensor_ops.ops._arguments import Arguments
from pytensor_ops.ops._base import NativeOp, Variables, sizes_of, wide_integers
from pytensor_ops.ops._declarations import Batching, Integers, Uses
from pytensor_ops.ops._user import bodies, c_thunk, operands, source, subclass
from pytensor_ops.ops._user.definition import Definition
from pytensor_ops.ops._user.options import options_of
from pytensor_ops.ops._user.origins import Origin

__all__ = ["KernelOp"]


class KernelOp(NativeOp):
    """An Op of your own, from a signature, a few lines of C++ and a gradient.

    Subclass it, and set the attributes below. The Op then runs on our CPU threads and as a CUDA
    kernel. An annotated attribute, such as ``gamma: float = 1.0``, is a *prop*: a constant that the
    constructor takes and the body can read. ``docs/own-op.md`` is the full guide.

    Attributes
    ----------
    signature : str
        The inputs and outputs with their *core axes*, as for a NumPy gufunc. An example is
        ``"x(n), int64 at(k) -> y(k, n + 1)"``. Inputs may have further leading axes, which
        broadcast.
    body : str or pathlib.Path
        C++ that runs once for each index of the leading axes; one such run is a *core problem*.
        ``T`` is the float type, an axis's name is its size, and ``x(i, j)`` is an element.
        ``require(condition, "text")`` raises a ValueError if the condition is false.
    header : str or pathlib.Path, optional
        C++ functions for the body to call.
    scratch : str, optional
        Working arrays for the body, such as ``"table(n, m)"``.
    cuda_kernel : str or pathlib.Path, optional
        A whole ``__global__ void kernel(Operands all)``, which replaces the body on a GPU.
    cuda_grid, cuda_block, cuda_shared_bytes : str or int, optional
        How `cuda_kernel` is launched, as formulas of the axes' sizes, ``problems`` (the number of
        core problems) and ``itemsize``.

    See Also
    --------
    check_op : Tests such an Op.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> class Decay(po.KernelOp):
    ...     signature = "x(n), rate() -> y(n)"
    ...     body = '''
    ...         T carry = 0;
    ...         for (int64_t i = 0; i < n; ++i) y(i) = carry = x(i) + rate() * carry;
    ...     '''
    ...     def gradients(self, inputs, upstream):
    ...         x, rate = inputs
    ...         dx = self(upstream[..., ::-1], rate)[..., ::-1]
    ...         return [dx, (dx[..., 1:] * self(x, rate)[..., :-1]).sum(-1)]
    >>> Decay()([1.0, 0.0, 0.0], 0.5).eval().tolist()
    [1.0, 0.5, 0.25]
    """

    operation = "user"
    batching = Batching.BROADCAST
    __props__: tuple[str, ...] = ()

    signature: str = ""
    body: str | Path = ""
    header: str | Path = ""
    scratch: str = ""
    cuda_kernel: str | Path = ""
    cuda_grid: str | int = "problems"
    cuda_block: str | int = 256
    cuda_shared_bytes: str | int = 0

    function = "KernelOp"
    checked = False  # The rewrite po_checked sets it.
    float_type = "float64"  # T, if no input is a float.
    origins: ClassVar[dict[str, Origin | None]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.function = cls.__name__
        subclass.find_props(cls, KernelOp)
        subclass.find_texts(cls)

    def __init__(self, *values: Any, **named: Any) -> None:
        self.__dict__.update(subclass.bind_props(type(self), values, named))
        if type(self).__init__ is KernelOp.__init__:  # Another may have more to set.
            Definition(self).launch(self.float_type)  # So that a mistake shows here.

    def gradients(self, inputs: Variables, upstream: Any) -> Sequence[TensorVariable | None]:
        """Give each input's gradient, for every core problem. Override this.

        Parameters
        ----------
        inputs : list of TensorVariable
            They include their leading axes, so index them from the end, as in ``x[..., 0]``.
        upstream : TensorVariable, or a list of them if there are several outputs
            The gradient of the output.

        Returns
        -------
        list of TensorVariable or None
            One for each input, with None for an integer one. The base class sums each over the
            leading axes along which its input was broadcast.
        """
        raise NotImplementedError

    def graph(self, inputs: Variables) -> Any:
        """Build the same outputs from PyTensor's own Ops. Overriding this is optional.

        The "JAX" and "PYTORCH" modes run this graph in place of the body. If the class does not
        define `gradients`, they are derived from this graph.

        Parameters
        ----------
        inputs : list of TensorVariable
            They include their leading axes.

        Returns
        -------
        TensorVariable, or a list of them
        """
        raise NotImplementedError

    # The rest is private: it is how the package's bridges see the Op.

    def _identity(self) -> tuple[Any, ...]:
        return self.device, self.checked, self.float_type, *Definition(self).identity()

    def __str__(self) -> str:
        details = [f"{name}={getattr(self, name)!r}" for name in self.__props__]
        details += [self.device] * (self.device != "cpu") + ["checked"] * self.checked
        return f"{self.function}{{{', '.join(details)}}}" if details else self.function

    def integer_inputs(self) -> Uses:
        inputs = Definition(self).signature.inputs
        return {i: Integers.DATA for i, operand in enumerate(inputs) if operand.dtype}

    def _recipe(self, inputs: Variables) -> source.Recipe:
        floats = [x.dtype for x in inputs if x.dtype.startswith("float")]
        return Definition(self).recipe(floats[0] if floats else self.float_type, self.checked)

    def spec(self, inputs: Variables) -> CallSpec:
        recipe = self._recipe(inputs)
        options = options_of(recipe, self.signature, Definition(self).launch(recipe.dtype), inputs)
        return CallSpec(self.operation, self.function, pack(options), self.device)

    def runnable_spec(self, inputs: Variables) -> CallSpec:
        recipe, texts = self._recipe(inputs), Definition(self).texts()
        bodies.for_gpu[source.key_of(recipe)] = recipe, texts
        if self.device == "cpu":
            bodies.load_for_cpu(recipe, texts)
        return self.spec(inputs)

    def results(self, inputs: Variables) -> list[Result]:
        recipe = self._recipe(inputs)
        leading = max(0, *self.leading_ranks(inputs))
        return [
            Result(y.dtype or recipe.dtype, leading + len(y.axes)) for y in recipe.signature.outputs
        ]

    def leading_ranks(self, inputs: Variables) -> list[int]:
        declared = Definition(self).signature.inputs
        return [x.ndim - len(own.axes) for x, own in zip(inputs, declared, strict=True)]

    def make_node(self, *values: Any) -> Apply:
        declared = Definition(self).signature.inputs
        if len(values) != len(declared):
            raise TypeError(
                f"{self.function} takes {len(declared)} inputs, got {len(values)}. "
                f'The signature is "{self.signature}".'
            )
        inputs = operands.converted(Arguments(self.function), declared, values)
        has_float = any(own.dtype is None for own in declared)
        op = self if has_float else self.changed(float_type=operands.default_float_type())
        return NativeOp.make_node(op, *inputs)

    @wide_integers()
    def infer_shape(self, *args: Any) -> list[tuple[Any, ...]]:
        node, shapes = _compat.node_and_shapes(args)
        signature, ranks = Definition(self).signature, self.leading_ranks(node.inputs)
        leading: list[Any] = [1] * max(ranks)
        sizes: dict[str, Any] = {}
        for x, shape, own, rank in zip(node.inputs, shapes, signature.inputs, ranks, strict=True):
            for axis, size in zip(own.axes, shape[rank:], strict=True):
                sizes.setdefault(axis.text, size)
            for d in range(rank):
                if not x.type.broadcastable[d]:
                    leading[d - rank] = shape[d]
        return [(*leading, *(axis.evaluate(sizes) for axis in y.axes)) for y in signature.outputs]

    def joint_gradients(self, inputs: Variables, upstreams: Variables) -> Variables:
        if type(self).gradients is KernelOp.gradients:
            if type(self).graph is not KernelOp.graph:
                return self._gradients_of_graph(inputs, upstreams)
            given: Any = [None] * len(inputs)
        else:
            given = self.gradients(inputs, upstreams[0] if len(upstreams) == 1 else upstreams)
        given = list(given) if isinstance(given, list | tuple) else [given]
        declared, ranks = Definition(self).signature.inputs, self.leading_ranks(inputs)
        if len(given) > len(inputs) or any(not own.dtype for own in declared[len(given) :]):
            names = ", ".join(own.name for own in declared)
            raise ValueError(
                f"{self.function}.gradients must return one for each of {names}, got {len(given)}"
            )
        leading = sizes_of(upstreams[0])[: max(ranks)]
        gradients: list[Any] = []
        for i, (x, own, gradient) in enumerate(zip(inputs, declared, given, strict=False)):
            if own.dtype:
                gradients.append(None)
            elif gradient is None:
                reason = f"{self.function}.gradients gives none for {own.name}"
                gradients.append(grad_not_implemented(self, i, x, reason))
            else:
                name = f"{self.function}.gradients: that of {own.name}"
                gradient = pt.as_tensor_variable(gradient)
                gradients.append(operands.summed_back(name, gradient, x, ranks[i], leading))
        return gradients

    def make_c_thunk(
        self, node: Apply, storage_map: Any, compute_map: Any, no_recycling: Any
    ) -> Any:
        return c_thunk.make_c_thunk(node, storage_map, compute_map, no_recycling)

    def c_code_cache_version_apply(self, node: Apply) -> tuple[()]:
        return ()  # Not cached where a whole graph is one module: see _user/c_thunk.py.
