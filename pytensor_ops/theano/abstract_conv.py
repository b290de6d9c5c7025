"""In place of `theano.tensor.nnet.abstract_conv`: a convolution's two gradients, by themselves.

Lasagne builds its transposed and dilated convolutions from them. The classes here are called as
Theano's Ops were, and give the outputs of our own Ops.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops.ops._arguments import Arguments, Ints, promote
from pytensor_ops.ops._base import sizes_of
from pytensor_ops.ops._window import Padding
from pytensor_ops.ops.conv import Conv, ConvGradInput, ConvGradWeight
from pytensor_ops.theano._conv import Hint, conv_props

__all__ = [
    "AbstractConv2d",
    "AbstractConv2d_gradInputs",
    "AbstractConv2d_gradWeights",
    "AbstractConv3d",
    "AbstractConv3d_gradInputs",
    "AbstractConv3d_gradWeights",
    "conv2d_grad_wrt_inputs",
    "conv2d_grad_wrt_weights",
    "conv3d_grad_wrt_inputs",
    "conv3d_grad_wrt_weights",
    "get_conv_output_shape",
]


@dataclass
class _Convolution:
    """The arguments are those of `nnet.conv2d`. `imshp` and `kshp` are hints, and not needed."""

    rank: ClassVar[int]

    imshp: Hint = None
    kshp: Hint = None
    border_mode: Padding = "valid"
    subsample: Ints = 1
    filter_flip: bool = True
    filter_dilation: Ints = 1
    num_groups: int = 1

    @property
    def _args(self) -> Arguments:
        return Arguments(type(self).__name__)

    def _settings(self) -> dict[str, Any]:
        options = self.filter_flip, self.filter_dilation, self.num_groups, "direct"
        stride = "subsample", self.subsample
        return conv_props(self._args, self.rank, self.border_mode, stride, *options)

    def _operands(self, **named: TensorLike) -> list[TensorVariable]:
        layout = f"the last {self.rank} of them spatial"
        return promote(
            *(self._args.tensor(n, v, [self.rank + 2], layout) for n, v in named.items())
        )

    def _shape(self, first: Any, second: Any, spatial: Any) -> TensorVariable:
        if isinstance(spatial, Variable):
            spatial = pt.specify_shape(spatial, self.rank)
            spatial = [spatial[d] for d in range(self.rank)]
        sizes = [first, second, *self._args.per_axis("shape", spatial, self.rank)]
        return pt.stack([self._args.index_tensor("shape", n, [0], "in each entry") for n in sizes])


class _Forward(_Convolution):
    def __call__(self, img: TensorLike, kern: TensorLike) -> TensorVariable:
        return Conv(**self._settings())(*self._operands(img=img, kern=kern))


class _GradInputs(_Convolution):
    def __call__(self, kern: TensorLike, topgrad: TensorLike, shape: Any) -> TensorVariable:
        w, dy = self._operands(kern=kern, topgrad=topgrad)
        op = ConvGradInput(**self._settings())
        return op(dy, w, self._shape(sizes_of(dy)[0], sizes_of(w)[1] * op.groups, shape))


class _GradWeights(_Convolution):
    def __call__(self, img: TensorLike, topgrad: TensorLike, shape: Any) -> TensorVariable:
        x, dy = self._operands(img=img, topgrad=topgrad)
        op = ConvGradWeight(**self._settings())
        return op(x, dy, self._shape(sizes_of(dy)[1], sizes_of(x)[1] // op.groups, shape))


class AbstractConv2d(_Forward):
    """`op(img, kern)` is `nnet.conv2d`."""

    rank = 2


class AbstractConv3d(_Forward):
    """`op(img, kern)` is `nnet.conv3d`."""

    rank = 3


class AbstractConv2d_gradInputs(_GradInputs):
    """`op(kern, topgrad, shape)` is the gradient of images with this spatial shape.

    Examples
    --------
    >>> from pytensor_ops.theano.abstract_conv import AbstractConv2d_gradInputs
    >>> op = AbstractConv2d_gradInputs(subsample=(1, 2))
    >>> op([[[[1.0, 1.0]]]], [[[[1.0, 2.0]]]], (1, 4)).eval().tolist()
    [[[[1.0, 1.0, 2.0, 2.0]]]]
    """

    rank = 2


class AbstractConv3d_gradInputs(_GradInputs):
    """`op(kern, topgrad, shape)` is the gradient of volumes with this spatial shape."""

    rank = 3


class AbstractConv2d_gradWeights(_GradWeights):
    """`op(img, topgrad, shape)` is the gradient of filters with this height and width."""

    rank = 2


class AbstractConv3d_gradWeights(_GradWeights):
    """`op(img, topgrad, shape)` is the gradient of filters with this depth, height and width."""

    rank = 3


def conv2d_grad_wrt_inputs(
    output_grad: TensorLike,
    filters: TensorLike,
    input_shape: Any,
    filter_shape: Hint = None,
    *args: Any,
    **kwargs: Any,
) -> TensorVariable:
    """The images' gradient. Further arguments are the convolution's, from `border_mode` on."""
    op = AbstractConv2d_gradInputs(input_shape, filter_shape, *args, **kwargs)
    return op(filters, output_grad, input_shape[2:])


def conv3d_grad_wrt_inputs(
    output_grad: TensorLike,
    filters: TensorLike,
    input_shape: Any,
    filter_shape: Hint = None,
    *args: Any,
    **kwargs: Any,
) -> TensorVariable:
    """The volumes' gradient. Further arguments are the convolution's, from `border_mode` on."""
    op = AbstractConv3d_gradInputs(input_shape, filter_shape, *args, **kwargs)
    return op(filters, output_grad, input_shape[2:])


def conv2d_grad_wrt_weights(
    input: TensorLike,
    output_grad: TensorLike,
    filter_shape: Any,
    input_shape: Hint = None,
    *args: Any,
    **kwargs: Any,
) -> TensorVariable:
    """The filters' gradient. Further arguments are the convolution's, from `border_mode` on."""
    op = AbstractConv2d_gradWeights(input_shape, filter_shape, *args, **kwargs)
    return op(input, output_grad, filter_shape[2:])


def conv3d_grad_wrt_weights(
    input: TensorLike,
    output_grad: TensorLike,
    filter_shape: Any,
    input_shape: Hint = None,
    *args: Any,
    **kwargs: Any,
) -> TensorVariable:
    """The filters' gradient. Further arguments are the convolution's, from `border_mode` on."""
    op = AbstractConv3d_gradWeights(input_shape, filter_shape, *args, **kwargs)
    return op(input, output_grad, filter_shape[2:])


def get_conv_output_shape(
    image_shape: Sequence[Any],
    kernel_shape: Sequence[Any],
    border_mode: Padding,
    subsample: Sequence[int],
    filter_dilation: Ints | None = None,
) -> tuple[Any, ...]:
    """The shape of a convolution's result, with None for a size that depends on a None."""
    args, rank = Arguments("get_conv_output_shape"), len(image_shape) - 2
    stride, dilation = ("subsample", subsample), 1 if filter_dilation is None else filter_dilation
    op = Conv(**conv_props(args, rank, border_mode, stride, True, dilation, 1, "direct"))
    sizes = [
        None if n is None or k is None else op.output_size(d, n, k)
        for d, (n, k) in enumerate(zip(image_shape[2:], kernel_shape[-rank:], strict=True))
    ]
    return image_shape[0], kernel_shape[0], *sizes
