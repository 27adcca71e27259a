"""Skip what this machine can't run, and say why. With TFLITE_TAC_NO_SKIPS=1, fail instead."""

import os

import pytest

from tests import corpus


def pytest_runtest_setup(item):
    if item.get_closest_marker("corpus") and corpus.ROOT is None:
        pytest.skip("set TFLITE_TAC_CORPUS to a folder with models/ and cases/")
    if item.get_closest_marker("huge") and not os.environ.get("TFLITE_TAC_HUGE"):
        pytest.skip("set TFLITE_TAC_HUGE=1 to write files over 2 GB")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("TFLITE_TAC_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"skips are not allowed here: {report.longrepr[-1]}"
    return report
