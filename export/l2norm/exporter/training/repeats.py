"""The trial of both ways of training: a graph repeats one call, so every call must be alike."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from l2norm.exporter.python_state import Snapshot


class Change(NamedTuple):
    culprit: str | None  # the path of a Python value, if one was found
    is_endless: bool  # whether each call changes it


def first_change(
    run: Callable[[bool], list[Tensor]], snapshot: Callable[[], Snapshot], tolerance: float = 1e-6
) -> Change | None:
    """What makes a later call differ from the first, if anything. The state is restored.

    `run(False)` gives the results for the example, and `run(True)` for another batch.
    """

    def is_repeated() -> bool:
        later = run(False)
        pairs = zip(first, later, strict=False)
        return len(first) == len(later) and all(same(*pair, tolerance) for pair in pairs)

    with (before := snapshot()).restored():
        first, after_one = run(False), snapshot()
        is_same, kept = is_repeated(), before.first_difference(after_one)
        if changing := after_one.first_difference(snapshot()):
            return Change(changing, is_endless=True)
    # A cache or a kept activation is harmless, if what another batch left there does not count.
    if kept and is_same:
        with before.restored():
            run(True)
            is_same = is_repeated()
    return None if is_same else Change(kept, is_endless=False)


def changed(tensor: Tensor) -> Tensor:
    """For another batch, whose probabilities, ids and labels are still valid."""
    return tensor * 0.75 if tensor.is_floating_point() else tensor


def same(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Up to that share of the largest element."""
    first, second = first.to_dense(), second.to_dense()
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    largest = first.nan_to_num(0, 0, 0).abs().max() if tolerance and first.numel() else 0
    return first.allclose(second, 0, tolerance * float(largest), equal_nan=True)
