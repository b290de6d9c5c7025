"""The "CUDA" mode and its linker."""

from typing import Any, Literal

from pytensor.compile import mode as modes
from pytensor.tensor.type import DenseTensorType

from pytensor_ops import _compat
from pytensor_ops.cuda._foreign import AlsoOnDevice
from pytensor_ops.cuda._libraries import Choice
from pytensor_ops.ops._arguments import Arguments
from pytensor_ops.program._linker import ProgramLinker


class CudaLinker(ProgramLinker):
    po_name = "cuda"
    required_rewrites = ("minimum_compile", "cuda_ops", "po_repeated_sums")
    # No step writes to its inputs, apart from our optimisers, which the program sees to itself.
    incompatible_rewrites = ("cxx_only", "BlasOpt", "inplace", "local_careduce_fusion")

    device_outputs = False
    cudnn: Choice = "auto"
    cublas: Choice = "auto"
    device = 0
    precision = "full"
    replay = True

    def make_call(self, cells: list[list[Any]], storage_map: Any) -> Any:
        from pytensor_ops.cuda._call import Call  # Only now, to keep importing the package quick.

        return Call(self, cells, storage_map)

    def make_all(self, *args: Any, **kwargs: Any) -> Any:
        call, inputs, *rest = super().make_all(*args, **kwargs)
        for container in inputs:
            if isinstance(container.type, DenseTensorType):
                container.type = AlsoOnDevice(container.type)
        return call, inputs, *rest


def mode(
    *,
    strict: bool = False,
    device_outputs: bool = False,
    cudnn: Choice = "auto",
    cublas: Choice = "auto",
    device: int = 0,
    precision: Literal["full", "tf32"] = "full",
    replay: bool = True,
) -> modes.Mode:
    """Make a mode that runs a whole function on the GPU.

    ``mode="CUDA"`` is this mode with its default arguments. Compiling needs no GPU; the first call
    does. ``docs/cuda.md`` has more.

    Parameters
    ----------
    strict : bool
        If True, compiling an Op that has no GPU kernel raises NotImplementedError. Otherwise such
        Ops run on the CPU, and one warning names them all.
    device_outputs : bool
        Whether outputs stay on the GPU. They then have ``shape``, ``dtype`` and ``get()``, and
        other libraries can take them through DLPack or ``__cuda_array_interface__``.
    cudnn, cublas : "auto" or bool
        "auto" uses the library if it is installed and supports the case. Otherwise it runs our own
        kernels, and logs that once. True raises RuntimeError instead, and False always runs our own
        kernels.
    device : int
        The GPU's index in the list from `devices`.
    precision : {"full", "tf32"}
        "tf32" lets cuDNN and cuBLAS use tensor cores for float32. They then keep only 10 bits of
        each factor, so expect a relative error of about 1e-3. Our own kernels always have full
        precision.
    replay : bool
        Whether to capture a call as a CUDA graph, and launch that graph for later calls with the
        same shapes. See `why_not_replayed`.

    Returns
    -------
    pytensor.compile.Mode
        For `pytensor.function`, or for `pytensor.config.mode`, which does not accept the string
        "CUDA".

    Examples
    --------
    >>> import numpy as np, pytensor, pytensor.tensor as pt, pytensor_ops as po
    >>> x, w = pt.vector(), po.shared(np.ones(2))
    >>> step = pytensor.function([x], w.sum(), updates={w: w + x}, mode=po.cuda.mode(strict=True))
    >>> [float(step([1, 2])) for _ in range(2)]
    [2.0, 5.0]
    """
    args, linker = Arguments("cuda.mode"), CudaLinker()
    for name, choice in [("cudnn", cudnn), ("cublas", cublas)]:
        if not isinstance(choice, bool | str) or choice not in (True, False, "auto"):
            raise args.error(ValueError, name, "be 'auto', True or False", choice)
    if not isinstance(precision, str) or precision not in ("full", "tf32"):
        raise args.error(ValueError, "precision", "be 'full' or 'tf32'", precision)
    linker.precision, linker.replay = precision, args.flag("replay", replay)
    linker.strict = args.flag("strict", strict)
    linker.device_outputs = args.flag("device_outputs", device_outputs)
    linker.cudnn, linker.cublas, linker.device = (
        cudnn,
        cublas,
        args.integer("device", device, least=0),
    )
    return linker.mode()


def why_not_replayed(function: Any) -> str | None:
    """Say why a function's last call launched its kernels one by one, not as a CUDA graph.

    Parameters
    ----------
    function : pytensor Function
        One that was compiled in the "CUDA" mode.

    Returns
    -------
    str or None
        The reason, or None if the last call that succeeded launched a graph.

    Examples
    --------
    >>> import pytensor, pytensor.tensor as pt, pytensor_ops as po
    >>> x = pt.vector()
    >>> total = pytensor.function([x], x.sum(), mode="CUDA")
    >>> po.cuda.why_not_replayed(total)
    'a graph is captured after the second call with the same shapes'
    >>> [float(total([1, 2])) for _ in range(3)], po.cuda.why_not_replayed(total)
    ([3.0, 3.0, 3.0], None)
    """
    if not hasattr(getattr(function, "vm", None), "replays"):
        rule = 'be compiled in the "CUDA" mode'
        raise Arguments("cuda.why_not_replayed").error(TypeError, "function", rule, function)
    return function.vm.replays.reason


modes.register_mode("CUDA", mode())
_compat.rewrite_inner_graphs_as_for_jax(CudaLinker)
