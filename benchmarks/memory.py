"""The peak memory of a training step, on Linux."""

import multiprocessing
import re
from collections.abc import Callable
from pathlib import Path

Opener = Callable[..., Callable[[], object]]


def _megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) * 1024 / 1e6


def _peak(open_step: Opener, arguments: tuple[object, ...]) -> float:
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _megabytes("VmRSS")
    step = open_step(*arguments)
    for _ in range(3):
        step()
    return _megabytes("VmHWM") - before


def peak_megabytes(open_step: Opener, *arguments: object) -> float:
    """What loading and a few steps add to a new process's resident memory, at their highest."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_peak, (open_step, arguments))
