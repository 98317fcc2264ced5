"""The quantising tests again, on a CPU whose 8-bit kernels saturate."""

import sys
from pathlib import Path

import pytest

from runtime_tests import builds

HASWELL = ("qemu-x86_64", "-cpu", "Haswell", sys.executable)  # AVX2, and no VNNI
SATURATES = """
import numpy as np
from runtime_tests.graph.support import parse, run
body = "w = Constant<value=int8[2, 1] {127, 127}>() y = MatMulInteger(x, w)"
print(run(parse(body, "uint8[1, 2] x", "int32[1, 1] y"), {"x": np.uint8([[255, 255]])})[0].item())
"""

pytestmark = pytest.mark.arm


def test_the_emulated_cpu_saturates():
    assert int(builds.run(*HASWELL, "-c", SATURATES, cwd=builds.ROOT)) == 2**15 - 1


def test_quantising_without_vnni(tmp_path):
    files = [Path(__file__).with_name(f"test_{name}.py") for name in ("tools", "neighbours")]
    options = "-q", "-m", "quantises", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"
    assert " passed" in builds.run(*HASWELL, "-m", "pytest", *options, *files, cwd=builds.ROOT)
