"""A fusion report as tables or JSON."""

from typing import TYPE_CHECKING

from l2norm.cli.output import print_json, print_line, print_table

if TYPE_CHECKING:
    from l2norm.graph import Report, Site

_SITE_COLUMNS = ("node", "module", "operator", "axes", "epsilons", "type")


def print_report(
    report: "Report", action: str, refused: str = "left alone", *, as_json: bool = False
) -> None:
    """`action` and `refused` say what became of the sites, as in "3 sites fused"."""
    if as_json:
        print_json(report.to_dict())
        return
    if not report.sites:
        print_line(f"0 sites {action}")
    for sites, state in ((report.sites, action), (report.existing, "already fused")):
        print_table(f"{_count(sites)} {state}", _SITE_COLUMNS, map(_site_row, sites))
    refusals = [(refusal.name, refusal.module, refusal.reason) for refusal in report.refusals]
    print_table(f"{_count(refusals)} {refused}", ("node", "module", "reason"), refusals)
    dropped = [
        (entry.name, entry.module, f"{entry.epsilon}={entry.value:g}", entry.effect)
        for entry in report.dropped_epsilons
    ]
    print_table("Epsilons dropped", ("node", "module", "epsilon", "effect"), dropped)
    for note in report.notes:
        print_line(f"note: {note}")


def _count(sites: list) -> str:
    return "1 site" if len(sites) == 1 else f"{len(sites)} sites"


def _site_row(site: "Site") -> tuple[object, ...]:
    return site.name, site.module, site.op, list(site.attributes.axes), site.epsilons, site.dtype
