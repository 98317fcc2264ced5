"""Times peers in turns, so that a change in the machine's load falls on all alike."""

import statistics
import sys
import time
import timeit
from collections.abc import Callable, Mapping
from typing import NamedTuple

_FEWEST_ROUNDS = 5
_SAMPLE_SECONDS = 0.002
_SAMPLES_PER_TURN = 3
# Another thread's time is booked only at the scheduler's ticks.
_LONGER_THAN_A_TICK = 0.017 if sys.platform == "win32" else 0.011


class Timing(NamedTuple):
    """Seconds per call: the median and the quartiles."""

    median: float
    low: float
    high: float


def _wait_for_idle_threads() -> None:
    """Thread pools spin for a while after their last task, and would slow the next peer."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(_LONGER_THAN_A_TICK)
        if time.process_time() - before < 0.001:
            return


def _calls_per_sample(timer: timeit.Timer) -> int:
    timer.timeit(1)
    calls = 1
    while (elapsed := timer.timeit(calls)) < _SAMPLE_SECONDS / 4:
        calls *= 4
    return max(1, round(calls * _SAMPLE_SECONDS / elapsed))


def time_interleaved(
    peers: Mapping[str, Callable[[], object]], seconds: float = 1.0
) -> dict[str, Timing]:
    """Take turns for about `seconds`, and for five rounds at least."""
    timers = {name: timeit.Timer(peer) for name, peer in peers.items()}
    calls = {name: _calls_per_sample(timer) for name, timer in timers.items()}
    samples: dict[str, list[float]] = {name: [] for name in peers}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        for name, timer in timers.items():
            _wait_for_idle_threads()
            first = timer.timeit(calls[name])
            # A turn's first calls wake threads and refill caches. Only long ones drown that out.
            is_long = first > 20 * _SAMPLE_SECONDS
            totals = [first] if is_long else timer.repeat(_SAMPLES_PER_TURN, calls[name])
            samples[name] += [total / calls[name] for total in totals]
        rounds += 1
    quartiles = {name: statistics.quantiles(values) for name, values in samples.items()}
    return {name: Timing(median, low, high) for name, (low, median, high) in quartiles.items()}
