"""`export`: PyTorch captures and translates the model, and we fuse its normalisations.

That happens before PyTorch's optimiser runs, because it loses small epsilons.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import onnx_ir as ir

from l2norm.errors import L2NormError, first_cause, needs_extra
from l2norm.graph import Report, Site, fuse_model, our_nodes
from l2norm.graph.differentiable.forward_mends import make_differentiable
from l2norm.graph.differentiable.padding import note_padding_rows
from l2norm.graph.files import save_export
from l2norm.graph.neighbours import keep_out_of_8_bits
from l2norm.graph.nodes import Names
from l2norm.ort.oldest import MAX_IR_VERSION

with needs_extra("torch"):
    import torch

    from l2norm.exporter import dynamo, torchscript, training, weights
    from l2norm.exporter.epsilons import recording_epsilons, widen_vanishing_guards
    from l2norm.exporter.optimise import optimise
    from l2norm.exporter.source_traces import remove_source_traces
    from l2norm.exporter.state import preserved


def export(
    model: Any,
    args: Any,
    path: str | os.PathLike[str] | BinaryIO,
    *,
    trainable: bool = False,
    **torch_onnx_export_kwargs: Any,
) -> Report:
    """`torch.onnx.export`, with each L2 normalisation as one `ai.l2norm` node.

    With `trainable`, every parameter stays an initializer under its PyTorch name, and the graph is
    one that ONNX Runtime training can differentiate. The report says what was fused or left.
    """
    if not isinstance(path, str | os.PathLike):
        if not hasattr(path, "write"):
            raise L2NormError(f"the path must be a file's name or a binary file, not {path!r}")
    elif Path(path).is_dir() or not Path(path).parent.is_dir():
        raise L2NormError(f"cannot write {path}: it must be a file in a folder that exists")

    options = {"verbose": False, **torch_onnx_export_kwargs}
    use_dynamo = options.pop("dynamo", True) or isinstance(model, torch.export.ExportedProgram)
    optimize = options.pop("optimize", True) and use_dynamo
    external_data = options.pop("external_data", True) and use_dynamo
    with_values = options.pop("export_params", True)
    as_inputs = options.pop("keep_initializers_as_inputs", False)
    weights_may_change = trainable or as_inputs or not with_values
    requested_opset = options.get("opset_version")
    if trainable:
        options["opset_version"] = training.choose_opset(requested_opset, dynamo=use_dynamo)
        padding_rows = training.try_forward(model, args, options.get("kwargs"), use_dynamo)
    if weights_may_change and not use_dynamo:
        options.update(torchscript.KEEP_WEIGHTS)

    try:
        with preserved(model):
            exported = (dynamo if use_dynamo else torchscript).capture(model, args, options)
    except torch.onnx.OnnxExporterError as error:
        cause = str(first_cause(error)).strip().split("\n\n")[0] or repr(first_cause(error))
        raise L2NormError(f"PyTorch cannot export the model: {cause}") from error
    if trainable:
        training.note_batch_statistics(exported)
    held = weights.hold(exported, model) if weights_may_change else {}
    with recording_epsilons(exported):
        report = fuse_model(exported, trainable=trainable)
    if requested_opset and requested_opset != (opset := exported.opset_imports[""]):
        report.notes.append(f"The file has opset {opset}, not the requested {requested_opset}.")
    widen_vanishing_guards(exported, report)
    if optimize or trainable:
        optimise(exported)
    if trainable:
        make_differentiable(exported)
        note_padding_rows(exported, padding_rows)
    else:  # The optimiser has removed the readers that `fuse` added, since nothing uses them.
        keep_out_of_8_bits(exported, Names(exported))
    weights.release(exported, held, with_values=with_values, as_inputs=as_inputs)
    remove_source_traces(exported)
    _lower_ir_version(exported)
    if isinstance(path, str | os.PathLike):
        save_export(exported, Path(path), external_data=external_data)
    else:
        path.write(ir.to_proto(exported).SerializeToString())
    # The file's own list: the optimiser merges equal nodes, and `l2norm.torch` brings its own.
    return replace(report, sites=list(map(Site.of, our_nodes(exported))), existing=[])


def _lower_ir_version(model: ir.Model) -> None:
    opset = onnx.helper.make_opsetid("", model.opset_imports[""])
    needed = onnx.helper.find_min_ir_version_for([opset])
    model.ir_version = min(model.ir_version, max(needed, MAX_IR_VERSION))
