"""Lets a benchmark on a wide processor measure what a narrower one would run."""

import ctypes
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from l2norm import native, ort
from l2norm.bench import machine
from l2norm.native import cpu

Option = Annotated[str | None, typer.Option(help="For example avx2. The widest by default.")]


def choose(name: str | None) -> None:
    """Call it before PyTorch or OpenVINO is imported. ONNX Runtime's own kernels have no switch."""
    if name is None:
        return
    use = ctypes.CDLL(str(ort.library_path())).l2norm_ort_use_instruction_set
    use.restype = ctypes.c_char_p
    native.check(use(name.encode()))
    if name != cpu.instruction_sets()[0]:
        os.environ["ATEN_CPU_CAPABILITY"] = "avx2" if name == "avx2" else "default"
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2" if name == "avx2" else "SSE41"
        # Inductor would reuse code that it wrote for wider vectors, and give wrong results.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path("build", "inductor", name).absolute())


def describe_machine(name: str | None) -> dict[str, Any]:
    return machine.describe() | ({"instruction_set": name} if name else {})
