"""The tag "cuda_ops", which moves our Ops to the GPU."""

from pytensor.compile import optdb

from pytensor_ops.ops._base import NativeOp
from pytensor_ops.rewrites._every_op import changing_every_op


def _on_gpu(op: NativeOp) -> NativeOp:
    return op if op.device == "cuda" or not op.has_cuda else op.changed(device="cuda")


# After the rewrites that simplify, and before those that work in place or compile inner graphs.
optdb.register("po_cuda_ops", changing_every_op(_on_gpu), "cuda_ops", position=48.5)
