"""`nox` sets up and runs every test. `nox --list` shows the other sessions."""

import os
import shutil
import tempfile
from pathlib import Path

import nox

PROJECT = nox.project.load_toml("pyproject.toml")
EXTRAS = PROJECT["project"]["optional-dependencies"]
TESTED_EXTRAS = ("cpu", "torch", "chart", "tensorrt-rtx")
ARM_TOOLS = {
    "aarch64-linux-gnu-g++": "g++-aarch64-linux-gnu",
    "qemu-aarch64": "qemu-user",
    "qemu-x86_64": "qemu-user",
}
SCRATCH = tempfile.TemporaryDirectory()


def install(session: nox.Session, group: str, *requirements: str) -> None:
    session.install("--no-compile", *requirements, *nox.project.dependency_groups(PROJECT, group))


def provide_nvcc(session: nox.Session) -> None:
    """The machine's own, or else NVIDIA's from PyPI."""
    if shutil.which("nvcc"):
        return
    session.install("cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*")
    [toolkit] = Path(session.virtualenv.location).glob("lib/*/site-packages/nvidia/cu13")
    session.env["PATH"] = f"{toolkit / 'bin'}{os.pathsep}{os.environ['PATH']}"
    session.env["LIBRARY_PATH"] = str(toolkit / "lib")


def install_wheel(session: nox.Session, group: str, *extras: str) -> None:
    """Test what users install. The sessions of one run share one build."""
    folder = Path(SCRATCH.name)
    if not any(folder.glob("*.whl")):
        provide_nvcc(session)
        strict = {"CMAKE_ARGS": "-DCMAKE_COMPILE_WARNING_AS_ERROR=ON"}
        session.run("python", "-m", "pip", "wheel", "--no-deps", "-qw", folder, ".", env=strict)
    [wheel] = folder.glob("*.whl")
    session.env["L2NORM_WHEEL"] = str(wheel)
    install(session, group, f"{wheel}[{','.join(extras)}]")
    session.install("--no-deps", "--force-reinstall", str(wheel))  # in a reused environment


def pytest(session: nox.Session, markers: str, *options: str) -> None:
    parallel = ["-n", "auto", "--dist", "worksteal"]
    session.run("pytest", *parallel, "-rsfE", "-m", markers, *options, *session.posargs)


def has_arm_tools(session: nox.Session) -> bool:
    missing = [package for tool, package in ARM_TOOLS.items() if not shutil.which(tool)]
    if missing and os.geteuid() == 0 and shutil.which("apt-get"):
        session.run("apt-get", "update", "-qq", external=True)
        session.run("apt-get", "install", "-qqy", *missing, external=True)
    elif missing:
        session.warn(f"No emulated CPU is tested. That needs: apt-get install {' '.join(missing)}")
        return False
    return True


@nox.session
def tests(session: nox.Session) -> None:
    """The installed wheel, on the newest ONNX Runtime."""
    install_wheel(session, "test", *TESTED_EXTRAS)
    pytest(session, "not (training_api or huge or sanitizers or arm)")


@nox.session(default=False)
def other_builds(session: nox.Session) -> None:
    """The native code again: under the sanitizers, and on emulated ARM64 and older x86 CPUs."""
    install_wheel(session, "test", *TESTED_EXTRAS)
    pytest(session, "sanitizers or arm" if has_arm_tools(session) else "sanitizers")


@nox.session
def training(session: nox.Session) -> None:
    """The training API, and the library again, on ONNX Runtime 1.19.2 (Python 3.12 at most)."""
    install_wheel(session, "test-base", "train", "torch")
    left_out = ("cli", "exporter", "graph/test_tools.py", "trt", "verify")
    need_other_packages = [f"--ignore=runtime_tests/{name}" for name in left_out]
    pytest(session, "training_api or every_onnxruntime", *need_other_packages)


@nox.session(default=False)
def newest_torch(session: nox.Session) -> None:
    """Exporting and the PyTorch op, on the newest PyTorch in place of the pinned one."""
    install_wheel(session, "test-models", "cpu", "torch")
    session.run("python", "-c", "import torch; print('torch', torch.__version__)")
    folders = [
        f"runtime_tests/{name}" for name in ("exporter", "torch_op", "training/test_twins.py")
    ]
    pytest(session, "not training_api", *folders)


@nox.session(default=False)
def lint(session: nox.Session) -> None:
    """ruff, mypy, clang-format and clang-tidy."""
    extras = (requirement for name in ("cpu", "torch", "chart") for requirement in EXTRAS[name])
    install(session, "lint", *PROJECT["project"]["dependencies"], *extras)
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    native = [
        path
        for folder in ("plugin", "runtime_tests", "examples")
        for path in Path(folder).rglob("*")
        if path.suffix in (".c", ".cc", ".h", ".cu", ".cuh")
    ]
    session.run("clang-format", "--dry-run", "--Werror", *native)
    provide_nvcc(session)
    flags = ["-GNinja", "-DL2NORM_CUDA=OFF", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
    # Between them, these two compile the CPU code and, as host code, the CUDA kernels.
    for project in ("runtime_tests/native/runner", "runtime_tests/cuda/emulator"):
        build = Path(session.create_tmp(), Path(project).name)
        session.run("cmake", "-S", project, "-B", build, *flags, silent=True)
        session.run("run-clang-tidy.py", "-quiet", "-p", build)


@nox.session(default=False)
def matrix(session: nox.Session) -> None:
    """Print every back end's worst errors."""
    install_wheel(session, "test", *TESTED_EXTRAS)
    session.run("python", "-m", "runtime_tests.parity", *session.posargs)


@nox.session(default=False)
def slow(session: nox.Session) -> None:
    """Tensors of more than 2³¹ elements, and the planted faults."""
    install_wheel(session, "test", *TESTED_EXTRAS)
    session.run("pytest", "-m", "huge and not gpu")
    session.run("python", "-m", "runtime_tests.planted_faults")
