"""Ops as a user would write them, which between them use all that KernelOp offers."""

import numpy as np
import pytensor.tensor as pt

import pytensor_ops as po


class Decay(po.KernelOp):
    signature = "x(n), rate() -> y(n)"
    body = """
        T carry = 0;
        for (int64_t i = 0; i < n; ++i) y(i) = carry = x(i) + rate() * carry;
    """

    def gradients(self, inputs, upstream):
        x, rate = inputs
        dx = self(upstream[..., ::-1], rate)[..., ::-1]
        return [dx, (dx[..., 1:] * self(x, rate)[..., :-1]).sum(-1)]


def decay(x, rate):
    """The reference, for a rate that has x's leading axes."""
    lag = np.subtract.outer(*[np.arange(x.shape[-1])] * 2).clip(-1)
    rate = np.asarray(rate, float)[..., None, None]
    weights, slopes = (lag >= 0) * rate ** lag.clip(0), lag.clip(0) * rate ** (lag - 1).clip(0)
    return np.einsum("...ij,...j->...i", weights, x), lambda dy: [
        np.einsum("...ij,...i->...j", weights, dy),
        np.einsum("...ij,...i,...j->...", slopes, dy, x),
    ]


class Norm(po.KernelOp):
    """It has a prop and a header, and its gradient comes from its graph."""

    floor: float = 0.5
    signature = "x(n) -> y()"
    header = "T squared(T value) { return value * value; }"
    body = """
        T total = floor;
        for (int64_t i = 0; i < n; ++i) total += squared(x(i));
        y() = sqrt(total);
    """

    def graph(self, inputs):
        [x] = inputs
        return pt.sqrt((x * x).sum(-1) + np.array(self.floor, x.dtype))


def norm(x, floor=0.5):
    y = np.sqrt((x.astype(float) ** 2).sum(-1) + floor)
    return y, lambda dy: [(dy / y)[..., None] * x]


class BlockNorm(Norm):
    """A whole block for each core problem, with shared memory of a size that the launch gives."""

    threads: int = 64
    cuda_block = "threads"
    cuda_shared_bytes = "threads * itemsize"
    cuda_kernel = """
        __global__ void kernel(Operands all) {
          const Problem p = all[blockIdx.x];
          T* const partial = dynamic_shared<T>();
          partial[threadIdx.x] = 0;
          for (int64_t i = threadIdx.x; i < p.n; i += blockDim.x) {
            partial[threadIdx.x] += squared(p.x(i));
          }
          __syncthreads();
          if (threadIdx.x != 0) return;
          T total = p.floor;
          for (unsigned t = 0; t < blockDim.x; ++t) total += partial[t];
          p.y() = sqrt(total);
        }
    """


class Take(po.KernelOp):
    signature = "x(n), int64 at(k) -> y(k)"
    body = """
        for (int64_t i = 0; i < k; ++i) {
          require(0 <= at(i) && at(i) < n, "an index is outside x");
          y(i) = x(at(i));
        }
    """

    def gradients(self, inputs, upstream):
        x, at = inputs
        return [(pt.eq(at[..., None], pt.arange(x.shape[-1])) * upstream[..., None]).sum(-2), None]


class Largest(po.KernelOp):
    """Outputs of two types, a size that a prop gives, and scratch."""

    k: int
    signature = "x(n) -> values(k), int64 places(k)"
    scratch = "bool taken(n)"
    body = """
        require(k <= n, "k must be at most the length of x");
        for (int64_t i = 0; i < n; ++i) taken(i) = false;
        for (int64_t j = 0; j < k; ++j) {
          int64_t best = -1;
          for (int64_t i = 0; i < n; ++i) {
            if (!taken(i) && (best < 0 || x(i) > x(best))) best = i;
          }
          values(j) = x(best), places(j) = best, taken(best) = true;
        }
    """

    def gradients(self, inputs, upstream):
        return Take().gradients([inputs[0], self(*inputs)[1]], upstream[0])[:1]


class Polynomials(po.KernelOp):
    """The product of two, whose size is a formula. It has no gradient."""

    signature = "a(n), b(m) -> c(n + m - 1)"
    body = """
        for (int64_t i = 0; i < n + m - 1; ++i) c(i) = 0;
        for (int64_t i = 0; i < n; ++i) {
          for (int64_t j = 0; j < m; ++j) c(i + j) += a(i) * b(j);
        }
    """


def defined(signature, body, **attributes):
    """A class that has no import path, as one from a notebook."""
    return type("Mine", (po.KernelOp,), {"signature": signature, "body": body, **attributes})
