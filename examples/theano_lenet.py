"""LeNet on scikit-learn's 8x8 digits, written as it would have been for Theano.

Only the two lines that name pytensor_ops are new. To run it with nothing to compile:

    THEANO_FLAGS=mode=NATIVE python examples/theano_lenet.py

The digits are E. Alpaydin and C. Kaynak's, from the UCI repository.
"""

# ruff: noqa: E402
import pytensor_ops.theano

pytensor_ops.theano.install()

import sys

import numpy
import theano
import theano.tensor as T
from sklearn.datasets import load_digits
from theano.tensor import nnet
from theano.tensor.signal import pool

floatX = theano.config.floatX
rng = numpy.random.RandomState(1234)


def weights(shape: tuple[int, ...], fan_in: int) -> T.TensorVariable:
    bound = numpy.sqrt(3.0 / fan_in)
    return theano.shared(rng.uniform(-bound, bound, shape).astype(floatX), borrow=True)


class ConvPoolLayer:
    def __init__(self, input: T.TensorVariable, filter_shape: tuple[int, ...]) -> None:
        self.W = weights(filter_shape, numpy.prod(filter_shape[1:]))
        self.b = theano.shared(numpy.zeros(filter_shape[0], floatX), borrow=True)
        convolved = nnet.conv2d(input, self.W, filter_shape=filter_shape, border_mode="half")
        pooled = pool.pool_2d(convolved, ds=(2, 2), ignore_border=True)
        self.output = T.tanh(pooled + self.b.dimshuffle("x", 0, "x", "x"))
        self.params = [self.W, self.b]


class DenseLayer:
    def __init__(self, input: T.TensorVariable, n_in: int, n_out: int) -> None:
        self.W = weights((n_in, n_out), n_in)
        self.b = theano.shared(numpy.zeros(n_out, floatX), borrow=True)
        self.output = T.dot(input, self.W) + self.b
        self.params = [self.W, self.b]


def main(n_epochs: int = 20, batch_size: int = 50, learning_rate: float = 0.2) -> None:
    digits = load_digits()
    order = rng.permutation(len(digits.target))
    images = (digits.images[order, None] / 16).astype(floatX)
    labels = digits.target[order].astype("int32")
    n_train = 1400
    train_x, train_y = theano.shared(images[:n_train]), theano.shared(labels[:n_train])

    index, x, y = T.lscalar("index"), T.tensor4("x"), T.ivector("y")
    layer0 = ConvPoolLayer(x, (16, 1, 3, 3))
    layer1 = ConvPoolLayer(layer0.output, (32, 16, 3, 3))
    layer2 = DenseLayer(layer1.output.flatten(2), 32 * 2 * 2, 64)
    layer3 = DenseLayer(nnet.relu(layer2.output), 64, 10)
    p_y_given_x = nnet.softmax(layer3.output)
    cost = nnet.categorical_crossentropy(p_y_given_x, y).mean()

    params = layer0.params + layer1.params + layer2.params + layer3.params
    grads = theano.grad(cost, params)
    updates = [(p, p - learning_rate * g) for p, g in zip(params, grads, strict=True)]
    batch = slice(index * batch_size, (index + 1) * batch_size)
    givens = {x: train_x[batch], y: train_y[batch]}
    train = theano.function([index], cost, updates=updates, givens=givens)
    errors = theano.function([x, y], T.neq(T.argmax(p_y_given_x, axis=1), y).mean())

    for epoch in range(n_epochs):
        costs = [train(i) for i in range(n_train // batch_size)]
        error = errors(images[n_train:], labels[n_train:])
        print(f"epoch {epoch + 1}: cost {numpy.mean(costs):.3f}, test error {error:.1%}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
