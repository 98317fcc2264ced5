"""A fusion report as tables or JSON."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from l2norm.cli.output import print_json, print_line, print_table

if TYPE_CHECKING:
    from l2norm.graph import Report
    from l2norm.graph.report import Entry


def print_report(
    report: "Report", action: str, refused: str = "left alone", *, as_json: bool = False
) -> None:
    """`action` and `refused` say what became of the sites, as in "3 sites fused"."""
    from l2norm.graph.report import short_notes

    if as_json:
        print_json(report.to_dict())
        return
    if not report.sites:
        print_line(f"0 sites {action}")
    for sites, state in ((report.sites, action), (report.existing, "already fused")):
        _print_alike(
            f"{_count(sites)} {state}",
            ("operator", "axes", "epsilons", "type"),
            sites,
            lambda site: (site.op, list(site.attributes.axes), site.epsilons, site.dtype),
        )
    title = f"{_count(report.refusals)} {refused}"
    _print_alike(title, ("reason",), report.refusals, lambda refusal: (refusal.reason,))
    _print_alike(
        "Epsilons dropped",
        ("epsilon", "effect"),
        report.dropped_epsilons,
        lambda entry: (f"{entry.epsilon}={entry.value:g}", entry.effect),
    )
    for note in short_notes(report.notes):
        print_line(f"note: {note}")


def _count(sites: list) -> str:
    return "1 site" if len(sites) == 1 else f"{len(sites)} sites"


def _print_alike(
    title: str,
    columns: Sequence[str],
    entries: list["Entry"],
    cells: Callable[["Entry"], Sequence[object]],
) -> None:
    """One row for all the entries that differ only in their place."""
    from l2norm.graph.report import alike, in_short

    rows = []
    for group in alike(entries):
        names, modules = zip(*((entry.name, entry.module) for entry in group), strict=True)
        rows.append((in_short(names), in_short(modules), *cells(group[0])))
    print_table(title, ("node", "module", *columns), rows)
