"""A Python for Windows, run by Wine."""

import os
import sys

from runtime_tests import builds

PYTHON = "3.11"
ZIG = sys.executable, "-m", "ziglang"
TARGET = "-target", "x86_64-windows-gnu", "-O3", "-s"
# Libraries written in Rust ask for this function, which Wine 8 lacks.
PROCESS_PRNG = """
unsigned char SystemFunction036(void* bytes, unsigned long count);
__declspec(dllexport) int ProcessPrng(void* bytes, unsigned long long count) {
  return SystemFunction036(bytes, count);
}
"""


class WindowsPython:
    """An installation in `folder`."""

    def __init__(self, folder):
        self.home = folder / "python"
        self.packages = self.home / "Lib" / "site-packages"
        self.variables = {
            "PYTHONPATH": "",
            "WINEPREFIX": str(folder / "wine"),
            "WINEDEBUG": "-all",
            # No offer to install .NET or a browser. NumPy needs Microsoft's own C runtime.
            "WINEDLLOVERRIDES": "mscoree,mshtml=;ucrtbase=n,b",
        }

    def create(self):
        fetch = builds.ROOT / "cmake" / "fetch_conda.py"
        builds.run(sys.executable, fetch, "--platform=win-64", self.home, f"python {PYTHON}.*")
        builds.run("wine", "winecfg", "-v", "win10", env=os.environ | self.variables)
        source = self.home / "bcryptprimitives.c"
        source.write_text(PROCESS_PRNG)
        builds.run(*ZIG, "cc", *TARGET, "-shared", source, "-o", source.with_suffix(".dll"))

    def install(self, *requirements):
        """pip reads environment markers as on Linux, so name what only Windows requires."""
        target = [f"--target={self.packages}", f"--python-version={PYTHON}"]
        target += ["--platform=win_amd64", "--only-binary=:all:", "--no-compile", "--upgrade"]
        builds.run(sys.executable, "-m", "pip", "install", *target, *requirements)

    def run(self, *arguments, **options):
        """What it prints. Its input is an empty pipe, whatever the tests' own is."""
        command = "wine", self.home / "python.exe", *arguments
        return builds.run(*command, env=os.environ | self.variables, input="", **options)
