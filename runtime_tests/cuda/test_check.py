"""The GPU check and benchmark, as far as they go with no GPU."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest
import torch

from benchmarks import gpu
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


@pytest.fixture
def benchmark_on_the_cpu(monkeypatch):
    monkeypatch.setattr(gpu, "DEVICE", "cpu")
    monkeypatch.setattr(gpu, "ROUNDS", 2)
    monkeypatch.setattr(gpu, "_SMALL_CALLS", 1)
    monkeypatch.setattr(gpu, "time_cold", gpu.time_small)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: function)
    uses = gpu.OTHER_USES.items()
    return {group: dataclasses.replace(use, extents=((24, 5),)) for group, use in uses}


def test_the_benchmark_times_each_use_in_both_directions(benchmark_on_the_cpu):
    rows = [*gpu.kernel_rows(benchmark_on_the_cpu, 0.001), *gpu.small_call_rows()]
    for direction in "forward", "gradient":
        groups = {row["group"] for row in rows if row["direction"] == direction}
        assert groups == {*gpu.OTHER_USES, "one small call"}
    assert all({"eager", "torch.compile", "copy"} <= set(gpu.ratios(row)) for row in rows)


@pytest.mark.parametrize("group", gpu.OTHER_USES)
def test_the_benchmark_refuses_to_time_a_wrong_result(benchmark_on_the_cpu, monkeypatch, group):
    monkeypatch.setattr("l2norm.torch.normalize", lambda x, scale: x)
    with pytest.raises(SystemExit, match="l2norm is wrong"):
        next(gpu.kernel_rows({group: benchmark_on_the_cpu[group]}, 0.001))
