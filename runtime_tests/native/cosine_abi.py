"""ctypes declarations of the cosine's C function, which the package itself does not call."""

import ctypes
import functools
from collections.abc import Sequence

from l2norm import spec
from l2norm.native import cpu, describe


class CosineProblem(ctypes.Structure):
    """`l2norm_cosine_problem`."""

    _fields_ = (
        ("type", ctypes.c_int32),
        ("a_rank", ctypes.c_int64),
        ("b_rank", ctypes.c_int64),
        ("a_shape", ctypes.POINTER(ctypes.c_int64)),
        ("b_shape", ctypes.POINTER(ctypes.c_int64)),
        ("first_axis", ctypes.c_int64),
        ("axis_count", ctypes.c_int64),
        *((name, ctypes.c_double) for name in (*spec.EPSILONS, "min_product")),
    )


def describe_cosine(
    type_name: str,
    a_shape: Sequence[int],
    b_shape: Sequence[int],
    attributes: spec.Attributes,
    min_product: float = 0.0,
) -> CosineProblem:
    longer = max(a_shape, b_shape, key=len)
    span = spec.axis_span(attributes.axes, len(longer))
    return CosineProblem(
        describe(type_name, longer, attributes).type,
        len(a_shape),
        len(b_shape),
        *((ctypes.c_int64 * len(shape))(*shape) for shape in (a_shape, b_shape)),
        span.start,
        len(span),
        *attributes.epsilons,
        min_product,
    )


@functools.cache
def cosine_function():
    function, pool = cpu.library().l2norm_cpu_cosine_similarity, ctypes.POINTER(cpu.ThreadPool)
    function.argtypes = [ctypes.POINTER(CosineProblem), *[ctypes.c_void_p] * 3, pool]
    function.restype = ctypes.c_char_p
    return function
