"""`l2norm export`."""

from pathlib import Path
from typing import Annotated

import typer

from l2norm.cli import options
from l2norm.cli.destinations import refuse_overwriting
from l2norm.cli.output import progress
from l2norm.cli.report import print_report


def export(
    source: Annotated[
        str,
        typer.Argument(metavar="SOURCE", help="A .pt2 file, module:function or file.py:function."),
    ],
    output: options.Output,
    trainable: Annotated[
        bool, typer.Option("--trainable", help="Keep the parameters, for ONNX Runtime training.")
    ] = False,
    opset: Annotated[int | None, typer.Option(help="The ONNX opset. Default: PyTorch's.")] = None,
    allow_pickle: Annotated[
        bool, typer.Option("--allow-pickle", help="Load a .pt2 file's pickled objects.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Export a PyTorch model to ONNX, with its L2 normalisations fused.

    The function takes no arguments and returns (model, inputs). It may add a third item: a dict of
    torch.onnx.export's arguments, such as dynamic_shapes.

    \b
    Examples:
      l2norm export model.pt2 -o model.onnx
      l2norm export my_models:build -o model.onnx --trainable
    """
    refuse_overwriting(output, Path(source), Path(source.rpartition(":")[0] or source))
    with progress(f"Loading {source}") as step:
        from l2norm import exporter
        from l2norm.exporter.sources import load_source

        model, args, arguments = load_source(source, allow_pickle=allow_pickle)
        if opset is not None:
            arguments["opset_version"] = opset
        if trainable:
            arguments["trainable"] = True
        step("Exporting")
        report = exporter.export(model, args, output, **arguments)
    print_report(report, "fused", as_json=as_json)
