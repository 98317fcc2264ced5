"""`nox` sets up and runs the tests that a contributor needs. `nox --list` shows the rest."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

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
LLVM_LIBRARIES = ("libcxx", "libcxxabi", "libunwind")
CUDA = "13.0.*"
# These take long, or need CUDA, another compiler or a large package. `other_tests` runs them.
LEFT_TO_CI = (
    *("cuda", "docs", "packaging", "parity", "phones", "trt"),
    *(
        f"training/{file.name}"
        for file in sorted(Path("runtime_tests/training").glob("test_*.py"))
        if file.name not in ("test_trainer.py", "test_twins.py")
    ),
    *(f"native/test_{name}.py" for name in ("arm_instructions", "other_builds")),
    *(
        f"graph/test_{name}.py"
        for name in ("emulated", "models", "other_types", "tools_on_all_pairs")
    ),
    *(f"exporter/test_{name}.py" for name in ("against_stock", "models", "search_example")),
)
OLDEST_SAMPLE = (
    *(f"graph/test_{name}.py" for name in ("files", "neighbours", "old_opsets", "renamed")),
    *(f"cli/test_{name}.py" for name in ("commands", "export", "reports", "verify")),
    *(f"exporter/test_{name}.py" for name in ("epsilons", "weight_norm")),
    "graph/test_all_pairs.py",
    "stored",
    "training/test_trainer.py",
)
# The sessions of one run share each wheel.
built_wheels: dict[str, Path] = {}


class Toolchain(NamedTuple):
    """CMake's definitions that choose it, and the licence of each library that it embeds."""

    definitions: Mapping[str, str | Path]
    notices: Mapping[str, Path]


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
    session.install(f"cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]=={CUDA}")
    toolkit = installed(session, "nvidia/cu13")
    session.env["PATH"] = f"{toolkit / 'bin'}{os.pathsep}{os.environ['PATH']}"
    session.env["LIBRARY_PATH"] = str(toolkit / "lib")
    return str(toolkit / "bin" / "nvcc")


def provide_onnxruntime_gpu(session: nox.Session) -> None:
    """In a folder of its own, since it has the import name of the CPU's package."""
    folder = Path(session.create_tmp(), "onnxruntime-gpu").absolute()
    session.install("--no-deps", "--upgrade", "--target", str(folder), "onnxruntime-gpu")
    session.env["ONNXRUNTIME_GPU_DIR"] = str(folder)


def zig_toolchain(session: nox.Session, platform: str) -> Toolchain:
    install(session, "cross-build")
    zig = installed(session, "ziglang")
    notices = {name: zig / "lib" / name / "LICENSE.TXT" for name in LLVM_LIBRARIES}
    notices["zig"] = zig / "LICENSE"
    if platform == "win_amd64":
        notices["mingw-w64"] = zig / "lib/libc/mingw/COPYING"
    definitions: dict[str, str | Path] = {
        "CMAKE_TOOLCHAIN_FILE": Path("cmake/zig.cmake").absolute(),
        "ZIG": zig / "zig",
        "ZIG_TARGET": ZIG_TARGETS[platform],
        "L2NORM_CUDA": "OFF",
    }
    return Toolchain(definitions, notices)


def gcc_toolchain(session: nox.Session, cuda: bool) -> Toolchain:
    prefix = session.cache_dir.absolute() / "gcc"
    session.run("python", "cmake/fetch_conda.py", prefix, *LINUX_COMPILER)
    # This file would make every library search the compiler's folder on the user's machine.
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        specs.unlink()
    compiler = prefix / "bin" / "x86_64-conda-linux-gnu-g++"
    notices = {"libstdc++": prefix / "share/licenses/gcc/RUNTIME.LIBRARY.EXCEPTION"}
    definitions: dict[str, str | Path] = {
        "CMAKE_CXX_COMPILER": compiler,
        # The oldest systems that the wheel serves have older ones.
        "CMAKE_SHARED_LINKER_FLAGS": "-static-libstdc++ -static-libgcc",
        "L2NORM_CUDA": "OFF",
    }
    if cuda:
        definitions["L2NORM_CUDA"] = "ON"
        definitions["CMAKE_CUDA_COMPILER"] = provide_nvcc(session)
        definitions["CMAKE_CUDA_HOST_COMPILER"] = compiler
        session.install(f"cuda-toolkit[cudart]=={CUDA}")
        notices["cuda-runtime"] = installed(session, "nvidia_cuda_runtime-*/licenses/License.txt")
    return Toolchain(definitions, notices)


def compile_wheel(session: nox.Session, platform: str, cuda: bool = True) -> Path:
    """With pip, as a user would. The objects are kept, so adding CUDA compiles nothing again."""
    install(session, "native-build")
    is_zig = platform in ZIG_TARGETS
    toolchain = zig_toolchain(session, platform) if is_zig else gcc_toolchain(session, cuda)
    folder = Path(tempfile.mkdtemp(dir=session.create_tmp())).absolute()
    for name, notice in toolchain.notices.items():
        (folder / "notices" / name).mkdir(parents=True)
        shutil.copy(notice, folder / "notices" / name)
    definitions = {
        **toolchain.definitions,
        "L2NORM_NOTICES": folder / "notices",
        "CMAKE_COMPILE_WARNING_AS_ERROR": "ON",
    }
    settings = [f"-Ccmake.define.{name}={value}" for name, value in definitions.items()]
    settings += [f"-Cwheel.tags=py3-none-{platform}", f"-Cbuild-dir=build/wheels/{platform}"]
    session.run("python", "-m", "pip", "wheel", "--no-deps", "-qw", folder, *settings, ".")
    [wheel] = folder.glob("*.whl")
    return wheel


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
    """Build it, check it, and put it in dist/."""
    if platform not in built_wheels:
        wheel = compile_wheel(session, platform)
        install(session, "wheels")
        if platform.startswith("manylinux"):
            audit(session, wheel)
        session.run("twine", "check", "--strict", wheel)
        session.run("check-wheel-contents", wheel)
        DIST.mkdir(exist_ok=True)
        built_wheels[platform] = Path(shutil.copy(wheel, DIST))
    return built_wheels[platform]


def build_release(session: nox.Session, platforms: Iterable[str]) -> None:
    for platform in platforms:
        build_wheel(session, platform)
    session.run("python", "-m", "build", "--sdist", "--outdir", DIST, silent=True)
    session.run("twine", "check", "--strict", *DIST.glob("*.tar.gz"))


def install_wheel(session: nox.Session, wheel: Path, group: str, *extras: str) -> None:
    """Test what users install."""
    install(session, group, f"{wheel}[{','.join(extras)}]")
    session.install("--no-deps", "--force-reinstall", str(wheel))  # in a reused environment


def install_everything(session: nox.Session) -> None:
    install_wheel(session, build_wheel(session, LINUX), "test", *TESTED_EXTRAS)
    provide_nvcc(session)
    provide_onnxruntime_gpu(session)


def in_tests(*names: str, option: str = "") -> list[str]:
    return [f"{option}runtime_tests/{name}" for name in names]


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
    """Build the sdist and every platform's wheel into dist/, or the wheels whose tags are given."""
    if unknown := set(session.posargs) - set(PLATFORMS):
        session.error(f"There is no wheel for {', '.join(unknown)}. Choose from {PLATFORMS}.")
    build_release(session, session.posargs or PLATFORMS)


@nox.session(reuse_venv=True)
def tests(session: nox.Session) -> None:
    """The quicker tests, on a wheel that has only the CPU kernels."""
    wheel = compile_wheel(session, LINUX, cuda=False)
    install_wheel(session, wheel, "test-quick", "cpu", "torch", "chart")
    pytest(session, "not (training_api or huge)", *in_tests(*LEFT_TO_CI, option="--ignore="))


@nox.session(default=False)
def other_tests(session: nox.Session) -> None:
    """All that `tests` leaves out: CUDA, large models, sanitizers, emulators and the wheels."""
    build_release(session, PLATFORMS)
    install_everything(session)
    not_emulated = "" if has_emulators(session) else " or arm or wine"
    pytest(session, f"not (training_api or huge{not_emulated})", *in_tests(*LEFT_TO_CI))


@nox.session(default=False)
def training(session: nox.Session) -> None:
    """The training API, and the library again, on ONNX Runtime 1.19.2 (Python 3.12 at most)."""
    install_wheel(session, build_wheel(session, LINUX), "test-base", "train", "torch")
    left_out: tuple[str, ...] = ("cli", "exporter", "packaging", "trt", "verify")
    left_out += ("graph/test_tools*", "training/test_step_losses.py")
    need_other_packages = in_tests(*left_out, option="--ignore-glob=")
    pytest(session, "training_api or every_onnxruntime", *need_other_packages)


@nox.session(default=False)
def oldest(session: nox.Session) -> None:
    """A sample of the tests, on the lowest version of each dependency that we allow."""
    extras = (requirement for name in ("cpu", "torch", "chart") for requirement in EXTRAS[name])
    floors = [text.replace(">=", "==") for text in (*PROJECT["project"]["dependencies"], *extras)]
    install(session, "test-runner", *floors, str(build_wheel(session, LINUX)))
    # The oldest ONNX Runtime cannot run that test's stock file.
    left_out = "--deselect=runtime_tests/cli/test_verify.py::test_other_types[double]"
    pytest(session, "not training_api", left_out, *in_tests(*OLDEST_SAMPLE))


@nox.session(default=False)
def newest_torch(session: nox.Session) -> None:
    """Exporting and the PyTorch op, on the newest PyTorch in place of the pinned one."""
    install_wheel(session, build_wheel(session, LINUX), "test-models", "cpu", "torch")
    session.run("python", "-c", "import torch; print('torch', torch.__version__)")
    pytest(session, "not training_api", *in_tests("exporter", "torch_op", "training/test_twins.py"))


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
    install_everything(session)
    session.run("python", "-m", "runtime_tests.parity", *session.posargs)


@nox.session(default=False)
def slow(session: nox.Session) -> None:
    """Tensors of more than 2³¹ elements, and the planted faults."""
    install_everything(session)
    session.run("pytest", "-m", "huge and not gpu")
    session.run("python", "-m", "runtime_tests.planted_faults")
