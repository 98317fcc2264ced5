"""Every file is written aside and then renamed, so a failure leaves the earlier file whole."""

import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from l2norm.errors import L2NormError, failing_to

_PREFIX = ".l2norm-"
_SCRATCH = f"{_PREFIX}{'[0-9a-f]' * 32}"
_IS_WINDOWS = sys.platform == "win32"
# On Windows, a file would keep a private folder's permissions after it has moved out.
_SCRATCH_MODE = 0o777 if _IS_WINDOWS else 0o700


@contextmanager
def staged(directory: Path) -> Iterator[Path]:
    """A scratch folder, whose files move into `directory` once all are complete."""
    with failing_to("write", directory):
        directory.mkdir(parents=True, exist_ok=True)
        with _scratch_folder(directory) as scratch:
            yield scratch
            publish(*((file, directory / file.name) for file in sorted(scratch.iterdir())))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file that takes the place of `path` at the end. A bad path fails before the long work."""
    with scratch_beside(path) as scratch:
        yield scratch / path.name
        publish((scratch / path.name, path))


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A scratch folder from which a file can be renamed to `path`."""
    with failing_to("write", path):
        _check_target(path)
        with _scratch_folder(path.parent) as scratch:
            yield scratch


def publish(*moves: tuple[Path, Path]) -> None:
    """Rename each file to its target, in order, once all of them are on the disk."""
    for file, target in moves:
        _check_target(target)
        sync(file)
        if target.exists():
            shutil.copymode(target, file)
    for file, target in moves:
        file.replace(target)
        with suppress(OSError):  # Windows and some network file systems cannot sync a folder.
            _sync_folder(target.parent)


def sync(file: Path) -> None:
    with file.open("r+b") as written:
        os.fsync(written.fileno())


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _check_target(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise L2NormError(f"cannot write {str(path)!r}: it is a folder or a device, not a file")
    if _IS_WINDOWS and path.exists() and (obstacle := _why_windows_keeps(path)):
        raise L2NormError(f"cannot write {str(path)!r}: it is {obstacle}")


def _why_windows_keeps(file: Path) -> str | None:
    """Found out before any file moves, since a set of files must not be half replaced."""
    if not os.access(file, os.W_OK):
        return "read-only"
    try:
        file.rename(file)
    except PermissionError:
        return "open in a program, or protected"
    return None


@contextmanager
def _scratch_folder(directory: Path) -> Iterator[Path]:
    """Each has a lock, which the system frees if its process is killed. The next writer tidies."""
    directory.stat()  # FileLock would create a missing folder.
    for abandoned in [*directory.glob(_SCRATCH), *directory.glob(f"{_SCRATCH}.lock")]:
        with suppress(OSError), _owning(abandoned.with_suffix(".lock"), timeout=0):
            pass
    with _owning(directory / f"{_PREFIX}{uuid.uuid4().hex}.lock", timeout=-1) as folder:
        folder.mkdir(_SCRATCH_MODE)
        yield folder


@contextmanager
def _owning(lock: Path, timeout: float) -> Iterator[Path]:
    """Hold the lock, and at the end remove it with its folder."""
    folder = lock.with_suffix("")
    with FileLock(lock, timeout):
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):  # On Windows, releasing the lock removes it.
                lock.unlink()
