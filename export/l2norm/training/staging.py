"""Writing files so that a failure leaves the earlier ones whole."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from l2norm.errors import L2NormError


@contextmanager
def staged(directory: Path) -> Iterator[Path]:
    """A scratch folder, whose files move into `directory` once all are complete."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory, prefix=".l2norm-") as scratch:
            yield Path(scratch)
            moves = {file: directory / file.name for file in Path(scratch).iterdir()}
            for file, target in moves.items():
                if target.exists() and not target.is_file():
                    raise L2NormError(f"cannot write {str(target)!r}: it is a folder or a device")
                with file.open("r+b") as written:
                    os.fsync(written.fileno())
                if target.exists():
                    shutil.copymode(target, file)
            for file, target in moves.items():
                file.replace(target)
    except OSError as error:
        raise L2NormError(f"cannot write in {str(directory)!r}: {error}") from error
