"""PyTorch's pages of advice as one sentence."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from l2norm.errors import L2NormError


@contextmanager
def explained() -> Iterator[None]:
    """Report a failed export by its first cause, which names the operator or the line."""
    try:
        yield
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        summary = str(cause).strip().split("\n\n")[0] or type(cause).__name__
        raise L2NormError(f"PyTorch cannot export the model: {summary}") from error
