"""The hardware and versions that a measurement belongs to."""

import os
import platform
import sys
from importlib import metadata
from typing import Any

import cpuinfo

from l2norm.native import cpu

_FRAMEWORKS = ("onnxruntime", "torch", "openvino", "numpy")


def describe() -> dict[str, Any]:
    """The versions are those of the frameworks that this process has loaded."""
    versions = {
        name: str(sys.modules[name].__version__) for name in _FRAMEWORKS if name in sys.modules
    }
    return {
        "processor": cpuinfo.get_cpu_info().get("brand_raw", platform.machine()),
        "cores": os.cpu_count(),
        "instruction_set": cpu.instruction_sets()[0],
        "system": f"{platform.system()} {platform.machine()}",
        "versions": {"l2norm": metadata.version("l2norm"), **versions},
    }


def summary(machine: dict[str, Any]) -> str:
    """One line for what `describe` returned."""
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return "{processor}, {cores} cores, {instruction_set}, {system}; ".format(**machine) + versions
