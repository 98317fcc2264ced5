"""ctypes declarations of l2norm.h."""

import ctypes
import functools
import itertools
from typing import Any

from l2norm.native import Problem, check, require_library


class ThreadPool(ctypes.Structure):
    """`l2norm_thread_pool`."""

    _fields_ = (("parallel_for", ctypes.c_void_p), ("context", ctypes.c_void_p))


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(require_library("l2norm")))
    problem, pool = ctypes.POINTER(Problem), ctypes.POINTER(ThreadPool)
    signatures: dict[str, list[Any]] = {
        "l2norm_cpu_forward": [problem, *[ctypes.c_void_p] * 3, pool],
        "l2norm_cpu_backward": [problem, *[ctypes.c_void_p] * 5, pool],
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
