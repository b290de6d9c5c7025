"""The jobs that check a card, rehearsed on the simulator."""

import os
import re
import sys

import pytest

from tests.gpu_check import jobs
from tests.support.processes import ROOT, python, script

pytestmark = [pytest.mark.cuda, pytest.mark.simulator, pytest.mark.once]


def verdicts(report):
    return re.findall(r"^- (.*): (passed|FAILED|SKIPPED|CUT SHORT)", report.read_text(), re.M)


def pretend_sanitizer(folder, source):
    (folder / "compute-sanitizer").write_text(f"#!/bin/sh\n{source}")
    (folder / "compute-sanitizer").chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


@pytest.mark.slow
def test_the_sanitizer_job_reports_each_tool(tmp_path):
    # memcheck runs its command if the pool is off, and racecheck finds a fault.
    path = pretend_sanitizer(
        tmp_path,
        """
        case "$*" in *racecheck*) echo 1 hazard; exit 9;; esac
        case "$*" in *memcheck*) [ "$PYTENSOR_OPS_POOL_MB" = 0 ] || exit 1;; esac
        while [ "${1#--}" != "$1" ]; do shift; done
        exec "$@"
        """,
    )
    report = tmp_path / "report.md"
    options = "--report", report, "--only", "test_powers_booleans"
    python("-m", "tests.gpu_check", "sanitizer", *options, status=1, PATH=path)
    assert "no evidence about hardware" in report.read_text()
    assert "Of 1 tests: 1 passed" in report.read_text()
    assert verdicts(report) == [
        ("compute-sanitizer memcheck", "passed"),
        ("compute-sanitizer racecheck", "FAILED"),
    ]


@pytest.mark.parametrize("is_there", [False, True])
def test_a_sanitizer_that_cannot_run_is_not_a_pass(tmp_path, monkeypatch, is_there):
    monkeypatch.setenv("PATH", str(tmp_path))
    if is_there:
        pretend_sanitizer(tmp_path, "echo Device not supported; exit 1")
    report = tmp_path / "report.md"
    assert not jobs.sanitizer(jobs.Job(report, 60))
    assert verdicts(report) == [("compute-sanitizer", "SKIPPED")]
    assert ("Device not supported" in report.read_text()) == is_there


def test_a_failure_is_in_the_report_before_the_job_ends(tmp_path):
    report = tmp_path / "report.md"
    (tmp_path / "test_two.py").write_text(f"""if 1:
        import os, time

        def test_first():
            assert 1 + 1 == 3

        def test_second():
            while "(1 + 1) == 3" not in open({str(report)!r}).read():
                time.sleep(0.01)
            os._exit(7)
    """)
    command = [sys.executable, "-m", "pytest", "-p", "no:terminal", tmp_path / "test_two.py"]
    assert jobs.Job(report, 60).run([*command, "-p", "tests.gpu_check.progress"]) == 7


@pytest.mark.slow
def test_a_job_that_is_cut_keeps_its_output(tmp_path):
    job = jobs.Job(report := tmp_path / "report.md", 1)
    assert not job.conclude("Waiting", job.run(["sh", "-c", "echo so far; exec sleep 60"]))
    assert "so far" in report.read_text() and verdicts(report) == [("Waiting", "CUT SHORT")]


def test_one_disagreement_does_not_end_the_benchmark():
    source = """
        import sys
        import gpu, gpu_peers, gpu_steps

        def disagree(*arguments):
            raise AssertionError("planted")

        gpu_steps.compare, gpu_peers.find_spec = disagree, lambda name: None
        sys.argv[1:] = ["--rehearse", "lenet", "lenet2"]
        try:
            gpu.main()
        except SystemExit as stop:
            print("status", stop.code)
    """
    output = script(source, cwd=ROOT / "benchmarks")
    assert re.search(r"(?s)\| lenet \| FAILED: planted.*\| lenet2 \| \d.*status 1", output)
