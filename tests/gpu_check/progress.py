"""A pytest plugin that prints each result at once. pytest's own keeps failures for the end."""

from collections import Counter

counts = Counter()


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # xdist's workers send their results to the main process.
        config.pluginmanager.unregister(name=__name__)


def pytest_collectreport(report):
    if report.failed:
        print(f"ERROR {report.nodeid}\n{report.longreprtext}", flush=True)


def pytest_runtest_logreport(report):
    if report.passed and report.when != "call":
        return
    counts[report.outcome] += 1
    print(f"{report.outcome} {report.nodeid}", flush=True)
    if not report.passed:
        print(report.longreprtext[-3000:], report.capstderr[-500:], flush=True)


def pytest_sessionfinish(session):
    results = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    print(f"Of {session.testscollected} tests: {results or 'none ran'}", flush=True)
