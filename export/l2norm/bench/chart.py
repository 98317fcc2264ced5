"""Bar charts of times."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from l2norm.errors import needs_extra

with needs_extra("chart"):
    from matplotlib.figure import Figure

_OURS, _OTHER = "#1f6fd0", ("#e8912d", "#9aa3ad", "#c9ced4")


def save_bars(
    path: Path,
    title: str,
    axis_label: str,
    groups: Sequence[str],
    series: Mapping[str, Sequence[float]],
) -> None:
    """One horizontal bar per group and series. The first series is ours; NaN leaves a gap."""
    figure = Figure(figsize=(8, 1.4 + 0.13 * len(groups) * (len(series) + 1)), layout="constrained")
    axes = figure.subplots()
    height = 1 / (len(series) + 1)
    for index, (name, values) in enumerate(series.items()):
        positions = [row + (index - (len(series) - 1) / 2) * height for row in range(len(groups))]
        bars = axes.barh(positions, values, height, label=name, color=(_OURS, *_OTHER)[index])
        axes.bar_label(bars, fmt="%.3g", padding=2, fontsize=7)
    axes.set_yticks(range(len(groups)), groups)
    axes.set(xlabel=axis_label, ylim=(len(groups) - 0.5, -0.5))
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    if len(series) > 1:
        figure.legend(loc="outside lower center", ncols=len(series), frameon=False)
    figure.savefig(path, dpi=110)
