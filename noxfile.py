"""`nox` sets up and runs every test. `nox --list` shows the other sessions."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import nox

PROJECT = nox.project.load_toml("pyproject.toml")
EXTRAS = PROJECT["project"]["optional-dependencies"]
TESTED_EXTRAS = ("cpu", "torch", "chart", "tensorrt-rtx")
EMULATION_TOOLS = {
    "aarch64-linux-gnu-g++": "g++-aarch64-linux-gnu",
    "qemu-aarch64": "qemu-user",
    "qemu-x86_64": "qemu-user",
    "riscv64-linux-gnu-g++": "g++-riscv64-linux-gnu",
    "wine": "wine wine64",
}
DIST = Path("dist").absolute()
GLIBC = 28
# This wheel is built by GCC, as a source build is, because nvcc supports it as its host compiler.
LINUX = f"manylinux_2_{GLIBC}_x86_64"
LINUX_COMPILER = ("gxx_impl_linux-64 12.4.*", f"sysroot_linux-64 2.{GLIBC}.*")
ZIG_TARGETS = {
    f"manylinux_2_{GLIBC}_aarch64": f"aarch64-linux-gnu.2.{GLIBC}",
    "win_amd64": "x86_64-windows-gnu",
    "macosx_11_0_arm64": "aarch64-macos.11.0",
}
PLATFORMS = (LINUX, *ZIG_TARGETS)
OLDEST_SAMPLE = (
    *(f"graph/test_{name}.py" for name in ("files", "neighbours", "old_opsets", "renamed")),
    *(f"cli/test_{name}.py" for name in ("commands", "export", "reports", "verify")),
    *(f"exporter/test_{name}.py" for name in ("epsilons", "weight_norm")),
    "graph/test_all_pairs.py",
    "stored",
    "training/test_trainer.py",
)
# The sessions of one run share each build.
built_wheels: dict[str, Path] = {}


def install(session: nox.Session, group: str, *requirements: str) -> None:
    # Modules are compiled as they are first imported. Many tests start Python, and reuse that.
    session.env["PYTHONDONTWRITEBYTECODE"] = ""
    session.install("--no-compile", *requirements, *nox.project.dependency_groups(PROJECT, group))


def installed(session: nox.Session, name: str) -> Path:
    [path] = Path(session.virtualenv.location).glob(f"lib/*/site-packages/{name}")
    return path


def provide_nvcc(session: nox.Session) -> str:
    """The machine's own, or else NVIDIA's from PyPI."""
    if nvcc := shutil.which("nvcc"):
        return nvcc
    session.install("cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*")
    toolkit = installed(session, "nvidia/cu13")
    session.env["PATH"] = f"{toolkit / 'bin'}{os.pathsep}{os.environ['PATH']}"
    session.env["LIBRARY_PATH"] = str(toolkit / "lib")
    return str(toolkit / "bin" / "nvcc")


def provide_onnxruntime_gpu(session: nox.Session) -> None:
    """In a folder of its own, since it has the import name of the CPU's package."""
    folder = Path(session.create_tmp(), "onnxruntime-gpu").absolute()
    session.install("--no-deps", "--upgrade", "--target", str(folder), "onnxruntime-gpu")
    session.env["ONNXRUNTIME_GPU_DIR"] = str(folder)


def toolchain(session: nox.Session, platform: str) -> dict[str, str]:
    """Install the compilers for a wheel, and return the CMake definitions that choose them."""
    if platform in ZIG_TARGETS:
        install(session, "cross-build")
        return {
            "CMAKE_TOOLCHAIN_FILE": str(Path("cmake/zig.cmake").absolute()),
            "ZIG": str(installed(session, "ziglang/zig")),
            "ZIG_TARGET": ZIG_TARGETS[platform],
            "L2NORM_CUDA": "OFF",
        }
    prefix = session.cache_dir.absolute() / "gcc"
    session.run("python", "cmake/fetch_conda.py", prefix, *LINUX_COMPILER)
    # This file would make every library search the compiler's folder on the user's machine.
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        specs.unlink()
    compiler = str(prefix / "bin" / "x86_64-conda-linux-gnu-g++")
    return {
        "CMAKE_CXX_COMPILER": compiler,
        "CMAKE_CUDA_COMPILER": provide_nvcc(session),
        "CMAKE_CUDA_HOST_COMPILER": compiler,
        # The oldest systems that the wheel serves have older ones.
        "CMAKE_SHARED_LINKER_FLAGS": "-static-libstdc++ -static-libgcc",
        "L2NORM_CUDA": "ON",
    }


def audit(session: nox.Session, wheel: Path) -> None:
    """auditwheel adds the tag of the oldest glibc that will do. None may be newer than ours."""
    folder = wheel.with_name("audited")
    # One empty library names TensorRT-RTX on purpose: see plugin/tensorrt/CMakeLists.txt.
    options = "--exclude", "libtensorrt_rtx.so.1", "-w", folder
    session.run("auditwheel", "repair", *options, wheel, silent=True)
    [audited] = folder.iterdir()
    if max(map(int, re.findall(r"manylinux_2_(\d+)", audited.name))) > GLIBC:
        session.error(f"{wheel.name} needs a newer system than it says: {audited.name}")


def build_wheel(session: nox.Session, platform: str) -> Path:
    """Build it with pip, as a user would, check it, and put it in dist/."""
    if platform in built_wheels:
        return built_wheels[platform]
    install(session, "wheels")
    definitions = {**toolchain(session, platform), "CMAKE_COMPILE_WARNING_AS_ERROR": "ON"}
    settings = [f"-Ccmake.define.{name}={value}" for name, value in definitions.items()]
    settings.append(f"-Cwheel.tags=py3-none-{platform}")
    with tempfile.TemporaryDirectory() as folder:
        session.run("python", "-m", "pip", "wheel", "--no-deps", "-qw", folder, *settings, ".")
        [wheel] = Path(folder).glob("*.whl")
        if platform.startswith("manylinux"):
            audit(session, wheel)
        session.run("twine", "check", "--strict", wheel)
        session.run("check-wheel-contents", wheel)
        DIST.mkdir(exist_ok=True)
        built_wheels[platform] = Path(shutil.copy(wheel, DIST))
    return built_wheels[platform]


def install_wheel(session: nox.Session, group: str, *extras: str) -> None:
    """Test what users install."""
    wheel = build_wheel(session, LINUX)
    install(session, group, f"{wheel}[{','.join(extras)}]")
    session.install("--no-deps", "--force-reinstall", str(wheel))  # in a reused environment


def pytest(session: nox.Session, markers: str, *options: str) -> None:
    parallel = ["-n", "auto", "--dist", "worksteal"]
    session.run("pytest", *parallel, "-rsfE", "-m", markers, *options, *session.posargs)


def has_emulators(session: nox.Session) -> bool:
    missing = " ".join(names for tool, names in EMULATION_TOOLS.items() if not shutil.which(tool))
    if missing and os.geteuid() == 0 and shutil.which("apt-get"):
        session.run("apt-get", "update", "-qq", external=True)
        session.run("apt-get", "install", "-qqy", *missing.split(), external=True)
    elif missing:
        session.warn(f"Nothing emulated is tested. That needs: apt-get install {missing}")
        return False
    return True


@nox.session(default=False)
def wheels(session: nox.Session) -> None:
    """Build every platform's wheel into dist/, or those whose tags are given."""
    if unknown := set(session.posargs) - set(PLATFORMS):
        session.error(f"There is no wheel for {', '.join(unknown)}. Choose from {PLATFORMS}.")
    for platform in session.posargs or PLATFORMS:
        build_wheel(session, platform)


@nox.session
def tests(session: nox.Session) -> None:
    """The installed wheel, on the newest ONNX Runtime."""
    install_wheel(session, "test", *TESTED_EXTRAS)
    provide_nvcc(session)
    provide_onnxruntime_gpu(session)
    pytest(session, "not (training_api or huge or sanitizers or arm or wheels or wine)")


@nox.session(default=False)
def other_builds(session: nox.Session) -> None:
    """The native code again: under the sanitizers, on emulated CPUs, and in the other wheels."""
    install_wheel(session, "test", *TESTED_EXTRAS)
    for platform in ZIG_TARGETS:
        build_wheel(session, platform)
    emulated = "or arm or wine" if has_emulators(session) else ""
    pytest(session, f"sanitizers or wheels {emulated}")


@nox.session
def training(session: nox.Session) -> None:
    """The training API, and the library again, on ONNX Runtime 1.19.2 (Python 3.12 at most)."""
    install_wheel(session, "test-base", "train", "torch")
    left_out: tuple[str, ...] = ("cli", "exporter", "packaging", "trt", "verify")
    left_out += ("graph/test_tools*", "training/test_step_losses.py")
    need_other_packages = [f"--ignore-glob=runtime_tests/{name}" for name in left_out]
    pytest(session, "training_api or every_onnxruntime", *need_other_packages)


@nox.session(default=False)
def oldest(session: nox.Session) -> None:
    """A sample of the tests, on the lowest version of each dependency that we allow."""
    extras = (requirement for name in ("cpu", "torch", "chart") for requirement in EXTRAS[name])
    floors = [text.replace(">=", "==") for text in (*PROJECT["project"]["dependencies"], *extras)]
    install(session, "test-runner", *floors, str(build_wheel(session, LINUX)))
    # The oldest ONNX Runtime cannot run that test's stock file.
    left_out = "--deselect=runtime_tests/cli/test_verify.py::test_other_types[double]"
    sample = (f"runtime_tests/{name}" for name in OLDEST_SAMPLE)
    pytest(session, "not training_api", left_out, *sample)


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
    provide_onnxruntime_gpu(session)
    session.run("python", "-m", "runtime_tests.parity", *session.posargs)


@nox.session(default=False)
def slow(session: nox.Session) -> None:
    """Tensors of more than 2³¹ elements, and the planted faults."""
    install_wheel(session, "test", *TESTED_EXTRAS)
    session.run("pytest", "-m", "huge and not gpu")
    session.run("python", "-m", "runtime_tests.planted_faults")
