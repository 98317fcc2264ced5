"""How the benchmarks sum up many ratios."""

import statistics
from collections.abc import Sequence


def spread(values: Sequence[float | None]) -> str:
    """The geometric mean and the range."""
    known = [value for value in values if value]
    if not known:
        return ""
    return f"{statistics.geometric_mean(known):.2f} ({min(known):.2f} to {max(known):.2f})"
