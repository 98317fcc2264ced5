"""Checks the tests: plants one fault at a time in a copy of the source, and expects a failure.

python -m runtime_tests.planted_faults
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from runtime_tests import builds

# Name -> file, the right text, the wrong text.
FAULTS = {
    "a dropped epsilon": ("plugin/core/formula.h", " + epsilons.norm_epsilon) {}", ") {}"),
    "a wrong clamp mask": (
        "plugin/core/formula.h",
        "Select(norm_ < min_norm_, zero, unclamped)",
        "Select(norm_ < zero, zero, unclamped)",
    ),
    "a missed tail": ("plugin/cpu/simd/lanes.h", "if (rest != 0)", "if (rest > 1)"),
    "a float16 accumulator": (
        "plugin/cpu/simd/pass.h",
        "const Sum values = convert.Load(x + at, extent);",
        "const Sum values = convert.Load(x + at, extent);"
        "if constexpr (std::is_same_v<T, hwy::float16_t> && std::is_same_v<Sum, Vector>) {"
        "T kept[Io::kCount];"
        "Io::Store(moments.of[kSquares], kept, Whole{});"
        "moments.of[kSquares] = Io::Load(kept, Whole{}); }",
    ),
    "swapped gradient inputs": (
        "plugin/core/operators.cc",
        "{kDy, kX}",
        "{kX, kDy}",
    ),
    "no careful path": (
        "plugin/cpu/simd/kernel.cc",
        "if (factors.has_careful) ComputeCarefulFactors(block, sums, factors);",
        "factors.has_careful = false;",
    ),
    "a float64 gradient that stays levelled": ("plugin/cpu/simd/pass.h", "root * root", "root"),
    "a tile that runs past its batch": (
        "plugin/cpu/simd/small_slabs.cc",
        "slab + 2 * kSide <= count",
        "slab + kSide <= count",
    ),
    "a cosine that ignores min_product": (
        "plugin/core/formula.h",
        "product < min_product, min_product, product",
        "product < min_product, product, product",
    ),
    "all pairs that ignore min_product": (
        "plugin/cpu/simd/pairwise_parts.h",
        "return min_product > 0 &&",
        "return min_product < 0 &&",
    ),
    "all pairs that pass 1": (
        "plugin/cpu/simd/pairwise_strips.h",
        "WithinOne(run[r][s] * inverses)",
        "run[r][s] * inverses",
    ),
    "the host's float mode": ("plugin/cpu/processor.cc", "WriteMode(kDefaultMode);", "ReadMode();"),
    "a fallback that drops an epsilon": (
        "export/l2norm/graph/fallback.py",
        '"norm_epsilon")',
        '"sum_epsilon")',
    ),
}
# The copy is built with only the CPU kernels.
TESTS = [
    *("runtime_tests/parity", "runtime_tests/native", "-k", "not (CUDA or TensorRT)"),
    *("-m", "not (gpu or training_api or sanitizers or arm or wheels or wine or huge)"),
]


def first_failure(copy):
    """Build the copy and test it. None if every test passes."""
    build = builds.cmake_build(copy, copy / "build", CMAKE_INSTALL_LIBDIR="lib")
    builds.run("cmake", "--install", build, "--prefix", copy / "export" / "l2norm")
    done = subprocess.run(
        [sys.executable, "-B", "-m", "pytest", "-xq", "--tb=no", *TESTS],
        env=os.environ | {"PYTHONPATH": str(copy / "export")},
        cwd=builds.ROOT,
        capture_output=True,
        text=True,
    )
    if done.returncode < 0:  # A write out of bounds can end the process.
        return f"CRASHED with {signal.Signals(-done.returncode).name}"
    failures = [line for line in done.stdout.splitlines() if line.startswith("FAILED")]
    assert failures or done.returncode == 0, done.stdout + done.stderr
    return failures[0] if failures else None


def main():
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "source")
        shutil.copytree(builds.ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "*.pyc"))
        failure = first_failure(copy)
        assert failure is None, f"the tests fail without any fault: {failure}"
        missed = 0
        for name, (file, right, wrong) in FAULTS.items():
            source = (copy / file).read_text()
            assert source.count(right) == 1, f"{file} must hold {right!r} once"
            (copy / file).write_text(source.replace(right, wrong))
            failure = first_failure(copy)
            (copy / file).write_text(source)
            print(f"{name}: {failure or 'NOT CAUGHT'}", flush=True)
            missed += failure is None
    return missed


if __name__ == "__main__":
    sys.exit(main())
