"""Peak memory, as Linux reports it. Each session is measured in a new process."""

import json
import math
import multiprocessing
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnxruntime.datasets import get_example

from l2norm.bench.sessions import cpu_session
from l2norm.errors import L2NormError

_RUNS = 3  # ONNX Runtime plans its buffers anew after the first run.


class Session(NamedTuple):
    """A model on the CPU, and the .npz file whose arrays are its inputs, in order."""

    model: str
    inputs: str
    threads: int
    with_library: bool


def _megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) * 1024 / 1e6


def added_megabytes(load: Callable[[], Callable[[], object]], *, mapped: bool = True) -> float:
    """What loading and a few runs add to this process's resident memory, at their highest.

    `mapped` counts the pages of files too: code, and weights that are read where they lie.
    """
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before, files = _megabytes("VmRSS"), _megabytes("RssFile")
    run = load()
    for _ in range(_RUNS):
        run()
    return _megabytes("VmHWM") - before - (0 if mapped else _megabytes("RssFile") - files)


def peak_megabytes(sessions: Sequence[Session]) -> list[float]:
    """What each session allocates above its inputs. NaN on other systems than Linux."""
    if sys.platform != "linux":
        return [math.nan] * len(sessions)
    command = [sys.executable, "-m", __name__]
    done = subprocess.run(command, input=json.dumps(sessions), capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise L2NormError(f"cannot measure the peak memory: {cause}")
    return json.loads(done.stdout)


def _measure(session: Session) -> float:
    with np.load(session.inputs) as archive:
        arrays = list(archive.values())

    def load() -> Callable[[], object]:
        loaded = cpu_session(session.model, session.threads, session.with_library)
        names = (value.name for value in loaded.get_inputs())
        return partial(loaded.run, None, dict(zip(names, arrays, strict=True)))

    return max(0, added_megabytes(load, mapped=False))


def _main() -> None:
    # A process's first session also sets up the runtime.
    cpu_session(get_example("sigmoid.onnx"), 1, with_library=True)
    peaks = []
    for fields in json.load(sys.stdin):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            peaks.append(pool.submit(_measure, Session(*fields)).result())
    json.dump(peaks, sys.stdout)


if __name__ == "__main__":
    _main()
