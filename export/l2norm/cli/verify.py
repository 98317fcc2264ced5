"""`l2norm verify`."""

from pathlib import Path
from typing import Annotated

import typer

from l2norm.cli import options
from l2norm.cli.output import print_json, print_line, print_table, progress


def verify(
    model: options.Model,
    against: Annotated[
        Path | None,
        typer.Option(metavar="ORIGINAL", help="The reference. Default: MODEL without our library."),
    ] = None,
    inputs: options.Inputs = None,
    sizes: options.Sizes = None,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="Allowed error over an output's largest value. Default: by type."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Check a model against its original, on every back end at hand.

    Each node is also run on its own, on zero to large rows, beside the part that it replaced.
    Exit status: 0 agrees, 1 differs, 2 could not run.

    \b
    Examples:
      l2norm verify fused.onnx
      l2norm verify fused.onnx --against model.onnx --size batch=8
      l2norm verify fused.onnx --against model.onnx --inputs samples.npz
    """
    with progress(f"Reading {model}") as step:
        from l2norm import verify as verifier
        from l2norm.verify.results import EXIT_CODES

        result = verifier.verify(
            model, against, inputs=inputs, sizes=sizes or (), tolerance=tolerance, on_step=step
        )
    if as_json:
        print_json(result.to_dict())
    else:
        print_table(
            f"{model} against {result.reference}",
            ("checked", "case", "error", "limit", "result", "detail"),
            (
                (c.backend, c.case, _number(c.error), _number(c.limit), c.verdict, c.detail)
                for c in result.checks
            ),
        )
        for backend, obstacle in result.not_available.items():
            print_line(f"not run: {backend}: {obstacle}")
        for note in result.notes:
            print_line(f"note: {note}")
        print_line(f"result: {result.verdict}")
    raise typer.Exit(EXIT_CODES[result.verdict])


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}"
