"""Builds the CUDA library, tests it on this machine's GPU and times it. Needs no network.

python -m runtime_tests.cuda.check FOLDER [PART ...]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / "gpu-check"
PACKAGE = BUILD / "python" / "l2norm"

# Without a GPU every test would skip, which is no pass.
REQUIRE_GPU = [
    *(sys.executable, "-c"),
    "import sys; from runtime_tests.parity.backends.cuda import why_no_gpu; sys.exit(why_no_gpu())",
]
PYTEST = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "-rsf", "-p", "no:cacheprovider"]
SANITIZER = [
    *("compute-sanitizer", "--error-exitcode=1", "--kernel-name=kns=l2norm"),
    "--launch-timeout=0",  # Importing PyTorch can outlast its wait for the first CUDA call.
    "--report-api-errors=no",  # Libraries probe with calls that may fail. The tests check ours.
]
KERNEL_TESTS = ["runtime_tests/cuda/test_kernels.py", "runtime_tests/cuda/test_staged.py"]
OTHER_TESTS = [
    "runtime_tests/cuda/test_gpu.py",
    "runtime_tests/parity/test_parity.py",
    "runtime_tests/parity/test_worst_cases.py",
    "runtime_tests/trt/test_gpu.py",
]


def parts(folder):
    """Name -> its commands, and the seconds that they may take. Ten minutes in all."""
    chosen = "((every_row or staged) and bfloat16) or alignment or long_rows"
    sanitized = [*PYTEST, *KERNEL_TESTS, "-k", chosen]
    options = ["-DL2NORM_CPU=OFF", "-DL2NORM_CUDA=ON", "-DCMAKE_CUDA_FLAGS=-lineinfo"]
    return {
        "build": (
            [
                ["cmake", "-S", ROOT, "-B", BUILD, *options, "-DCMAKE_INSTALL_LIBDIR=lib"],
                ["cmake", "--build", BUILD, "--parallel"],
                ["cmake", "--install", BUILD, "--prefix", PACKAGE],
            ],
            120,
        ),
        "tests": ([REQUIRE_GPU, [*PYTEST, *KERNEL_TESTS, *OTHER_TESTS]], 120),
        "memcheck": ([REQUIRE_GPU, [*SANITIZER, "--tool=memcheck", *sanitized]], 60),
        "racecheck": ([REQUIRE_GPU, [*SANITIZER, "--tool=racecheck", *sanitized]], 60),
        "benchmark": (
            [
                REQUIRE_GPU,
                [sys.executable, "-m", "benchmarks.gpu", "--json", folder / "benchmark.json"],
            ],
            240,
        ),
    }


def run_part(commands, seconds, log, environment):
    """The outcome, in words."""
    deadline = time.monotonic() + seconds
    for command in commands:
        if not shutil.which(command[0]):
            return f"not run: {command[0]} is not on PATH"
        # Unlike subprocess's own timeout, this one also ends the command's children.
        limit = ["timeout", f"{max(deadline - time.monotonic(), 1):.0f}"]
        status = subprocess.call(
            [*limit, *command], stdout=log, stderr=log, cwd=ROOT, env=environment
        )
        if status != 0:
            return f"stopped after {seconds:.0f} s" if status == 124 else "failed"
    return "passed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(parts(ROOT))
    parser.add_argument("folder", type=Path, help="for the logs and results")
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(names)}; by default all")
    parser.add_argument("--installed", action="store_true", help="check the installed l2norm")
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(names):
        parser.error(f"there is no part named {unknown.pop()!r}")
    folder = arguments.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)

    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    if arguments.installed:
        names.remove("build")
    else:
        ignored = shutil.ignore_patterns("lib", "__pycache__")
        shutil.copytree(ROOT / "export" / "l2norm", PACKAGE, ignore=ignored, dirs_exist_ok=True)
        paths = str(PACKAGE.parent), os.environ.get("PYTHONPATH")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    summary = folder / "summary.json"
    earlier, results = json.loads(summary.read_text()) if summary.exists() else {}, {}
    deadline = time.monotonic()
    for name in arguments.parts or names:
        commands, seconds = parts(folder)[name]
        deadline += seconds * arguments.patience  # Time that a part leaves goes to the next.
        # PyTorch's allocator would hide an overrun inside one of its large blocks.
        extra = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if name == "memcheck" else {}
        with (folder / f"{name}.log").open("w") as log:
            results[name] = run_part(
                commands, deadline - time.monotonic(), log, environment | extra
            )
        last_lines = Path(log.name).read_text(errors="replace").splitlines()[-1:]
        print(f"{name}: {results[name]} ({log.name})", *last_lines, sep="\n  ", flush=True)
        summary.write_text(json.dumps(earlier | results, indent=1))
        if name == "build" and results[name] != "passed":
            break
    return any(result != "passed" for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
