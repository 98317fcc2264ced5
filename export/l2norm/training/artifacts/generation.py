"""`generate_artifacts`: prepare the model, run upstream's generator, and finish its files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from l2norm import ort
from l2norm.errors import L2NormError, needs_extra
from l2norm.staging import staged
from l2norm.training.workarounds.gradient_mends import running_statistics

with needs_extra("train"):
    from l2norm.training.artifacts import preparation, upstream


def generate_artifacts(
    model: onnx.ModelProto | str | os.PathLike[str],
    requires_grad: Sequence[str] | None = None,
    frozen_params: Sequence[str] | None = None,
    loss: Any = None,
    optimizer: Any = None,
    artifact_directory: str | bytes | os.PathLike[str] | None = None,
    prefix: str = "",
    ort_format: bool = False,
    custom_op_library: str | bytes | os.PathLike[str] | None = None,
    additional_output_names: list[str] | None = None,
    nominal_checkpoint: bool = False,
    loss_input_names: list[str] | None = None,
) -> None:
    """`onnxruntime.training.artifacts.generate_artifacts`, with our forward and gradient nodes.

    Normalisations that are not yet fused are fused first. `custom_op_library` is a library of
    your own, which is loaded beside ours. Nothing outside `artifact_directory` is touched, and
    nothing in it changes unless every artifact could be made.
    """
    trained, frozen = list(requires_grad or ()), list(frozen_params or ())
    prepared = preparation.prepare(model, trained, frozen)
    # As in PyTorch, a parameter that nothing reads stays as it is.
    idle = [name for name in trained if not prepared.graph.initializers[name].uses()]
    trained = [name for name in trained if name not in idle]
    frozen += [name for name in (*idle, *running_statistics(prepared)) if name not in trained]
    # Upstream joins the prefix to the folder, so it may name a subfolder.
    stem = Path(os.fsdecode(artifact_directory or "."), f"{prefix}checkpoint")
    prefix = stem.name.removesuffix("checkpoint")
    library = None if custom_op_library is None else Path(os.fsdecode(custom_op_library))
    if library and not library.is_file():
        raise L2NormError(f"the custom_op_library {str(library)!r} is not a file")
    if library and library.samefile(ort.library_path()):
        library = None

    with staged(stem.parent) as folder, upstream.contained(folder) as scratch:
        upstream.generate_artifacts(
            preparation.as_argument(prepared, scratch),
            requires_grad=trained,
            frozen_params=frozen,
            loss=loss,
            optimizer=optimizer,
            artifact_directory=folder,
            prefix=prefix,
            custom_op_library=library,
            additional_output_names=additional_output_names,
            nominal_checkpoint=nominal_checkpoint,
            loss_input_names=loss_input_names,
        )
        for path in list(folder.glob("*.onnx")):
            preparation.finish(path)
            upstream.check_kernels(path, library)
            if ort_format:
                upstream.convert_to_ort_format(path, library)
