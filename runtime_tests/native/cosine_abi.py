"""ctypes declarations of the cosines' C functions, which the package itself does not call."""

import ctypes
import functools
from collections.abc import Sequence

from l2norm import spec
from l2norm.native import cpu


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
        spec.COSINE_INPUT_TYPES[type_name],
        len(a_shape),
        len(b_shape),
        *((ctypes.c_int64 * len(shape))(*shape) for shape in (a_shape, b_shape)),
        span.start,
        len(span),
        *attributes.epsilons,
        min_product,
    )


@functools.cache
def cosine_function(prefix=""):
    """With the prefix "mixed_" or "pairwise_", B's type follows the problem."""
    function = getattr(cpu.library(), f"l2norm_cpu_{prefix}cosine_similarity")
    b_type, pool = [ctypes.c_int32] * bool(prefix), ctypes.POINTER(cpu.ThreadPool)
    function.argtypes = [ctypes.POINTER(CosineProblem), *b_type, *[ctypes.c_void_p] * 3, pool]
    function.restype = ctypes.c_char_p
    return function


def function_for(pair):
    """A function of the problem, the three tensors and the pool."""
    if pair.op == spec.COSINE and len(set(pair.input_types)) == 1:
        return cosine_function()
    function = cosine_function("mixed_" if pair.op == spec.COSINE else "pairwise_")
    b_type = spec.COSINE_INPUT_TYPES[pair.input_types[1]]
    return lambda problem, *others: function(problem, b_type, *others)
