"""The peak memory of a training step, on Linux."""

import multiprocessing
from collections.abc import Callable
from functools import partial

from l2norm.bench.memory import added_megabytes


def peak_megabytes(open_step: Callable[..., Callable[[], object]], *arguments: object) -> float:
    """What loading and a few steps add to a new process's resident memory, at their highest."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(added_megabytes, (partial(open_step, *arguments),))
