"""Seeded random graphs that hold our rewrites' patterns, and near misses of them."""

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import disconnected_grad
from pytensor.tensor.signal import convolve1d, convolve2d

import pytensor_ops as po


class Draw:
    """Random choices, and the inputs made so far with their values."""

    def __init__(self, seed):
        self.rng, self.inputs = np.random.default_rng(seed), {}

    def among(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def size(self, least=1, most=4):
        return int(self.rng.integers(least, most + 1))

    def of(self, value):
        """Each size is static or not, except that only a static 1 may broadcast."""
        shape = [n if n == 1 else self.among(n, None) for n in value.shape]
        self.inputs[variable := pt.tensor(dtype=value.dtype.name, shape=shape)] = value
        return variable

    def tensor(self, *shape):
        return self.of(self.rng.standard_normal(shape))

    def shape_of(self, x):
        function = pytensor.function(list(self.inputs), x, on_unused_input="ignore")
        return function(*self.inputs.values()).shape

    def like(self, x):
        """A new input that broadcasts against x."""
        pairs = zip(self.shape_of(x), x.type.broadcastable, strict=True)
        # An axis of size 1 that is not static may only meet another of size 1.
        return self.tensor(*(self.among(n, n, 3 if static else 1) for n, static in pairs))

    def moved(self, x):
        """Some of x's elements, in other places."""
        if not x.ndim:
            return x[None]
        axis, last = self.size(0, x.ndim - 1), (slice(None),) * (x.ndim - 1)
        return self.among(
            lambda: x.transpose(self.rng.permutation(x.ndim).tolist()),
            lambda: pt.expand_dims(x, axis),
            lambda: x.reshape(x.shape[::-1], ndim=x.ndim),
            lambda: x.reshape((-1, x.shape[-1])),
            lambda: x.ravel(),
            lambda: x[::-1],
            lambda: x[(*last, slice(1))],
            lambda: x[(*last, -1)],
            lambda: x.take([0, -1, 0], axis),
            lambda: x[(np.array([0, -1]),) * x.ndim],
        )()


def softmaxes(draw):
    x = draw.tensor(*(draw.size() for _ in range(draw.size(1, 3))))
    p = po.softmax(x, draw.size(0, x.ndim - 1))

    def term():
        q = draw.among(p, p, p, po.softmax(2 * x))
        for _ in range(draw.size(0, 3)):
            q = draw.moved(q)
        # The later ones hold a division that is not the logarithm's gradient.
        y = draw.among(
            *[lambda: pt.log(q)] * 4,
            lambda: q * pt.log(q),
            lambda: pt.log(q + 0.5),
            lambda: q * (1 / q).astype("int64"),
            lambda: q * disconnected_grad(1 / q.ravel()[0]),
            lambda: p * disconnected_grad(pt.second(p, 1 / q.ravel()[0])),
            lambda: p * disconnected_grad((1 / p).sum(0, keepdims=True)),
            lambda: (
                p
                * disconnected_grad(pt.zeros_like(p[0][None])[..., 0].set(1 / p[0][None][..., -1]))
            ),
        )()
        for _ in range(draw.size(0, 2)):
            y = draw.among(
                draw.moved,
                lambda y: y * draw.like(y),
                lambda y: pt.switch(draw.like(y) > 0, y, -y / 3),
                lambda y: y.mean(-1) if y.ndim else y,
            )(y)
        return pt.tanh(y / 8).sum()

    return pt.add(*(term() for _ in range(draw.size(1, 3))))


def layers(draw):
    last, channels = draw.among(False, True), draw.size(1, 3)
    x = draw.tensor(2, 9, channels) if last else draw.tensor(2, channels, 9)
    for _ in range(draw.size(1, 2)):
        before, channels = channels, draw.size(1, 3)
        w = draw.tensor(2, before, channels) if last else draw.tensor(channels, before, 2)
        bias = draw.among(None, None, draw.tensor(channels))
        y = x = po.conv1d(x, w, bias, padding=1, channels_last=last)
        per_channel = draw.tensor(channels) if last else draw.tensor(channels, 1)
        x = draw.among(x, x + per_channel, per_channel + x, x + draw.tensor(1, 1, 1))
        x = draw.among(po.relu, po.relu, lambda x: po.relu6(4 * x), po.relu6, pt.tanh)(x)
        x = draw.among(x, x, x, x + y, x + disconnected_grad(po.max_pool1d(x, 1)))
        if draw.among(True, True, False):
            x = po.max_pool1d(x, 2, stride=draw.size(1, 2), channels_last=last)
    return x


def losses(draw):
    shape = [draw.size(2) for _ in range(draw.size(1, 3))]
    logits, axis = draw.tensor(*shape), draw.size(0, len(shape) - 1)

    def loss():
        labels = draw.of(draw.rng.integers(shape[axis], size=shape[:axis] + shape[axis + 1 :]))
        return po.sparse_softmax_cross_entropy(logits, labels, axis=axis)

    first = loss()
    return draw.among(first, first * loss(), first + loss(), first * draw.like(first))


def signals(draw):
    rank = draw.size(1, 2)
    leading = [draw.among((2, 2), (3, 1), (1, 2), (1, 1)) for _ in range(draw.size(0, 3))]
    cores = [[draw.size(4, 7) for _ in range(rank)], [draw.size(1, 4) for _ in range(rank)]]
    cores = cores[:: draw.among(1, -1)]
    a, b = (draw.tensor(*(pair[i] for pair in leading), *cores[i]) for i in (0, 1))
    y = (convolve1d, convolve2d)[rank - 1](a, b, draw.among("full", "valid", "valid"))
    y = draw.among(y, y, y.transpose(draw.rng.permutation(y.ndim).tolist()))
    total = y.sum([d for d in range(y.ndim) if draw.among(False, True)])
    return draw.among(total, total, total + y.mean())


def products(draw):
    rows, steps, columns = (draw.size(1, 5) for _ in range(3))
    batches = draw.among([(), ()], [(), ()], [(2,), (2,)], [(3, 1), (2,)], [(2,), ()])
    a, b = draw.tensor(*batches[0], rows, steps), draw.tensor(*batches[1], steps, columns)

    def product(a, b):
        forms = [
            lambda: a @ b,
            lambda: (b.mT @ a.mT).mT,
            lambda: 0.5 * (a @ b) - a.sum(-1, keepdims=True),
        ]
        forms += [lambda: a @ b[(0,) * (b.ndim - 2)][:, 0]]
        return draw.among(*forms)()

    def in_op_from_graph(a, b):
        inner = [a.type(), b.type()]
        return OpFromGraph(inner, [product(*inner)], inline=False)(a, b)

    def in_scan(a, b):
        return pytensor.scan(product, pt.stack([a, -a]), non_sequences=b, return_updates=False)

    return po.softmax(draw.among(product, product, in_op_from_graph, in_scan)(a, b))


# With the rewrites that each must set off.
GENERATORS = {
    softmaxes: ["po_log_softmax", "po_log_softmax_gradient"],
    layers: [
        "po_fold_bias",
        "po_fold_activation",
        "po_rectify_before_unpooling",
        "po_fuse_relu",
        "po_drop_unused_outputs",
        "po_in_place",
    ],
    losses: ["po_fuse_loss"],
    signals: ["po_convolve", "po_sum_in_convolve"],
    products: ["po_matmul"],
}
