"""What convolution and pooling share: the options of a sliding window."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pytensor_ops.ops._arguments import Arguments, Ints, is_sequence
from pytensor_ops.ops._base import NativeOp, SymbolicShape, with_props
from pytensor_ops.ops._folding import folded

Padding = str | int | Sequence[Ints]
Function = TypeVar("Function", bound=Callable[..., Any])

NAMED_PADDINGS = "valid", "same", "full"
_SPATIAL_NAMES = {1: "length", 2: "height, width", 3: "depth, height, width"}


@with_props
class WindowOp(NativeOp):
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding_mode: str  # One of kPaddingNames in common_src/window.h, by the time the Op is applied.
    # (before, after) per axis, added to what "full" or "half" pads. A transposed convolution's
    # output_padding is taken off `after`, which may then be negative.
    padding: tuple[tuple[int, int], ...]
    channels_last: bool

    @property
    def rank(self) -> int:
        return len(self.stride)

    def options(self) -> dict[str, Any]:
        options = super().options()
        before, after = zip(*options.pop("padding"), strict=True)
        return options | {"pad_before": before, "pad_after": after}

    def split_shape(self, shape: SymbolicShape) -> tuple[Any, Any, SymbolicShape]:
        """The batch size, the channels and the spatial sizes."""
        if self.channels_last:
            return shape[0], shape[-1], shape[1:-1]
        return shape[0], shape[1], shape[2:]

    def join_shape(self, batch: Any, channels: Any, sizes: SymbolicShape) -> SymbolicShape:
        return (batch, *sizes, channels) if self.channels_last else (batch, channels, *sizes)

    def span_and_padding(self, axis: int, kernel: Any) -> tuple[Any, Any, Any]:
        """In any mode but "same"."""
        span = self.dilation[axis] * (kernel - 1) + 1
        before, after = self.padding[axis]
        if self.padding_mode == "causal":
            return span, before + span - 1, after
        more = {"full": span - 1, "half": span // 2}.get(self.padding_mode, 0)
        return span, before + more, after + more

    def padding_at(self, axis: int, size: int, out: int, kernel: int) -> tuple[int, int]:
        """Before and after, once the sizes are known."""
        span, before, after = self.span_and_padding(axis, kernel)
        if self.padding_mode != "same":
            return before, after
        total = max(0, (out - 1) * self.stride[axis] + span - size)
        return total // 2, total - total // 2

    def output_size(self, axis: int, size: Any, kernel: Any, ceil_mode: bool = False) -> Any:
        stride = self.stride[axis]
        if self.padding_mode == "same":
            return (size + (stride - 1)) // stride
        span, before, after = self.span_and_padding(axis, kernel)
        beyond = before + after - span
        if ceil_mode:
            beyond = min(beyond + stride - 1, before - 1)
        outputs = (size + beyond) // stride + 1
        if self.padding_mode == "lenient" and (1 + beyond) // stride + 1 < ceil_mode:
            return pt.maximum(outputs, int(ceil_mode))  # The window may be larger than x.
        return outputs

    def input_size(self, axis: int, size: Any, kernel: Any) -> Any:
        if self.padding_mode == "same":
            return size * self.stride[axis]
        span, before, after = self.span_and_padding(axis, kernel)
        return (size - 1) * self.stride[axis] + (span - before - after)


def for_rank(rank: int, **sections: str) -> Callable[[Function], Function]:
    """Publish a nested function as `<its name><rank>d`, filling in its docstring."""

    def publish(function: Function) -> Function:
        function.__name__ = function.__qualname__ = f"{function.__name__}{rank}d"
        # For examples: in 2-D, {each[5]} becomes "5, 5".
        each = [", ".join([str(size)] * rank) for size in range(11)]
        words = {"rank": rank, "spatial": _SPATIAL_NAMES[rank], "each": each}
        # Python 3.13 strips a docstring's indentation itself; with -OO there is none.
        doc = inspect.cleandoc(function.__doc__ or "")
        filled = {name: text.format(**words) for name, text in sections.items()}
        function.__doc__ = doc.format(**words, **filled)
        return function

    return publish


def window_data(args: Arguments, x: Any, rank: int, channels_last: bool) -> TensorVariable:
    spatial = _SPATIAL_NAMES[rank]
    layout = f"(batch, {spatial}, channels)" if channels_last else f"(batch, channels, {spatial})"
    return args.tensor("x", x, [rank + 2], layout)


def padding_pairs(args: Arguments, padding: Any, rank: int) -> tuple[tuple[int, ...], ...]:
    """(before, after) for each axis, from any numeric spelling."""
    pairs, padding = [], folded(padding)
    if (
        rank == 1
        and is_sequence(padding)
        and len(padding) == 2
        and not any(map(is_sequence, padding))
    ):
        pair = ", ".join(str(folded(side)) for side in padding)
        rule = f"have one entry per spatial axis (1), so write (({pair}),) for (before, after)"
        raise args.error(ValueError, "padding", rule, padding)
    for entry in map(folded, args.per_axis("padding", padding, rank)):
        if is_sequence(entry) and len(entry) != 2:
            raise args.error(
                ValueError, "padding", "be an int or (before, after) per axis", padding
            )
        pairs.append(args.integers("padding", entry, 2, least=0))
    return tuple(pairs)


def window_props(
    args: Arguments,
    rank: int,
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    channels_last: bool,
    names: tuple[str, ...] = NAMED_PADDINGS,
) -> dict[str, Any]:
    """The props of a WindowOp, from a user's arguments."""
    mode = "explicit"
    if isinstance(padding, str):
        if padding.lower() not in names:
            rule = f"be {', '.join(map(repr, names))} or sizes"
            raise args.error(ValueError, "padding", rule, padding)
        mode, padding = "explicit" if padding.lower() == "valid" else padding.lower(), 0
    pairs = padding_pairs(args, padding, rank)
    return {
        "function": args.function,
        "stride": args.integers("stride", stride, rank, least=1),
        "dilation": args.integers("dilation", dilation, rank, least=1),
        "padding_mode": mode,
        "padding": pairs,
        "channels_last": args.flag("channels_last", channels_last),
    }
