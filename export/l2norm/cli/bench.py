"""`l2norm bench`."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from l2norm.cli import options
from l2norm.cli.destinations import destination, refuse_overwriting
from l2norm.cli.output import (
    print_json,
    print_line,
    print_not_run,
    print_table,
    printable,
    progress,
)
from l2norm.errors import L2NormError

if TYPE_CHECKING:
    from l2norm.bench.timing import Timing
    from l2norm.bench.verdict import RelativeTime
    from l2norm.bench.workload import Workload

_CHART_SUFFIXES = (".png", ".svg", ".pdf")


class _Measured(NamedTuple):
    title: str
    error_column: str
    rows: list[tuple[str, "Timing", "RelativeTime", float | None]]
    details: dict[str, Any]
    more_columns: Mapping[str, Sequence[str]] = {}
    notes: Sequence[str] = ()
    not_run: Mapping[str, str] = {}


def bench(
    model: Annotated[
        Path | None, typer.Argument(help="An ONNX file, fused or not.", metavar="[MODEL]")
    ] = None,
    against: Annotated[
        Path | None,
        typer.Option(metavar="ORIGINAL", help="The file from before l2norm, to time beside it."),
    ] = None,
    shape: Annotated[
        str | None, typer.Option(metavar="1024x768", help="Time the operator alone on this shape.")
    ] = None,
    axes: Annotated[str, typer.Option(metavar="A,B", help="With --shape.")] = "-1",
    type_name: Annotated[
        str, typer.Option("--type", help="With --shape: float32, float64, float16 or bfloat16.")
    ] = "float32",
    gradient: Annotated[bool, typer.Option("--gradient", help="With --shape: time dX.")] = False,
    cosine: Annotated[
        bool, typer.Option("--cosine", help="With --shape: time a cosine similarity.")
    ] = False,
    all_pairs: Annotated[
        bool, typer.Option("--all-pairs", help="With --shape: time the cosines of all pairs.")
    ] = False,
    other: Annotated[
        str | None,
        typer.Option(metavar="1x768", help="With a cosine: the shape of the queries."),
    ] = None,
    table_type: Annotated[
        str | None,
        typer.Option(metavar="int8", help="With a cosine: a narrower type for --shape's tensor."),
    ] = None,
    threads: Annotated[int, typer.Option(min=1, max=256, help="CPU threads.")] = 1,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to measure.")] = 2,
    inputs: options.Inputs = None,
    sizes: options.Sizes = None,
    chart: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw a chart (.png, .svg or .pdf).")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Time a model beside its original, or the operator beside its peers.

    For a shape, the peers are ONNX Runtime's own operators, and PyTorch and OpenVINO if they are
    installed. A plain copy or read of the same bytes shows what memory allows.

    \b
    Examples:
      l2norm bench model.onnx --size batch=8
      l2norm bench fused.onnx --against model.onnx
      l2norm bench --shape 4096x768 --threads 2
      l2norm bench --shape 10000x384 --cosine --other 1x384
      l2norm bench --shape 100000x384 --all-pairs --other 4x384 --table-type int8
      l2norm bench --shape 8x256x64x64 --axes 1 --type bfloat16 --chart speed.png
    """
    is_cosine = cosine or all_pairs
    if bool(model) == bool(shape):
        raise L2NormError("give either a model or --shape")
    if model and (axes, type_name, gradient, is_cosine) != ("-1", "float32", False, False):
        raise L2NormError(
            "--axes, --type, --gradient, --cosine and --all-pairs go with --shape, not with a model"
        )
    if shape and (inputs or sizes or against):
        raise L2NormError("--against, --inputs and --size go with a model, not with --shape")
    if (other or table_type) and not is_cosine:
        flag = "--other" if other else "--table-type"
        raise L2NormError(f"{flag} goes with --cosine or --all-pairs")
    if chart and against:
        refuse_overwriting(chart, against)
    if chart and chart.suffix.lower() not in _CHART_SUFFIXES:
        raise L2NormError(f"the chart {str(chart)!r} must end in {' or '.join(_CHART_SUFFIXES)}")

    with destination(chart, model) if chart else nullcontext() as staged, progress("Measuring"):
        from l2norm.bench import machine
        from l2norm.bench.workload import Workload

        if staged:
            from l2norm.bench.chart import save_bars
        if model:
            measured = _model(model, against, threads, seconds, inputs, sizes or [])
        else:
            extents = _integers("--shape", str(shape), "x"), _integers("--axes", axes, ",")
            second = _integers("--other", other or str(shape), "x") if is_cosine else None
            workload = Workload(
                *extents, type_name, gradient, threads, second, all_pairs, table_type
            )
            measured = _operator(workload, seconds)
        hardware = machine.describe()
        title = printable(f"{measured.title}, {threads} thread{'s' * (threads > 1)}")
        if staged:
            names, timings, *_ = zip(*measured.rows, strict=True)
            medians = {"median": [timing.median * 1e6 for timing in timings]}
            save_bars(staged, title, "microseconds (shorter is faster)", names, medians)

    if as_json:
        print_json({"machine": hardware, **measured.details})
    else:
        _print_rows(title, measured)
        print_not_run(measured.not_run)
        for line in (*measured.notes, machine.summary(hardware)):
            print_line(line)


def _print_rows(title: str, measured: _Measured) -> None:
    rows = (
        (
            name,
            f"{timing.median * 1e6:,.1f}",
            f"{timing.low * 1e6:,.1f} to {timing.high * 1e6:,.1f}",
            f"{relative.ratio:.2f}",
            f"{relative.low:.2f} to {relative.high:.2f}" if number else "",
            relative.verdict if number else "",
            "" if error is None else f"{error:.2g}",
            *(cells[number] for cells in measured.more_columns.values()),
        )
        for number, (name, timing, relative, error) in enumerate(measured.rows)
    )
    columns = ("", "median µs", "quartiles", "relative time", "99% range", "verdict")
    print_table(title, (*columns, measured.error_column, *measured.more_columns), rows)


def _integers(flag: str, text: str, separator: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(separator)))
    except ValueError:
        raise L2NormError(f"{flag} takes integers joined by {separator!r}, not {text!r}") from None


def _operator(workload: "Workload", seconds: float) -> _Measured:
    from l2norm.bench.comparison import compare, installed_frameworks

    comparison = compare(workload, installed_frameworks(), seconds)
    kind = "cosine" if workload.other else "gradient" if workload.gradient else "forward"
    table = f" with a table of {workload.table_type}" if workload.table_type else ""
    return _Measured(
        f"{workload}, {workload.type}{table}, {'all pairs' if workload.all_pairs else kind}",
        "error, ULP" if kind == "forward" else "error / bound",
        [(entry.name, entry.timing, entry.relative, entry.error) for entry in comparison.entries],
        comparison.to_dict(),
    )


def _model(
    path: Path,
    against: Path | None,
    threads: int,
    seconds: float,
    inputs: Path | None,
    sizes: list[str],
) -> _Measured:
    from l2norm.bench.whole_model import UNFUSED, compare_model

    report, routes, failures = compare_model(path, threads, seconds, inputs, sizes, against)
    entries = [
        {**route._asdict(), **route.timing._asdict(), **route.relative.to_dict()}
        for route in routes
    ]
    for entry in entries:
        del entry["timing"], entry["relative"]

    def cells(field: str, form: str) -> list[str]:
        return ["" if math.isnan(row[field]) else format(row[field], form) for row in entries]

    no_original = (
        "The first row is l2norm's own formula in standard operators, not the file that you had. "
        "To see what you gained, add --against ORIGINAL."
    )
    return _Measured(
        f"{path.name}, nodes of l2norm: {len(report.sites) + len(report.existing)}",
        "difference",
        [(route.name, route.timing, route.relative, route.difference) for route in routes],
        {**report.to_dict(), "threads": threads, "entries": entries, "not_run": failures},
        {"normalisation": cells("share", ".1%"), "peak MB": cells("peak_megabytes", ",.1f")},
        [no_original] if routes[0].name == UNFUSED else [],
        failures,
    )
