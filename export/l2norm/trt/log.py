"""TensorRT's messages go to Python's `logging`, and its errors into our exceptions."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from l2norm.errors import L2NormError
from l2norm.trt.installation import tensorrt

_LEVELS = {"WARNING": logging.WARNING, "INFO": logging.INFO, "VERBOSE": logging.DEBUG}
_listeners: dict[object, list[str]] = {}


def _record(severity: str, message: str) -> None:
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
    finally:
        del _listeners[checked]
