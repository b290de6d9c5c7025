"""The tag "po_checked", which gives every KernelOp its checked build."""

from pytensor.compile import optdb

from pytensor_ops.ops._base import NativeOp
from pytensor_ops.ops.kernel_op import KernelOp
from pytensor_ops.rewrites._every_op import changing_every_op


def _checked(op: NativeOp) -> NativeOp:
    return op.changed(checked=True) if isinstance(op, KernelOp) and not op.checked else op


# First of all, since folding a constant runs the body too.
optdb.register("po_checked_builds", changing_every_op(_checked), "po_checked", position=-2)
