"""The files that commands write."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from l2norm.errors import L2NormError


def refuse_overwriting(output: Path, *sources: Path) -> None:
    if output.exists() and any(source.exists() and output.samefile(source) for source in sources):
        raise L2NormError(f"cannot write {str(output)!r}: it is the model, or holds its weights")


@contextmanager
def destination(output: Path, model: Path | None) -> Iterator[Path]:
    """A file that takes the output's place at the end, unless that would destroy the ONNX model."""
    from l2norm.graph.files import load_model, weights_files
    from l2norm.staging import replacing

    with replacing(output) as staged:
        if model and output.exists():
            refuse_overwriting(output, model, *weights_files(load_model(model)))
        yield staged
