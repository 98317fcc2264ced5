"""Errors whose message is written for the user."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class L2NormError(ValueError):
    """Bad input or a missing part. The message names the thing and the cause."""


class MissingExtraError(L2NormError, ImportError):
    """An optional package is not installed. The message says how to get it."""


def first_cause(error: BaseException) -> BaseException:
    """Libraries bury the error that names the fault under layers of their own."""
    return first_cause(error.__cause__) if error.__cause__ else error


@contextmanager
def failing_to(action: str, path: Path, *kinds: type[Exception]) -> Iterator[None]:
    """Name the file in an OSError, and in errors of these other kinds."""
    caught: tuple[type[Exception], ...] = (OSError, *kinds)
    try:
        yield
    except caught as error:
        cause = getattr(error, "strerror", None) or error
        raise L2NormError(f"cannot {action} {str(path)!r}: {cause}") from error


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of an optional package, so that its absence names the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        from l2norm.extras import install_command

        raise MissingExtraError(
            f"the package {error.name!r} is not installed. It comes with l2norm's {extra!r} "
            f"extra: run {install_command(extra)}"
        ) from error
