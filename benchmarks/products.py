"""Our matrix products beside NumPy's, which are OpenBLAS's, on the same threads."""

import statistics
import sys
from functools import cache, partial
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from measure import interleaved

from pytensor_ops.ops.matmul import product

# Kind: (the stack's shape, rows, steps, columns). A "T" marks the operands that are transposed.
SHAPES: dict[str, list[tuple[Any, ...]]] = {
    "square": [((), n, n, n, "NN") for n in (64, 128, 256, 500, 1000, 2048)],
    "transposed": [((), n, n, n, order) for n in (200, 1024) for order in ("NT", "TN", "TT")],
    "thin": [
        ((), *sizes, order)
        for sizes in [
            *((8, 2000, 2000), (2000, 2000, 8), (2000, 8, 2000), (32, 4096, 1000)),
            *((20000, 64, 64), (64, 20000, 64), (100000, 3, 3), (5, 100000, 5), (3000, 500, 24)),
        ]
        for order in ("NN", "NT", "TN")
    ],
    "batched": [
        (*sizes, order)
        for sizes in [
            ((2000,), 8, 8, 8),
            ((32, 3), 64, 64, 64),
            ((8,), 512, 64, 512),
            ((500,), 100, 100, 1),
        ]
        for order in ("NN", "NT")
    ],
    "with a vector": [
        ((), *sizes, order)
        for sizes in [
            *((1, 2000, 2000), (2000, 2000, 1), (1, 400, 400), (400, 400, 1)),
            *((100000, 20, 1), (1, 100000, 20), (1, 4000000, 1), (2000, 1, 2000)),
        ]
        for order in ("NN", "TT")
    ],
}


@cache
def functions(dtype: str, rank: int) -> Any:
    """Ours, and a function that does next to nothing, for the cost of any call through PyTensor."""
    a, b = (pt.tensor(dtype=dtype, shape=(None,) * rank) for _ in range(2))
    compile_ = partial(pytensor.function, [a, b], trust_input=True)
    return compile_(product(a, b)), compile_(a.shape[:1] + b.shape[:1])


def ratio(dtype: str, stack: tuple[int, ...], m: int, k: int, n: int, order: str) -> float:
    rng = np.random.default_rng(0)
    a, b = (
        rng.standard_normal((*stack, *(sizes[::-1] if flag == "T" else sizes)), dtype)
        for sizes, flag in zip([(m, k), (k, n)], order, strict=True)
    )
    a, b = (x.mT if flag == "T" else x for x, flag in zip((a, b), order, strict=True))
    ours, empty = functions(dtype, a.ndim)
    # NumPy writes into an array that it keeps, as our memory pool has us do.
    result = a @ b
    assert np.linalg.norm(ours(a, b) - result) <= 1e-3 * np.linalg.norm(result)
    contenders = {
        "ours": lambda: ours(a, b),
        "blas": lambda: (empty(a, b), np.matmul(a, b, out=result)),
    }
    # OpenBLAS's threads spin for a tenth of a second after a call.
    times = interleaved(contenders, rest=0.15, rounds=5)
    speed = 2 * result.size * k / times["ours"] / 1e9
    label = "x".join(map(str, (*stack, m, k, n)))
    gain = times["blas"] / times["ours"]
    print(f"| {label} {order} | {times['ours'] * 1e3:.3f} | {speed:.1f} | {gain:.2f} |", flush=True)
    return gain


def report(only: list[str]) -> None:
    for dtype in [name for name in ("float32", "float64") if name in only] or [
        "float32",
        "float64",
    ]:
        print(f"\n### Products, {dtype}\n\n| shape | ours, ms | GFLOP/s | OpenBLAS / ours |")
        print("| --- " * 4 + "|")
        kinds = [kind for kind in SHAPES if kind in only] or SHAPES
        ratios = {kind: [ratio(dtype, *shape) for shape in SHAPES[kind]] for kind in kinds}
        for kind, values in ratios.items():
            print(f"- {kind}: {statistics.geometric_mean(values):.2f}, at worst {min(values):.2f}")


if __name__ == "__main__":
    report(sys.argv[1:])
