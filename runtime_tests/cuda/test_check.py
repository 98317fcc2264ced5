"""The GPU check and benchmark, as far as they go with no GPU."""

import json
import os
import subprocess
import sys

import pytest

from l2norm.native import cuda
from runtime_tests import builds
from runtime_tests.cuda import check


@pytest.mark.skipif(bool(cuda.devices()), reason="this machine has a GPU")
def test_without_a_gpu_the_check_fails_and_says_why(tmp_path):
    command = [sys.executable, "-m", check.__name__, tmp_path, "tests", "benchmark", "--installed"]
    done = subprocess.run(command, cwd=builds.ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert cuda.NO_GPU in done.stdout
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary == {"tests": "failed", "benchmark": "failed"}


def test_a_part_is_stopped_at_its_limit(tmp_path):
    with (tmp_path / "log").open("w") as log:
        assert check.run_part([["sleep", "60"]], 1, log, os.environ) == "stopped after 1 s"
        assert check.run_part([["no-such-tool"]], 1, log, os.environ).startswith("not run")
