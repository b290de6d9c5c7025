"""Absurd calls under a memory cap, in a process of their own: `python -m tests.support.limits`.

Prints each one's outcome, and the processor's seconds that it took.
"""

import json
import resource
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytensor

import pytensor_ops as po
from tests.support.backends import QUICK, symbols

HUGE = 2**40
X, W, AT = np.ones((2, 3, 5, 4)), np.ones((3, 3, 2, 2)), np.ones((2, 2))


def spread(*shape):
    """An input that takes no memory."""
    return np.broadcast_to(1.0, shape)


def absurd_calls():
    for size in (HUGE, 2**31, 2**50, 2**63):
        calls = {
            "patch": (partial(po.attention_crop, patch_shape=size), X, AT, AT),
            "one long patch": (partial(po.attention_crop, patch_shape=(1, size)), X, AT, AT),
            "padding": (partial(po.conv2d, padding=size), X, W),
            "padding on one axis": (partial(po.conv2d, padding=(0, size)), X, W),
            "dilation": (partial(po.conv2d, dilation=size), X, W),
            "full dilation": (partial(po.conv2d, dilation=size, padding="full"), X, W),
            "groups": (partial(po.conv2d, groups=size), X, W),
            "transposed stride": (partial(po.conv_transpose2d, stride=size), X, W),
            "transposed padding": (partial(po.conv_transpose2d, padding=size), X, W),
            "window": (partial(po.max_pool2d, kernel_size=size), X),
            "padded window": (
                partial(po.max_pool2d, kernel_size=size, stride=1, padding="full"),
                X,
            ),
            "averaged window": (
                partial(po.avg_pool2d, kernel_size=size, stride=1, padding="full"),
                X,
            ),
            "columns": (partial(po.im2col, kernel_size=size, padding="same"), X),
            "padded columns": (partial(po.im2col, kernel_size=2, padding=size), X),
            "image": (
                partial(po.col2im, output_size=size, kernel_size=1, stride=size),
                X[:, :, 0, :1],
            ),
            "old window": (
                partial(po.theano.pool_2d, ws=size, stride=1, pad=size - 1, ignore_border=True),
                X,
            ),
            "old padding": (partial(po.theano.conv2d, border_mode=size), X, W),
        }
        yield from ((f"{name} of {size}", *call) for name, call in calls.items())
    wide = spread(1, 1, 2**29, 2**29)
    yield "a huge filter", partial(po.conv2d, padding="same"), X[:1, :1], wide
    yield "huge channels", po.conv2d, spread(1, HUGE, 2, 2), spread(1, HUGE, 2, 2)
    yield "a huge window", partial(po.max_pool2d, kernel_size=2**29), wide
    yield "a huge average", partial(po.avg_pool2d, kernel_size=2**29), wide
    yield "a huge row", po.sparse_softmax_cross_entropy, spread(1, HUGE), np.zeros(1, int)
    for function in (po.lrn, po.relu, po.softmax):
        yield f"a huge input of {function.__name__}", function, wide
    yield "huge frames", po.horn_schunck, wide, wide


def outcome(build, *values):
    start = time.process_time()
    try:
        inputs = symbols(values)
        pytensor.function(inputs, build(*inputs), mode=QUICK)(*values)
        message = "no error"
    except (MemoryError, ValueError) as error:
        message = str(error).splitlines()[0]
    return message, time.process_time() - start


if __name__ == "__main__":
    outcome(po.lrn, np.ones((99, 99, 99)))  # Starts the threads, whose stacks count too.
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**30,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    for name, *call in absurd_calls():
        print(json.dumps([name, *outcome(*call)]), flush=True)
