"""ctypes declarations of l2norm.h."""

import ctypes
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from l2norm import spec
from l2norm.native import Problem, check, describe, require_library


class ThreadPool(ctypes.Structure):
    """`l2norm_thread_pool`."""

    _fields_ = (("parallel_for", ctypes.c_void_p), ("context", ctypes.c_void_p))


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
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(require_library("l2norm")))
    problem, pool = ctypes.POINTER(Problem), ctypes.POINTER(ThreadPool)
    signatures: dict[str, list[Any]] = {
        "l2norm_cpu_forward": [problem, *[ctypes.c_void_p] * 3, pool],
        "l2norm_cpu_backward": [problem, *[ctypes.c_void_p] * 5, pool],
        "l2norm_cpu_cosine_similarity": [
            ctypes.POINTER(CosineProblem),
            *[ctypes.c_void_p] * 3,
            pool,
        ],
        "l2norm_cpu_instruction_set": [ctypes.c_int32],
        "l2norm_cpu_use_instruction_set": [ctypes.c_char_p],
    }
    for name, arguments in signatures.items():
        function = getattr(loaded, name)
        function.argtypes, function.restype = arguments, ctypes.c_char_p
    return loaded


def instruction_sets() -> list[str]:
    """Those that this machine can run, widest first. The first is the default."""
    names = map(library().l2norm_cpu_instruction_set, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def use_instruction_set(name: str) -> None:
    check(library().l2norm_cpu_use_instruction_set(name.encode()))
