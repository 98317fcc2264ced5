"""`l2norm verify`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from l2norm.cli import options
from l2norm.cli.output import print_json, print_line, print_not_run, print_table, progress

if TYPE_CHECKING:
    from l2norm.verify import Check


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
            _rows(result.checks),
        )
        print_not_run(result.not_available)
        for note in result.notes:
            print_line(f"note: {note}")
        print_line(f"result: {result.verdict}")
    raise typer.Exit(EXIT_CODES[result.verdict])


def _rows(checks: Sequence["Check"]) -> Iterator[tuple[str, ...]]:
    """One for all the checks of a kind that say the same, with the worst of their errors."""
    groups: dict[tuple[str, ...], list[Check]] = {}
    for check in checks:
        kind = check.case.partition(" ")[0]
        groups.setdefault((check.backend, kind, check.verdict, check.detail), []).append(check)
    for (backend, _, verdict, detail), group in groups.items():
        worst = max(group, key=lambda check: (check.error or 0) - check.limit)
        case = group[0].case + (f", and {len(group) - 1} more" if group[1:] else "")
        yield backend, case, _number(worst.error), _number(worst.limit), verdict, detail


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}"
