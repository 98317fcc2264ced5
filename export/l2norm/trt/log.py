"""TensorRT's messages go to Python's `logging`, and its errors into our exceptions."""

import functools
import logging
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from l2norm.errors import L2NormError
from l2norm.trt.installation import tensorrt

_LEVELS = {"WARNING": logging.WARNING, "INFO": logging.INFO, "VERBOSE": logging.DEBUG}
_listeners: dict[object, list[str]] = {}

# TensorRT-RTX lists an engine's kernels in this form, if the build's profiling is detailed.
_KERNEL = re.compile(r"^Name: (.*?), LayerType: (\w+)", re.MULTILINE)
_HOST_STEPS = {"shape_call", "signal", "wait", "NoOp"}
# By the thread that builds.
_kernel_lists: dict[int, list[str]] = {}
_warned: dict[int, set[str]] = {}


def _record(severity: str, message: str) -> None:
    if message.startswith("Layers:") and threading.get_ident() in _kernel_lists:
        names = (name for name, kind in _KERNEL.findall(message) if kind not in _HOST_STEPS)
        _kernel_lists[threading.get_ident()].extend(names)
    if severity == "WARNING":
        if message in (warned := _warned.get(threading.get_ident(), set())):
            return
        warned.add(message)
    level = _LEVELS.get(severity, logging.ERROR)
    if level == logging.ERROR and _listeners:
        for errors in list(_listeners.values()):
            errors.append(message)
    else:
        logging.getLogger("l2norm.trt").log(level, "%s", message)


@functools.cache
def logger() -> Any:
    """TensorRT keeps the first logger that it is given, so there is one, and it stays alive."""

    class Logger(tensorrt().ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            _record(severity.name, message)

    return Logger()


@contextmanager
def checking(failure: str) -> Iterator[Callable[[Any], Any]]:
    """Yields a function that passes a result on, or raises what was logged if it is a failure."""
    errors: list[str] = []

    def checked(result: Any) -> Any:
        if result is None or result is False:
            causes = "; ".join(list(dict.fromkeys(errors))[:3])
            raise L2NormError(f"{failure}: {causes or 'TensorRT logged no cause'}")
        return result

    _listeners[checked] = errors
    try:
        yield checked
    except TypeError as error:
        if "returned nullptr" not in str(error):  # So a builder or a runtime fails to start.
            raise
        checked(None)
    finally:
        del _listeners[checked]


@contextmanager
def listing_kernels() -> Iterator[list[str]]:
    """Yields a list that gets the names of the kernels which this thread's build logs."""
    try:
        yield _kernel_lists.setdefault(threading.get_ident(), [])
    finally:
        del _kernel_lists[threading.get_ident()]


@contextmanager
def each_warning_once() -> Iterator[None]:
    """Several builds of one model give the same warnings."""
    _warned[threading.get_ident()] = set()
    try:
        yield
    finally:
        del _warned[threading.get_ident()]
