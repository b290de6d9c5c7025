"""Theano's two random streams: `size` comes first, and each call of a function draws anew.

The numbers come from NumPy's `Generator`, so they differ from Theano's for the same seed. In every
method, `ndim` is the length of a symbolic `size` where that is not known.
"""

from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.scalar import upcast
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops.ops._arguments import Arguments, is_sequence
from pytensor_ops.theano.variables import set_default_update

__all__ = ["MRG_RandomStreams", "RandomStreams"]

# The share of a standard normal within 2 of its mean, and the deviation of that part.
_SHARE_WITHIN_2, _STD_WITHIN_2 = 0.9544997361036416, 0.8796256610342398


def _sizes(function: str, size: Any, ndim: int | None, *parameters: TensorLike) -> Any:
    """A list of scalars, or None. An entry of -1 takes the parameters' size on that axis."""
    args = Arguments(function)
    if size is None:
        return None
    if isinstance(size, Variable):
        size = args.index_tensor("size", size, [1], "as the first argument")
        size = size if ndim is None else pt.specify_shape(size, ndim)
        return [size[d] for d in range(pt.get_vector_length(size))]
    if not is_sequence(size):
        rule = "be a tuple or a vector of integers, and come first"
        raise args.error(TypeError, "size", rule, size)
    if ndim not in (None, len(size)):
        raise args.error(ValueError, "ndim", f"be the length of size, {len(size)}", ndim)
    sizes = []
    for d, n in enumerate(size, -len(size)):
        if isinstance(n, Variable):
            sizes.append(args.index_tensor("each entry of size", n, [0], "a scalar"))
        elif parameters and n == -1:
            sizes.append(pt.broadcast_arrays(*parameters)[0].shape[d])
        else:
            sizes.append(args.integer("each entry of size", n, least=0))
    return sizes


def _float_type(dtype: str | None, *parameters: TensorLike) -> str:
    types = [pt.as_tensor(parameter).dtype for parameter in parameters]
    return np.dtype(dtype).name if dtype else upcast(pytensor.config.floatX, *types)


def _derived(value: TensorVariable, draw: Any) -> TensorVariable:
    """A value that is computed from a draw offers its generator too."""
    value.rng, value.update = draw.rng, draw.update
    return value


class _Streams:
    """Each draw has a shared generator of its own, whose default update moves it on."""

    def __init__(self, seed: Any) -> None:
        self.default_instance_seed = seed
        self.state_updates: list[tuple[Any, Any]] = []
        self.seed()

    def seed(self, seed: Any = None) -> None:
        """Restart every draw, as if the stream had been made with this seed."""
        seed = self.default_instance_seed if seed is None else seed
        self._seeds = np.random.SeedSequence(seed)
        for state, _ in self.state_updates:
            state.set_value(self._next_generator(), borrow=True)

    def updates(self) -> list[tuple[Any, Any]]:
        """The pair (generator, next generator) of each draw so far."""
        return list(self.state_updates)

    def _next_generator(self) -> np.random.Generator:
        return np.random.default_rng(self._seeds.spawn(1)[0])

    def _draw(self, op: Any, size: Any, *parameters: Any, dtype: Any, **options: Any) -> Any:
        state = pytensor.shared(self._next_generator(), borrow=True)
        next_state, draw = op(*parameters, size=size, rng=state, return_next_rng=True, **options)
        draw = draw.astype(np.dtype(dtype).name)
        set_default_update(state, next_state)
        self.state_updates.append((state, next_state))
        draw.rng, draw.update = state, (state, next_state)
        return draw


class RandomStreams(_Streams):
    """In place of `theano.tensor.shared_randomstreams.RandomStreams`.

    A `size` of None is the shape of the parameters. A draw's `rng` is its shared generator.

    Parameters
    ----------
    seed : int, optional

    Examples
    --------
    >>> import pytensor
    >>> from pytensor_ops.theano.random import RandomStreams
    >>> draw = pytensor.function([], RandomStreams(1).normal((2, 3), avg=10))
    >>> draw().shape, bool((draw() != draw()).all())
    ((2, 3), True)
    """

    def __init__(self, seed: int | None = None) -> None:
        super().__init__(seed)

    def __getitem__(self, rng: Any) -> np.random.Generator:
        return rng.get_value(borrow=True)

    def __setitem__(self, rng: Any, value: np.random.Generator) -> None:
        rng.set_value(value, borrow=True)

    def uniform(
        self,
        size: Any = None,
        low: TensorLike = 0.0,
        high: TensorLike = 1.0,
        ndim: int | None = None,
        dtype: str | None = None,
    ) -> TensorVariable:
        """Floats from `low` to `high`."""
        size, dtype = _sizes("uniform", size, ndim, low, high), _float_type(dtype, low, high)
        return self._draw(pt.random.uniform, size, low, high, dtype=dtype)

    def normal(
        self,
        size: Any = None,
        avg: TensorLike = 0.0,
        std: TensorLike = 1.0,
        ndim: int | None = None,
        dtype: str | None = None,
    ) -> TensorVariable:
        """Normal floats, with mean `avg` and deviation `std`."""
        size, dtype = _sizes("normal", size, ndim, avg, std), _float_type(dtype, avg, std)
        return self._draw(pt.random.normal, size, avg, std, dtype=dtype)

    def binomial(
        self,
        size: Any = None,
        n: TensorLike = 1,
        p: TensorLike = 0.5,
        ndim: int | None = None,
        dtype: str = "int64",
        prob: TensorLike | None = None,
    ) -> TensorVariable:
        """The successes in `n` trials. `prob` is an older name for `p`."""
        p = p if prob is None else prob
        size = _sizes("binomial", size, ndim, n, p)
        return self._draw(pt.random.binomial, size, n, p, dtype=dtype)

    def random_integers(
        self,
        size: Any = None,
        low: TensorLike = 0,
        high: TensorLike = 1,
        ndim: int | None = None,
        dtype: str = "int64",
    ) -> TensorVariable:
        """Integers from `low` to `high`, with both included."""
        size, end = _sizes("random_integers", size, ndim, low, high), pt.cast(high, "int64") + 1
        return self._draw(pt.random.integers, size, low, end, dtype=dtype)

    def poisson(
        self, size: Any = None, lam: TensorLike = 1.0, ndim: int | None = None, dtype: str = "int64"
    ) -> TensorVariable:
        """Counts with mean `lam`."""
        return self._draw(pt.random.poisson, _sizes("poisson", size, ndim, lam), lam, dtype=dtype)

    def multinomial(
        self,
        size: Any = None,
        n: TensorLike = 1,
        pvals: TensorLike = (0.5, 0.5),
        ndim: int | None = None,
        dtype: str = "int64",
    ) -> TensorVariable:
        """How many of `n` trials fall in each class, along a last axis like that of `pvals`."""
        # The last class takes what is left. A float32 softmax may sum to a little over 1.
        p = pt.cast(pt.as_tensor(pvals), "float64")
        size = _sizes("multinomial", size, ndim, n, p[..., 0])
        p = p / pt.clip(p.sum(-1, keepdims=True), 1, 1 + 1e-4)
        return self._draw(pt.random.multinomial, size, n, p, dtype=dtype)

    def choice(
        self,
        size: Any = None,
        a: TensorLike = 2,
        replace: bool = True,
        p: TensorLike | None = None,
        ndim: int | None = None,
        dtype: str = "int64",
    ) -> TensorVariable:
        """Elements of the vector `a`, or of `arange(a)`, with the probabilities `p`."""
        size = _sizes("choice", size, ndim)
        if p is not None:
            p = pt.cast(pt.as_tensor(p), "float64")
            p = p / p.sum()
        return self._draw(pt.random.choice, size, a, dtype=dtype, replace=replace, p=p)

    def permutation(
        self, size: Any = None, n: TensorLike = 1, ndim: int | None = None, dtype: str = "int64"
    ) -> TensorVariable:
        """Permutations of `arange(n)`, along a last axis after those of `size`."""
        size = [*(_sizes("permutation", size, ndim) or ()), n]
        keys = self._draw(pt.random.uniform, size, 0.0, 1.0, dtype="float64")
        return _derived(pt.argsort(keys, axis=-1).astype(dtype), keys)

    def shuffle_row_elements(self, input: TensorLike) -> TensorVariable:
        """Shuffle along the last axis, in another way for each row."""
        x = pt.as_tensor(input)
        *rows, n = x.shape
        return pt.take_along_axis(x, self.permutation(rows, n), -1)


class MRG_RandomStreams(_Streams):
    """In place of `theano.sandbox.rng_mrg.MRG_RandomStreams`.

    The parameters broadcast against a draw of the given `size`. `nstreams` has no effect.

    Parameters
    ----------
    seed : int or sequence of int

    Examples
    --------
    >>> from pytensor_ops.theano.random import MRG_RandomStreams
    >>> MRG_RandomStreams(1).binomial((2,), p=[0.0, 1.0]).eval().tolist()
    [0, 1]
    """

    def __init__(self, seed: Any = 12345, use_cuda: bool | None = None) -> None:
        super().__init__(seed)

    def _standard(self, name: str, size: Any, ndim: int | None, dtype: str) -> TensorVariable:
        if size is None:
            raise Arguments(name).error(TypeError, "size", "be given, as in p.shape", size)
        return self._draw(getattr(pt.random, name), _sizes(name, size, ndim), 0.0, 1.0, dtype=dtype)

    def uniform(
        self,
        size: Any,
        low: TensorLike = 0.0,
        high: TensorLike = 1.0,
        ndim: int | None = None,
        dtype: str | None = None,
        nstreams: int | None = None,
    ) -> TensorVariable:
        """Floats from `low` to `high`. By default never 0 or 1, so the logarithms are finite."""
        dtype = _float_type(dtype, low, high)
        limits, draw = np.finfo(dtype), self._standard("uniform", size, ndim, dtype)
        inside = pt.clip(draw, *np.array([limits.tiny, 1 - limits.epsneg], dtype))
        low, high = pt.cast(low, dtype), pt.cast(high, dtype)
        return _derived(low + (high - low) * inside, draw)

    def normal(
        self,
        size: Any,
        avg: TensorLike = 0.0,
        std: TensorLike = 1.0,
        ndim: int | None = None,
        dtype: str | None = None,
        nstreams: int | None = None,
        truncate: bool = False,
    ) -> TensorVariable:
        """`avg + std * z` for a standard normal z, which `truncate` keeps from -2 to 2."""
        dtype = _float_type(dtype, avg, std)
        if truncate:
            draw = self.uniform(size, -_SHARE_WITHIN_2, _SHARE_WITHIN_2, ndim, dtype)
            z = np.sqrt(np.array(2, dtype)) * pt.erfinv(draw)
        else:
            z = draw = self._standard("normal", size, ndim, dtype)
        return _derived(pt.cast(avg, dtype) + pt.cast(std, dtype) * z, draw)

    def truncated_normal(
        self,
        size: Any,
        avg: TensorLike = 0.0,
        std: TensorLike = 1.0,
        ndim: int | None = None,
        dtype: str | None = None,
        nstreams: int | None = None,
    ) -> TensorVariable:
        """A truncated `normal`, widened so that its deviation is `std`."""
        dtype = _float_type(dtype, avg, std)
        return self.normal(
            size, avg, pt.cast(std, dtype) / _STD_WITHIN_2, ndim, dtype, truncate=True
        )

    def binomial(
        self,
        size: Any = None,
        n: int = 1,
        p: TensorLike = 0.5,
        ndim: int | None = None,
        dtype: str = "int64",
        nstreams: int | None = None,
    ) -> TensorVariable:
        """1 with probability `p`, and else 0."""
        if isinstance(n, Variable) or n != 1:
            raise NotImplementedError(f"binomial: n must be 1, got {n}. RandomStreams takes any n.")
        draw = self.uniform(size, ndim=ndim)
        return _derived((draw < p).astype(np.dtype(dtype).name), draw)

    def multinomial(
        self,
        size: None = None,
        n: TensorLike = 1,
        pvals: Any = None,
        ndim: None = None,
        dtype: str = "int64",
        nstreams: int | None = None,
    ) -> TensorVariable:
        """How many of `n` trials fall in each class, for each row of the matrix `pvals`."""
        args = Arguments("multinomial")
        if size is not None or ndim is not None:
            raise args.error(ValueError, "size and ndim", "be None, as pvals sets them", size)
        p = args.tensor("pvals", pvals, [2], "(rows, classes)")
        draw = self.uniform((n, p.shape[0]), dtype=_float_type(None, p))
        ends = p.cumsum(1)
        chosen = (ends[:, :-1] < (draw * ends[:, -1])[..., None]).sum(-1)
        counts = pt.eq(chosen[..., None], pt.arange(p.shape[1])).sum(0)
        return _derived(counts.astype(np.dtype(dtype).name), draw)

    def choice(
        self,
        size: TensorLike = 1,
        a: None = None,
        replace: bool = True,
        p: Any = None,
        ndim: None = None,
        dtype: str = "int64",
        nstreams: int | None = None,
    ) -> TensorVariable:
        """`size` different classes for each row of the matrix `p`. It needs `replace=False`."""
        if replace or a is not None:
            raise NotImplementedError(
                "choice: this stream needs replace=False and a=None. RandomStreams takes the rest."
            )
        p = Arguments("choice").tensor("p", p, [2], "(rows, classes)")
        # The classes with the least exponential waiting times are a sample without replacement.
        draw = self.uniform(p.shape)
        order = pt.argsort(p / pt.log(draw), axis=1)
        return _derived(pt.specify_shape(order[:, :size], (None, size)).astype(dtype), draw)
