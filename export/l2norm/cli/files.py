"""The files that commands write."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from l2norm.errors import L2NormError


def check_output(output: Path, source: Path | None) -> None:
    is_source = source and source.exists() and output.exists() and output.samefile(source)
    if is_source or (output.exists() and not output.is_file()):
        raise L2NormError(f"cannot write {str(output)!r}: it is a folder, a device or the model")


@contextmanager
def replacing(output: Path, source: Path | None) -> Iterator[Path]:
    """A file that takes the output's place at the end. A bad output fails before the long work."""
    check_output(output, source)
    try:
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=".l2norm-") as folder:
            yield (staged := Path(folder, output.name))
            staged.replace(output)
    except OSError as error:
        raise L2NormError(f"cannot write {str(output)!r}: {error.strerror or error}") from error
