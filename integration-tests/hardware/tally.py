"""A pytest plugin that writes a line of JSON for each test as it ends, so that a crash loses no result."""

import json
import os
from pathlib import Path

import pytest


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if (report.when == "call" or not report.passed) and "PYTEST_XDIST_WORKER" not in os.environ:
        _write(report)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed and "PYTEST_XDIST_WORKER" not in os.environ:
        _write(report)


def _write(report: pytest.TestReport | pytest.CollectReport) -> None:
    is_skip = isinstance(report.longrepr, tuple)
    detail = report.longrepr[2].removeprefix("Skipped: ") if is_skip else report.longreprtext[-4000:]
    with Path(os.environ["LEANTRAIN_TALLY"]).open("a") as tally:
        print(json.dumps({"test": report.nodeid, "status": report.outcome, "detail": detail}), file=tally)
