"""`make gpu-check`: the CUDA tests on a card, compute-sanitizer and the benchmark, as a report."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
from datetime import date
from pathlib import Path

from tests.processes import ROOT

PYTEST = [sys.executable, "-m", "pytest", "--gpu", "-q", "--tb=short", "-p", "no:cacheprovider"]
# These need packages that have nothing to do with the card.
PYTEST += [
    "-m",
    "cuda and not huge",
    "--ignore=tests/test_install.py",
    "--ignore=tests/test_docs.py",
    "--ignore=tests/test_pytensor_ml.py",
]
SANITIZED = "test_linkers and float32 or ragged and float32 or multiplier or large_window"
SANITIZED += " or test_reductions and float32 or test_indexing or test_products and float32"
REHEARSED = "test_known_answers"
# Seconds, which add up to under 9 minutes.
TESTS, SANITIZER, PROBE, BENCHMARK = 200, 50, 20, 180


def run(command, limit):
    """Whether it passed, and what it printed."""
    print("$", *command, flush=True)
    with subprocess.Popen(
        command,
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=limit)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = f"{process.communicate()[0]}\nstopped after {limit} s"
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    print(output[-6000:], flush=True)
    return process.returncode == 0, output.strip()


def verdict(name, passed, output):
    summary = (output.splitlines() or [""])[-1].strip("= ")
    return passed, f"- {name}: {'passed' if passed else 'FAILED'} ({summary})."


def sanitize(subset):
    """Yields whether each tool passed, which is None if it was skipped, and its line."""
    tool = shutil.which("compute-sanitizer")
    if not tool:
        yield None, "- compute-sanitizer: skipped (it is not on PATH)."
        return
    # None of our kernels runs in this, so a failure is the tool's.
    probe = "import pycuda.autoprimaryctx, pycuda.driver as d; d.mem_alloc(1).free()"
    works, output = run([tool, "--error-exitcode=9", sys.executable, "-c", probe], PROBE)
    if not works:
        yield None, f"- compute-sanitizer: skipped (it cannot run here: {output[-200:]!r})."
        return
    for name in ("memcheck", "racecheck"):
        # Races are in the kernels, so one layout of each tile shows them.
        chosen = subset if name == "memcheck" else f"({subset}) and not True"
        command = [tool, f"--tool={name}", "--error-exitcode=9", *PYTEST, "-k", chosen]
        yield verdict(f"compute-sanitizer {name}", *run(command, SANITIZER))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    report = parser.parse_args().report
    _, info = run([sys.executable, "-m", "pytensor_ops"], PROBE)
    if info.split()[-2:] != ["cuda:", "usable"]:
        sys.exit("The GPU is not usable; the last line above says why.")
    rehearsal = "Simulated GPU" in info
    title = "A rehearsal on the simulator: no evidence about hardware" if rehearsal else "GPU check"
    lines, failed = [f"## {title}, {date.today()}", "", "```", info, "```", ""], False

    def record(passed, text):
        nonlocal failed
        failed |= passed is False
        lines.append(text)
        report.write_text("\n".join(lines) + "\n")  # Each time, in case the rest is cut short.

    scope = ["-k", REHEARSED] if rehearsal else ["-n", str(min(os.cpu_count(), 12))]
    record(*verdict("Tests", *run([*PYTEST, *scope], TESTS)))
    for result in sanitize(REHEARSED if rehearsal else SANITIZED):
        record(*result)
    passed, table = run(
        [sys.executable, "benchmarks/gpu.py", *["--rehearse"] * rehearsal], BENCHMARK
    )
    record(passed, f"- Benchmark: {'results agree' if passed else 'FAILED'}.\n\n{table}")
    print(f"The report is in {report}")
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
