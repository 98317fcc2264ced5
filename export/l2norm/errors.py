"""Errors whose message is written for the user."""

from collections.abc import Iterator
from contextlib import contextmanager


class L2NormError(ValueError):
    """Bad input or a missing part. The message names the thing and the cause."""


class MissingExtraError(L2NormError, ImportError):
    """An optional package is not installed. The message says how to get it."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of an optional package, so that its absence names the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"the package {error.name!r} is not installed. It comes with l2norm's {extra!r} "
            f'extra: run pip install ".[{extra}]" in the l2norm checkout'
        ) from error
