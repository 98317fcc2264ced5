"""`l2norm inspect`, `fuse` and `unfuse`."""

from pathlib import Path
from typing import TYPE_CHECKING

from l2norm.cli import options
from l2norm.cli.output import progress
from l2norm.cli.report import print_report

if TYPE_CHECKING:
    from l2norm.graph import Report


def inspect(model: options.Model, as_json: options.Json = False) -> None:
    """List the L2 normalisations in an ONNX file, and write nothing.

    \b
    Example:
      l2norm inspect model.onnx
    """
    print_report(_rewrite(model, None), "can be fused", as_json=as_json)


def fuse(model: options.Model, output: options.Output, as_json: options.Json = False) -> None:
    """Replace each L2 normalisation in an ONNX file with one node.

    The file still runs without this library. The output may be the input itself.

    \b
    Example:
      l2norm fuse model.onnx -o fused.onnx
    """
    print_report(_rewrite(model, output), "fused", as_json=as_json)


def unfuse(model: options.Model, output: options.Output, as_json: options.Json = False) -> None:
    """Replace each fused node with standard operators.

    For runtimes that ignore ONNX functions, such as OpenVINO.

    \b
    Example:
      l2norm unfuse fused.onnx -o plain.onnx
    """
    print_report(_rewrite(model, output, undo=True), "unfused", as_json=as_json)


def _rewrite(source: Path, target: Path | None, *, undo: bool = False) -> "Report":
    with progress(f"Reading {source}") as step:
        from l2norm import graph

        model = graph.load_model(source)
        step("Finding sites")
        report = graph.unfuse_model(model) if undo else graph.fuse_model(model)
        if target:
            step(f"Writing {target}")
            graph.save_model(model, target)
    return report
