"""No ARM processor is at hand to time, so the wheel's instructions are counted as they run."""

import pytest

from runtime_tests import arm64, builds
from runtime_tests.native.arm_counts import Counting

pytestmark = pytest.mark.arm

LANES = 4


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    return Counting(builds.unpacked_wheel(arm64.PLATFORM, folder) / "lib" / "libl2norm.so", folder)


@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("type_name", ["float32", "float16"])
def test_neon_does_the_work(counting, type_name, layout, direction):
    counts = counting.per_element(type_name, layout, direction)
    inputs, products = (1, 1) if direction == "forward" else (2, 3)
    # A chain's first product has nothing to be added to, so a compiler may leave it unfused.
    assert counts["multiply-add"] >= 0.75 * products / LANES
    # Scalar code would need this many for its loads, products and store alone.
    assert counts["all"] < (5 if direction == "forward" else 9)
    if type_name == "float16":
        assert counts["from float16"] >= 2 * inputs / LANES  # to sum, and again to write
        assert counts["to float16"] >= 1 / LANES
