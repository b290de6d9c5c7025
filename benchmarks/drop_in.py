"""`make bench-drop-in`: other packages' graphs, with our rewrites and without them."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from measure import ROUNDS, interleaved, processor
from pytensor.compile.mode import get_mode
from pytensor.tensor.signal import convolve1d, convolve2d

import pytensor_ops as po

RNG = np.random.default_rng(0)


def compile_both(build: Any, inputs: list[Any], gradients: bool, mode: str) -> dict[str, Any]:
    y = build(*inputs)
    wrt = [*inputs, *(getattr(build, name) for name in "Wb" if hasattr(build, name))]
    outputs = [y, *pytensor.grad(None, wrt, known_grads={y: y})] if gradients else [y]
    modes = {"ours": get_mode(mode), "original": get_mode(mode).excluding("po_accelerate")}
    return {name: pytensor.function(inputs, outputs, mode=m) for name, m in modes.items()}


def row(name: str, functions: dict[str, Callable[[], Any]], rounds: int = ROUNDS) -> None:
    for ours, theirs in zip(*(function() for function in functions.values()), strict=True):
        assert np.linalg.norm(ours - theirs) <= 1e-4 * np.linalg.norm(theirs), name
    print_times(name, functions, rounds=rounds)


def print_times(name: str, functions: dict[str, Callable[[], Any]], **turns: Any) -> None:
    ours, theirs = interleaved(functions, **turns).values()
    print(f"| {name} | {ours * 1e3:.3g} | {theirs * 1e3:.3g} | {theirs / ours:.3g} |", flush=True)


def report(name: str, build: Any, sizes: list[Any], gradients: bool, options: Any) -> None:
    """One compiled graph at several sizes."""
    inputs = [pt.tensor(dtype=options.dtype, shape=[None] * len(shape)) for shape in sizes[0]]
    functions = compile_both(build, inputs, gradients, options.mode)
    for shapes in sizes:
        values = [RNG.standard_normal(shape, options.dtype) for shape in shapes]
        label = f"{name}, {' * '.join('x'.join(map(str, shape)) for shape in shapes)}"
        row(label, {key: partial(f, *values) for key, f in functions.items()})


def signals(options: Any) -> None:
    lengths = [(8, 3), (100, 5), (300, 2), (300, 290), (5000, 30), (10**6, 3), (10**6, 300)]
    sizes = [[(n,), (k,)] for n, k in [*lengths, (20000, 20000), (10**6, 10**6 - 4)]]
    report("convolve1d, full", convolve1d, sizes[:-1], False, options)
    report("convolve1d, valid", partial(convolve1d, mode="valid"), sizes, False, options)
    report("convolve1d pass", partial(convolve1d, mode="valid"), sizes[:-1], True, options)
    batches = [[(10**5, 12), (10**5, 3)], [(64, 2000), (64, 50)]]
    report("convolve1d, valid", partial(convolve1d, mode="valid"), batches, False, options)


def images(options: Any) -> None:
    lengths = [(4, 2), (64, 5), (1024, 3), (1024, 31), (512, 255), (512, 510), (1100, 1050)]
    sizes = [[(n, n), (k, k)] for n, k in lengths]
    report("convolve2d, full", convolve2d, sizes, False, options)
    report("convolve2d pass, valid", partial(convolve2d, mode="valid"), sizes, True, options)

    def layer(x: Any, w: Any) -> Any:
        return convolve2d(x[:, None], w[None], mode="valid").sum(2)

    report("layer pass", layer, [[(8, 16, 32, 32), (32, 16, 3, 3)]], True, options)


def pytensor_ml(options: Any) -> None:
    from pytensor_ml import layers

    with pytensor.config.change_flags(floatX=options.dtype):
        conv = layers.Conv2D(in_channels=64, out_channels=64, kernel_size=3, padding="same")
        report("Conv2D pass, 3x3 to 64", conv, [[(16, 56, 56, 64)]], True, options)
        pool = layers.MaxPool2D(kernel_size=3, stride=2)
        report("MaxPool2D pass, 3 by 2", pool, [[(32, 55, 55, 96)]], True, options)


def training(options: Any, names: tuple[str, ...] = ("narrow", "transformer")) -> None:
    """pytensor-ml's own models and optimiser: in "NATIVE", and without us in `--mode`."""
    from drop_in_training import PROBLEMS, training_step

    modes = {"ours": "NATIVE", "original": get_mode(options.mode).excluding("po_accelerate")}
    for name, problem in (PROBLEMS[key] for key in names):
        with pytensor.config.change_flags(floatX=options.dtype):
            steps = {key: training_step(problem, options.dtype, m) for key, m in modes.items()}
        # The second loss depends on the first update. Later ones drift apart by rounding.
        two_losses = [[step(), step()] for step in steps.values()]
        assert np.allclose(*two_losses, rtol=1e-3), (name, two_losses)
        # BLAS's threads spin for a tenth of a second after the original's turn.
        print_times(f"Adam step in NATIVE, {name}", steps, rest=0.15)


def wide_training(options: Any) -> None:
    """Apart from the others, since Numba takes minutes to compile the original."""
    training(options, ("wide",))


def deblurring(convolve: Callable[..., Any], size: int = 64) -> Any:
    import pymc as pm

    taps = np.exp(-0.5 * (np.arange(-4, 5) / 1.5) ** 2)
    observed = np.random.default_rng(0).standard_normal((size - 8, size - 8))
    with pm.Model() as model:
        image = pm.Normal("image", shape=(size, size))
        blurred = convolve(image, np.outer(taps, taps) / taps.sum() ** 2)
        pm.Normal("observed", blurred, pm.HalfNormal("noise"), observed=observed)
    return model


def our_conv2d(x: Any, w: Any) -> Any:
    return po.conv2d(x[None, None], w[None, None], flip=True)[0, 0]


def pymc(options: Any) -> None:
    def density(model: Any, mode: Any) -> Callable[[], Any]:
        logp = model.logp()
        outputs = [logp, *pytensor.grad(logp, model.value_vars)]
        function = pytensor.function(model.value_vars, outputs, mode=mode)
        return partial(function, np.linspace(-1, 1, 64 * 64).reshape(64, 64), 0.1)

    signal, mode = deblurring(partial(convolve2d, mode="valid")), get_mode(options.mode)
    original = density(signal, mode.excluding("po_accelerate"))
    for name, model in [("convolve2d", signal), ("po.conv2d", deblurring(our_conv2d))]:
        row(f"64x64 deblurring, {name}", {"ours": density(model, mode), "original": original})


def small_parts(options: Any) -> None:
    """Log-densities and their gradients, called as a sampler calls them."""
    import pymc as pm
    from pymc_models import MODELS

    mode = get_mode(options.mode)
    for name, define in MODELS.items():
        with pm.Model() as model:
            define()
        logp, start = model.logp(), model.initial_point()
        outputs = [logp, *pytensor.grad(logp, model.value_vars)]
        point = [np.asarray(start[value.name] + 0.1) for value in model.value_vars]
        compiled = partial(pm.compile, model.value_vars, outputs, trust_input=True)
        modes = {"ours": mode, "original": mode.excluding("po_accelerate")}
        # Many rounds, as the differences are smaller than a shared host's noise.
        row(name, {key: partial(compiled(mode=m), *point) for key, m in modes.items()}, rounds=41)


def beside_products(options: Any) -> None:
    """One short convolution, in a function whose time goes to a product."""
    for name, product, shapes in [
        ("1x2000 by 2000x2000", pt.dot, [(1, 2000), (2000, 2000)]),
        ("A.T @ column", lambda a, b: a.T @ b, [(2000, 2000), (2000, 1)]),
        ("1000^3", pt.dot, [(1000, 1000)] * 2),
        (
            "cholesky(A @ B.T + I)",
            lambda a, b: pt.linalg.cholesky(a @ b.T + 1e3 * pt.eye(400)),
            [(400, 400)] * 2,
        ),
    ]:

        def build(a: Any, b: Any, x: Any, w: Any, product: Any = product) -> Any:
            return product(a, b) + convolve1d(x, w).sum()

        report(f"convolve1d beside {name}", build, [[*shapes, (100,), (5,)]], False, options)


def chains(options: Any) -> None:
    """Seconds that two chains sample for, with our threads and with OMP_NUM_THREADS=1."""
    one_blas = {"OPENBLAS_NUM_THREADS": "1"}  # PyMC does not limit it in a forked chain.
    for sampler in ("fork", "spawn", "nutpie"):
        command = [sys.executable, "-c", f"import drop_in; drop_in.sample({sampler!r})"]
        ours, serial = (
            float(subprocess.check_output(command, env=os.environ | limit, cwd=sys.path[0]))
            for limit in (one_blas, one_blas | {"OMP_NUM_THREADS": "1"})
        )
        print(
            f"| 2 chains, {sampler} | {ours * 1e3:.0f} | {serial * 1e3:.0f} | {serial / ours:.2f} |"
        )


def sample(sampler: str) -> None:
    import pymc as pm

    how = (
        {"nuts_sampler": "nutpie"}
        if sampler == "nutpie"
        else {"nuts_sampler": "pymc", "mp_ctx": sampler}
    )
    with deblurring(our_conv2d, 128):
        quiet = dict(progressbar=False, compute_convergence_checks=False, quiet=True)
        trace = pm.sample(10, tune=30, chains=2, cores=2, random_seed=0, **quiet, **how)
    print(trace.posterior.attrs["sampling_time"])


def import_time(options: Any) -> None:
    timed = (
        "import pytensor.tensor, time; t = time.time(); import pytensor_ops; print(time.time() - t)"
    )
    seconds = np.median(
        [float(subprocess.check_output([sys.executable, "-c", timed])) for _ in range(5)]
    )
    print(f"| importing, after PyTensor | {seconds * 1e3:.0f} | | |")


PARTS = {
    part.__name__: part
    for part in (
        signals,
        images,
        pytensor_ml,
        training,
        wide_training,
        pymc,
        small_parts,
        beside_products,
        chains,
        import_time,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"some of {', '.join(PARTS)}")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64"])
    parser.add_argument("--mode", default="NUMBA", choices=["NUMBA", "CVM"])
    arguments = parser.parse_args()
    print(f"{processor()}, PyTensor {pytensor.__version__}, {arguments.mode}, {arguments.dtype}\n")
    print("| graph | ours, ms | original, ms | original / ours |\n" + "| --- " * 4 + "|")
    for chosen in arguments.only or PARTS:
        PARTS[chosen](arguments)
