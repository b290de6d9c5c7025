"""The jobs. Each line goes to the report as it is printed, so a job that is cut loses nothing."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

from tests.support.processes import ROOT

# Only the CUDA tests. The files left out need packages that have nothing to do with the card.
PYTEST = [sys.executable, "-m", "pytest", "--gpu", "-m", "cuda and not huge"]
PYTEST += ["-p", "no:cacheprovider", "-p", "no:terminal", "-p", "tests.gpu_check.progress"]
PYTEST += [
    "-o",
    "addopts=",
    *(f"--ignore=tests/integration/test_{n}.py" for n in ("install", "pytensor_ml")),
]
PARALLEL = ["-n", str(min(os.cpu_count(), 12)), "--dist", "worksteal"]
# Between them these reach every kernel of ours, and each template for generated ones.
SANITIZED = (
    "test_every_kernel_can_be_reached or ragged and float32 or multiplier or large_window"
    " or test_reductions and float32 or test_indexing or test_products and False and float32"
)
SECONDS_TO_STOP = 15


class Job:
    def __init__(self, report, seconds, only=None):
        self.report, self.end, self.only = report, time.monotonic() + seconds, only
        self.is_rehearsal, self.lines = False, []

    def seconds_left(self):
        return self.end - time.monotonic()

    def write(self, line):
        print(line, flush=True)
        with self.report.open("a") as file:
            print(line, file=file)

    def run(self, command, share=1.0, fence="```", **environment):
        """The command's status, or None if it ran past its `share` of the time that is left."""
        limit, self.lines = share * self.seconds_left(), []
        self.write(fence)
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | environment | {"PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        copier = threading.Thread(target=self._copy, args=[process.stdout])
        copier.start()
        try:
            return process.wait(max(limit, 0))
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # So that it can sum up.
            with suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS_TO_STOP)
            return None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait(), copier.join(), process.stdout.close()
            self.write(fence)

    def _copy(self, output):
        for line in output:
            self.lines.append(line.rstrip())
            self.write(self.lines[-1])

    def conclude(self, name, status):
        verdict = {0: "passed", None: "CUT SHORT by the time limit"}.get(status, "FAILED")
        self.write(f"- {name}: {verdict}.\n")
        return status == 0

    def describe_machine(self):
        """Whether the GPU is usable."""
        self.run([sys.executable, "-m", "pytensor_ops"])
        self.is_rehearsal = any("Simulated GPU" in line for line in self.lines)
        if self.is_rehearsal:
            self.write("This is a rehearsal on the simulator, and no evidence about hardware.\n")
        usable = ["cuda:", "usable"] in (line.split() for line in self.lines)
        return usable or self.conclude("Finding a usable GPU", 1)


def tests(job):
    chosen = ["-k", job.only] if job.only else []
    return job.conclude("Tests", job.run([*PYTEST, *PARALLEL, *chosen]))


def sanitizer(job):
    """A sanitizer that cannot run has checked nothing, so that is not a pass."""
    tool = shutil.which("compute-sanitizer")
    # Some tests make the driver refuse a call on purpose.
    command = [tool, "--error-exitcode=9", "--report-api-errors=no"]
    # None of our kernels runs in this, so a failure is the tool's.
    probe = "import pycuda.autoprimaryctx, pycuda.driver as d; d.mem_alloc(1).free()"
    if not tool or job.run([*command, sys.executable, "-c", probe], share=0.25) != 0:
        reason = "it cannot run on this machine" if tool else "it is not on PATH"
        job.write(f"- compute-sanitizer: SKIPPED, as {reason}.\n")
        return False
    subset = [*PYTEST, "-k", job.only or SANITIZED]
    # Compiling takes most of their time, so they first fill the caches on all the cores.
    job.run([*subset, *PARALLEL], share=0.3)
    # The pool rounds sizes up and reuses blocks, which would hide overruns from memcheck.
    status = job.run([*command, "--tool=memcheck", *subset], share=0.5, PYTENSOR_OPS_POOL_MB="0")
    passed = job.conclude("compute-sanitizer memcheck", status)
    status = job.run([*command, "--tool=racecheck", *subset])
    return job.conclude("compute-sanitizer racecheck", status) and passed


def benchmark(job):
    options = [f"--seconds={job.seconds_left():.0f}", *["--rehearse"] * job.is_rehearsal]
    command = [sys.executable, "benchmarks/gpu.py", *options, *(job.only or "").split()]
    return job.conclude("Benchmark", job.run(command, fence=""))


JOBS = {job.__name__: job for job in (tests, sanitizer, benchmark)}
