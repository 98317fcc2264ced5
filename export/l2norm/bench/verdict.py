"""Whether one thing is faster than another, given the noise in their times."""

import math
from collections.abc import Sequence
from statistics import NormalDist, median
from typing import Literal, NamedTuple

Verdict = Literal["faster", "slower", "no measurable change"]

_RISK = 0.01  # that the true ratio lies outside the range
# Two sessions of one file can differ by this much, for as long as they live.
_SMALLEST_CHANGE = 1.03


class RelativeTime(NamedTuple):
    """One time over another, and the range in which the true ratio lies with 99% confidence."""

    ratio: float
    low: float
    high: float

    @property
    def verdict(self) -> Verdict:
        if self.high < 1 / _SMALLEST_CHANGE:
            return "faster"
        return "slower" if self.low > _SMALLEST_CHANGE else "no measurable change"

    def to_dict(self) -> dict[str, object]:
        return {
            "relative_time": self.ratio,
            "relative_range": [self.low, self.high],
            "verdict": self.verdict,
        }


def relative_time(times: Sequence[float], base: Sequence[float]) -> RelativeTime:
    """From one time of each in every round. Whatever slowed a whole round cancels in its ratio.

    The range is that of the sign test, which assumes nothing about the noise's distribution.
    """
    ratios = sorted(time / other for time, other in zip(times, base, strict=True))
    # How many lie below the true median is binomial. Its normal form is on the safe side here.
    count = len(ratios)
    outside = math.floor(NormalDist(count / 2, math.sqrt(count) / 2).inv_cdf(_RISK / 2) - 0.5)
    if outside < 0:
        return RelativeTime(median(ratios), 0, math.inf)
    return RelativeTime(median(ratios), ratios[outside], ratios[-1 - outside])
