"""The matrix product that a rewrite puts in place of PyTensor's, on the CPU."""

from pytensor.tensor import TensorVariable

from pytensor_ops.ops._base import NativeOp, SymbolicShape, Variables


class MatMul(NativeOp):
    """a, b -> a @ b"""

    kernel = "matmul"
    per_sample = ()
    has_cuda = False

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return [(shapes[0][0], shapes[1][1])]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        return [self(upstream, inputs[1].T), self(inputs[0].T, upstream)]
