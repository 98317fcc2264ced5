"""`l2norm inspect`, `fuse` and `unfuse`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from l2norm.cli import options
from l2norm.cli.output import progress
from l2norm.cli.report import print_report
from l2norm.errors import L2NormError

if TYPE_CHECKING:
    import onnx_ir as ir

    from l2norm.graph import Report


Expect = Annotated[
    int | None,
    typer.Option(
        "--expect",
        metavar="N",
        min=0,
        help="Exit with status 1 unless the file has N of our nodes, each with its function.",
    ),
]


def inspect(model: options.Model, expect: Expect = None, as_json: options.Json = False) -> None:
    """List the L2 normalisations in an ONNX file, and write nothing.

    \b
    Examples:
      l2norm inspect model.onnx
      l2norm inspect deployed.onnx --expect 2
    """
    with progress(f"Reading {model}") as step:
        from l2norm import graph

        loaded = graph.load_model(model)
        nodes = graph.our_nodes(loaded)
        bare = {node.op_type for node in nodes if node.op_identifier() not in loaded.functions}
        step("Finding normalisations")
        report = graph.fuse_model(loaded)
    if not as_json:
        report.notes = [f"l2norm fuse would also do this: {note}" for note in report.notes]
    print_report(report, "can be fused", as_json=as_json)
    if expect is None or (len(nodes) == expect and not bare):
        return
    fault = f"the file has {len(nodes)} of our nodes, not {expect}"
    if len(nodes) == expect:
        fault = f"the file lacks the function for {', '.join(sorted(bare))}"
    remedy = ". Run l2norm fuse on it last" if bare or report.sites else ""
    typer.echo(f"error: {fault}{remedy}", err=True)
    raise typer.Exit(1)


def fuse(model: options.Model, output: options.Output, as_json: options.Json = False) -> None:
    """Replace each L2 normalisation in an ONNX file with one node.

    The file still runs without this library. The output may be the input itself.

    \b
    Example:
      l2norm fuse model.onnx -o fused.onnx
    """
    from l2norm.graph import fuse_model

    print_report(_rewrite(model, output, fuse_model), "fused", as_json=as_json)


def unfuse(
    model: options.Model,
    output: options.Output,
    lp_normalization: Annotated[
        bool,
        typer.Option(
            "--lp-normalization",
            help="Write each normalisation, fused or not, as ONNX's LpNormalization, for "
            "accelerators such as QNN. It has no epsilon, so each that is dropped is listed.",
        ),
    ] = False,
    tensorrt: Annotated[
        bool,
        typer.Option(
            "--tensorrt",
            help="Write the standard layers that `l2norm engine` uses, for trtexec and for "
            "ONNX Runtime's TensorRT providers.",
        ),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Replace each fused node with standard operators.

    For runtimes that ignore ONNX functions, such as OpenVINO.

    \b
    Examples:
      l2norm unfuse fused.onnx -o plain.onnx
      l2norm unfuse fused.onnx -o phone.onnx --lp-normalization
      l2norm unfuse fused.onnx -o standard.onnx --tensorrt
    """
    from l2norm.graph import unfuse_model
    from l2norm.trt.routes import to_standard_layers

    if tensorrt and lp_normalization:
        raise L2NormError("give either --tensorrt or --lp-normalization")
    plain = partial(unfuse_model, lp_normalization=lp_normalization)
    report = _rewrite(model, output, to_standard_layers if tensorrt else plain)
    action = "written as LpNormalization" if lp_normalization else "unfused"
    print_report(report, action, f"not {action}", as_json=as_json)


def _rewrite(source: Path, target: Path, change: "Callable[[ir.Model], Report]") -> "Report":
    with progress(f"Reading {source}") as step:
        from l2norm import graph

        model = graph.load_model(source)
        step("Finding normalisations")
        report = change(model)
        step(f"Writing {target}")
        graph.save_model(model, target)
    return report
