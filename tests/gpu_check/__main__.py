"""Checks a card: its tests, compute-sanitizer, or the benchmark. Each is a job of its own."""

import argparse
import sys
from datetime import date
from pathlib import Path

from tests.gpu_check.jobs import JOBS, Job

# With the kit's installation and the time that a stopped command gets, this is under 8 minutes.
SECONDS = 430

parser = argparse.ArgumentParser(prog="gpu-kit/run", description=__doc__)
parser.add_argument("jobs", nargs="+", choices=list(JOBS))
parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), help="added to")
parser.add_argument("--seconds", type=float, default=SECONDS, help="the limit of each job")
parser.add_argument("--only", help="the tests (as for pytest's -k) or benchmark rows to run")
options, passed = parser.parse_args(), True
for name in options.jobs:
    job = Job(options.report.resolve(), options.seconds, options.only)
    job.write(f"\n## {name}, {date.today()}\n")
    passed &= job.describe_machine() and JOBS[name](job)
print(f"The report is in {options.report}")
sys.exit(0 if passed else 1)
