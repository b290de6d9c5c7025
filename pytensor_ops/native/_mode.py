"""The "NATIVE" mode and its linker."""

from typing import Any

from pytensor.compile import mode as modes

from pytensor_ops import _compat
from pytensor_ops.ops._arguments import Arguments
from pytensor_ops.program._linker import ProgramLinker


class NativeLinker(ProgramLinker):
    po_name = "native"
    required_rewrites = ("minimum_compile", "po_native")
    incompatible_rewrites = (
        # The planner joins loops and reuses memory by itself, and much sooner than these would.
        *("cxx_only", "BlasOpt", "inplace", "elemwise_fusion", "add_mul_fusion"),
        "ShapeOpt",  # See rewrites/plain_arithmetic.py.
        "specialize_matmul_to_batched_dot",  # It copies a stack whose axes cannot be joined.
        # These transpose an array to index its first axis, and our kernels take any axis.
        *("local_replace_AdvancedSubtensor", "local_AdvancedIncSubtensor_to_AdvancedIncSubtensor1"),
    )

    def make_call(self, cells: list[list[Any]], storage_map: Any) -> Any:
        from pytensor_ops.native._call import Call  # Only now, to keep importing the package quick.

        return Call(self, cells, storage_map)


def mode(*, strict: bool = False) -> modes.Mode:
    """Make a mode that runs a whole function on our CPU threads, and compiles nothing.

    ``mode="NATIVE"`` is this mode with its default arguments. The first call with given shapes
    records the kernel calls, and later calls repeat them without Python. ``docs/native.md`` has
    more.

    Parameters
    ----------
    strict : bool
        If True, compiling an Op that has no kernel raises NotImplementedError. Otherwise such Ops
        run through their Python ``perform`` method, and one warning names them all.

    Returns
    -------
    pytensor.compile.Mode
        For `pytensor.function`, or for `pytensor.config.mode`, which does not accept the string
        "NATIVE".

    Examples
    --------
    >>> import pytensor, pytensor.tensor as pt, pytensor_ops as po
    >>> x = pt.vector()
    >>> total = pytensor.function([x], (x * x).sum(), mode=po.native.mode(strict=True))
    >>> float(total([3, 4]))
    25.0
    """
    linker = NativeLinker()
    linker.strict = Arguments("native.mode").flag("strict", strict)
    return linker.mode()


modes.register_mode("NATIVE", mode())
_compat.rewrite_inner_graphs_as_for_jax(NativeLinker)
