"""In CI, a test that skips for a reason that is not listed here fails."""

import os

import pytest

# Besides the tests that are marked `gpu`.
ALLOWED_SKIPS = (
    "TENSORRT_INCLUDE_DIR",  # No package has TensorRT's headers.
    "tensorrt_lean is not installed",  # It serves only tests that need those headers.
    "this machine has a GPU",
    "gone from this PyTorch",
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        reason = str(report.longrepr)
        if not any(allowed in reason for allowed in ALLOWED_SKIPS):
            report.outcome, report.longrepr = "failed", f"CI does not allow this skip: {reason}"
    return report
