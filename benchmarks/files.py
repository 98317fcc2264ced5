"""Exported files, kept in a folder so that a later run need not export them again."""

import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

Example = tuple[torch.nn.Module, tuple[torch.Tensor, ...]]
EXPORTERS = {"dynamo": True, "TorchScript": False}
Folder = Annotated[Path, typer.Option(help="Keeps the exported files. Empty it to export anew.")]
FOLDER = Path("build/benchmarks")


def exported(
    path: Path,
    build: Callable[[], Example],
    dynamo: bool = True,
    export: Callable[..., object] = torch.onnx.export,
) -> Path:
    """The model's file. Its inputs are beside it, with the suffix .npz."""
    inputs = path.with_suffix(".npz")
    if not inputs.exists():
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        model, tensors = build()
        feeds = {f"input{index}": tensor.numpy() for index, tensor in enumerate(tensors)}
        export(model, tensors, path, input_names=[*feeds], dynamo=dynamo, verbose=False)
        np.savez(inputs, allow_pickle=False, **feeds)
    return path
