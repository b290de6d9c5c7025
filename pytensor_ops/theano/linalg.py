"""What `theano.tensor.nlinalg` had and `pytensor.tensor.linalg` lacks, or reads differently."""

from typing import Any

import pytensor.tensor as pt
from pytensor.tensor import TensorLike

from pytensor_ops.ops._arguments import Arguments

__all__ = ["alloc_diag", "diag", "eigh", "extract_diag", "qr", "trace"]

alloc_diag, diag, extract_diag, trace = pt.diag, pt.diag, pt.diagonal, pt.trace


def eigh(a: TensorLike, UPLO: str = "L") -> Any:
    """As NumPy's. PyTensor's second argument is another matrix."""
    return pt.linalg.eigh(a, lower=Arguments("eigh").choice("UPLO", UPLO, ("L", "U")) == "L")


def qr(a: TensorLike, mode: str = "reduced") -> Any:
    """As NumPy's. PyTensor's follows SciPy, whose default gives a square Q."""
    mode = Arguments("qr").choice("mode", mode, ("reduced", "complete", "r"))
    q, r = pt.linalg.qr(a, mode="full" if mode == "complete" else "economic")
    return r if mode == "r" else (q, r)
