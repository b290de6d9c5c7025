"""Reads what a user's subclass of KernelOp says, and explains any mistake in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pytensor_ops.ops._arguments import Arguments
from pytensor_ops.ops._user import signature as signatures
from pytensor_ops.ops._user.formula import Formula, parse_formulas
from pytensor_ops.ops._user.origins import Texts
from pytensor_ops.ops._user.source import Recipe, declarations

CODE = "header", "body", "cuda_kernel"
_LAUNCH = {"cuda_grid": 3, "cuda_block": 3, "cuda_shared_bytes": 1}  # The most numbers in each.
ATTRIBUTES = "signature", "scratch", *CODE, *_LAUNCH


def plain(value: Any) -> Any:
    """A prop as Python's numbers and tuples, which can be hashed."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    return tuple(map(plain, value)) if isinstance(value, list | tuple) else value


def _props_of(op: Any) -> dict[str, Any]:
    for name in op.__props__:
        if not hasattr(op, name):
            raise TypeError(f"{op.function}: the prop '{name}' needs a value")
        if isinstance(getattr(op, name), Variable):
            raise TypeError(
                f"{op.function}: the prop '{name}' must be a constant. "
                "For a tensor, add an input to the signature."
            )
    return {name: plain(getattr(op, name)) for name in op.__props__}


class Definition:
    """An Op's attributes as they are now. They may be properties, which depend on its props."""

    def __init__(self, op: Any) -> None:
        self.op, self.props = op, _props_of(op)
        for name in ("signature", "body"):
            if not getattr(op, name):
                raise TypeError(f"{op.function} must set `{name}`: see help(pytensor_ops.KernelOp)")
        for name in ("signature", "scratch", *CODE):
            if not isinstance(getattr(op, name), str):
                raise Arguments(op.function).error(TypeError, name, "be a text", getattr(op, name))
        self._constants = {name: value for name, value in self.props.items() if type(value) is int}
        with self._reading("signature", "scratch"):
            constants = tuple(self._constants.items())
            self.signature = signatures.parse(op.signature, op.scratch, constants)
            names = [*(array.name for array in self.signature.arrays), *self.signature.free]
            signatures.check_names(names + [name for name in self.props if name not in ATTRIBUTES])

    @contextmanager
    def _reading(self, *attributes: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            lines = [f"{self.op.function}: {error}."]
            for name in (name for name in attributes if getattr(self.op, name) != ""):
                origin = self.op.origins.get(name)
                place = f"{origin[0]}:{origin[1]}: " if origin else ""
                lines.append(f"    {place}{name} = {getattr(self.op, name)!r}")
            raise ValueError("\n".join(lines)) from None

    def identity(self) -> tuple[Any, ...]:
        # The types too, since 1 and 1.0 are equal in Python but not in the body.
        props = tuple(self.props.values())
        return props, declarations(self.props), *(getattr(self.op, name) for name in ATTRIBUTES)

    def recipe(self, dtype: str, checked: bool) -> Recipe:
        code = self.op.header, self.op.body, self.op.cuda_kernel
        return Recipe(self.signature, *code, declarations(self.props), dtype, checked)

    def texts(self) -> Texts:
        parts = {name: getattr(self.op, name) for name in CODE}
        return Texts(self.op.function, parts, self.op.origins)

    def launch(self, dtype: str) -> list[Formula]:
        """The grid, the block and the shared bytes of the user's own kernel, if there is one."""
        formulas = []
        for name, count in _LAUNCH.items() if self.op.cuda_kernel else ():
            with self._reading(name):
                formulas += self._launch_numbers(name, count, np.dtype(dtype).itemsize)
        return formulas

    def _launch_numbers(self, name: str, count: int, itemsize: int) -> list[Formula]:
        value = getattr(self.op, name)
        text = ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)
        formulas = parse_formulas(text, self._constants | {"itemsize": itemsize})
        if not 1 <= len(formulas) <= count:
            raise ValueError(f"{name} must be {'one number' if count == 1 else '1 to 3 numbers'}")
        used = {used for formula in formulas for used in formula.names}
        if unknown := used - {"problems", *self.signature.free}:
            choices = "a size, an integer prop, problems or itemsize"
            raise ValueError(f"'{min(unknown)}' is not {choices}")
        return formulas + [Formula("1", (1,))] * (count - len(formulas))
