"""Print the sizes of the ARM64 libraries for several choices of kernels. Needs PyPI's ziglang."""

import tempfile
from pathlib import Path

from runtime_tests import builds

ALL_TYPES = "float32;float64;float16;bfloat16"
# L2NORM_TYPES, L2NORM_GRADIENT and L2NORM_COSINE
CHOICES = (
    (ALL_TYPES, "ON", "ON"),
    (ALL_TYPES, "OFF", "ON"),
    ("float32", "ON", "OFF"),
    ("float32;float16", "OFF", "OFF"),
    ("float32", "OFF", "ON"),
    ("float32", "OFF", "OFF"),
)


def measure(build: Path, types: str, gradient: str, cosine: str) -> tuple[int, int]:
    """The bytes of the stripped shared library, and of the static one's code and data."""
    definitions = {
        "CMAKE_TOOLCHAIN_FILE": builds.ROOT / "cmake" / "zig.cmake",
        "ZIG_TARGET": "aarch64-linux-gnu.2.28",
        "L2NORM_TYPES": types,
        "L2NORM_GRADIENT": gradient,
        "L2NORM_COSINE": cosine,
    }
    builds.cmake_build(builds.ROOT, build, **definitions)
    folder = build / "plugin" / "onnxruntime"
    totals = builds.run("size", "--totals", folder / "libl2norm_ort_static.a").splitlines()[-1]
    code, data = map(int, totals.split()[:2])
    return (folder / "libl2norm_ort.so").stat().st_size, code + data


def main() -> None:
    print("| `L2NORM_TYPES` | `L2NORM_GRADIENT` | `L2NORM_COSINE` | Shared | Static |")
    print("|---|---|---|--:|--:|")
    with tempfile.TemporaryDirectory() as build:
        for choice in CHOICES:
            cells = [f"`{value}`" for value in choice]
            cells += [f"{size / 1000:.0f} kB" for size in measure(Path(build), *choice)]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
