"""`make stress`: the property tests of tests/ops and more, for many seeds, on every core.

Each case draws an Op's options, type and layout, and runs on each instruction set that the machine
has. A failure names the job and the seed, which `--only` and `--first-seed` repeat.
"""

import argparse
import inspect
import os
import sys
import traceback
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from itertools import count, islice
from multiprocessing import get_context

import pytensor
from hypothesis import Phase, given, seed, settings
from tqdm import tqdm

from pytensor_ops._native import library
from tests import conftest
from tests.native import test_random_graphs
from tests.ops.test_conv_algorithms import ALGORITHMS
from tests.rewrites import test_accelerate, test_random_networks, test_rewrites
from tests.support.backends import PERFORM, QUICK
from tests.support.families import MODULES


def all_jobs():
    """By name, each property test and its arguments that are not drawn."""
    jobs = {}
    for module in [
        *MODULES,
        test_accelerate,
        test_rewrites,
        test_random_graphs,
        test_random_networks,
    ]:
        for name, test in vars(module).items():
            if not hasattr(test, "hypothesis"):
                continue
            label = f"{module.__name__.rsplit('test_')[-1]}.{name[5:]}"
            fixtures = inspect.signature(test).parameters
            if "algorithm" in fixtures:
                jobs |= {f"{label}.{own}": (test, [own]) for own in ALGORITHMS}
            else:
                jobs[label] = test, [PERFORM] * len(fixtures)
    return jobs


def run(name, number, cases):
    """How many cases were checked; draws that a test rejects do not count."""
    (test, arguments), checked = all_jobs()[name], []
    # A test that asks for fewer cases than the others has slower ones.
    cases = (
        1 + cases * test._hypothesis_internal_use_settings.max_examples // settings().max_examples
    )

    @seed(number)
    @settings(max_examples=cases, derandomize=False, phases=[Phase.generate], **conftest.QUIET)
    @given(**test.hypothesis._given_kwargs)
    def seeded(**drawn):
        test.hypothesis.inner_test(*arguments, **drawn)
        checked.append(True)

    with pytensor.config.change_flags(mode=QUICK):
        seeded()
    return len(checked)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--each", type=int, default=250, help="cases for one job and seed")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", default="", help="part of the jobs' names")
    options = parser.parse_args()
    names = [name for name in all_jobs() if options.only in name]
    if not names:
        parser.error(f"--only must be part of one of {', '.join(all_jobs())}")
    queue = ((name, number) for number in count(options.first_seed) for name in names)
    done, running, workers = Counter(), {}, os.cpu_count()
    with (
        ProcessPoolExecutor(workers, get_context("spawn")) as pool,
        tqdm(total=options.cases, unit="case", mininterval=10) as progress,
    ):
        while running or done.total() < options.cases:
            for job in islice(queue, (workers - len(running)) * (done.total() < options.cases)):
                running[pool.submit(run, *job, options.each)] = job
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                if error := future.exception():  # A crash breaks the pool, and so shows here too.
                    traceback.print_exception(error)
                    sys.exit(
                        f"FAILED: {running[future]}, with these running: {[*running.values()]}"
                    )
                done[running.pop(future)[0]] += future.result()
                progress.update(future.result())
    print(*(f"{cases:7} {name}" for name, cases in done.items()), sep="\n")
    print(f"{done.total()} cases passed, each on {', '.join(library.available_isas())}")


if __name__ == "__main__":
    main()
