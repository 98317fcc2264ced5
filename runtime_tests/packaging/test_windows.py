"""The Windows wheel, installed into a Python for Windows and run by Wine."""

import shutil

import onnxruntime
import pytest

from l2norm.native import cpu
from runtime_tests import builds
from runtime_tests.native import runner
from runtime_tests.native.runner import checks
from runtime_tests.packaging import wine

pytestmark = pytest.mark.wine

# None of these may need PyTorch.
UNDER_WINE = [
    "runtime_tests/native/test_contract.py",
    "runtime_tests/packaging/everyday_use.py",
    "runtime_tests/stored/test_stored_model.py",
    "runtime_tests/test_oracle.py",
    "runtime_tests/test_portability.py",
    "runtime_tests/test_staging.py",
]
# Debian's `wine` is a script, which qemu cannot start.
WINE_PROGRAM = "/usr/lib/wine/wine64"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows")
    python = wine.WindowsPython(folder)
    python.create()
    runtime = f"onnxruntime=={onnxruntime.__version__}"
    python.install(f"{builds.wheel('win_amd64')}[cpu]", runtime, "pytest", "colorama")
    return python


@pytest.fixture(scope="module")
def program(python):
    """Linked as a C user would link, to the wheel's import library."""
    folder = python.packages / "l2norm" / "lib"
    shutil.copy(folder / "l2norm.dll", python.home)
    compiler = *wine.ZIG, "c++", *wine.TARGET
    return runner.linked(compiler, folder / "l2norm.lib", python.home / "runner.exe")


def test_it_finds_every_instruction_set_of_this_machine(python):
    code = "from l2norm.native import cpu; print(*cpu.instruction_sets())"
    assert python.run("-c", code).split() == cpu.instruction_sets()


def test_the_tests_pass_there(python):
    options = "-q", "-p", "no:cacheprovider", "--tb=short", "-rsfE"
    python.run("-m", "pytest", *options, *UNDER_WINE, cwd=builds.ROOT)


@checks.on_older_x86
def test_the_library_on_an_older_x86(python, program, processor, monkeypatch):
    # Otherwise Wine starts itself again, outside the emulator.
    for name, value in (python.variables | {"WINELOADERNOEXEC": "1"}).items():
        monkeypatch.setenv(name, value)
    checks.check_older_x86(processor, WINE_PROGRAM, program)
