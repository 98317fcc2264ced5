"""What the CPU and CUDA libraries' C ABIs share."""

import ctypes
from collections.abc import Sequence

from l2norm import spec
from l2norm.errors import L2NormError


class Problem(ctypes.Structure):
    """`l2norm_problem` of l2norm_problem.h."""

    _fields_ = (
        ("type", ctypes.c_int32),
        ("outer", ctypes.c_int64),
        ("length", ctypes.c_int64),
        ("inner", ctypes.c_int64),
        ("scale_count", ctypes.c_int64),
        *((name, ctypes.c_double) for name in spec.EPSILONS),
    )


def describe(
    type_name: str, shape: Sequence[int], attributes: spec.Attributes, scale_count: int = 0
) -> Problem:
    if type_name not in spec.TYPES:
        raise L2NormError(f"the type must be one of {', '.join(spec.TYPES)}, got {type_name}")
    extents = spec.collapse(shape, attributes.axes)
    return Problem(spec.TYPES[type_name], *extents, scale_count, *attributes.epsilons)


def check(error: bytes | None) -> None:
    """Raise what a function of the C ABI returned, if anything."""
    if error:
        raise L2NormError(error.decode())
