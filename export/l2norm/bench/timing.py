"""Times peers in turns, so that a change in the machine's load falls on all alike."""

import random
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from l2norm.bench.verdict import RelativeTime, relative_time

_FEWEST_ROUNDS = 5
# For a verdict, rounds are added until each ratio is known this well, or there are this many.
_NARROW_RANGE, _MOST_ROUNDS = 1.1, 40
_SAMPLE_SECONDS = 0.002
_SAMPLES_PER_TURN = 3
# Another thread's time is booked only at the scheduler's ticks.
_LONGER_THAN_A_TICK = 0.017 if sys.platform == "win32" else 0.011


class Timing(NamedTuple):
    """Seconds per call: the median and the quartiles."""

    median: float
    low: float
    high: float


Round = dict[str, list[float]]  # each peer's seconds per call, in the samples of its turn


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


def _rounds(peers: Mapping[str, Callable[[], object]]) -> Iterator[Round]:
    """Each in an order of its own, so that no peer keeps step with another program's load."""
    timers = {name: timeit.Timer(peer, timer=time.perf_counter) for name, peer in peers.items()}
    calls = {name: _calls_per_sample(timer) for name, timer in timers.items()}
    generator = random.Random(0)

    def turn(name: str) -> list[float]:
        _wait_for_idle_threads()
        first = timers[name].timeit(calls[name])
        # A turn's first calls wake threads and refill caches. Only long ones drown that out.
        is_long = calls[name] == 1 and first > 20 * _SAMPLE_SECONDS
        totals = [first] if is_long else timers[name].repeat(_SAMPLES_PER_TURN, calls[name])
        return [total / calls[name] for total in totals]

    while True:
        yield {name: turn(name) for name in generator.sample(list(peers), len(peers))}


def _measure(
    peers: Mapping[str, Callable[[], object]],
    seconds: float,
    is_enough: Callable[[list[Round]], bool],
) -> list[Round]:
    source = _rounds(peers)
    rounds, deadline = [next(source)], time.perf_counter() + seconds
    while time.perf_counter() < deadline or not is_enough(rounds):
        rounds.append(next(source))
    return rounds


def _quartiles(times: Iterable[float]) -> Timing:
    low, median, high = statistics.quantiles(times)
    return Timing(median, low, high)


def time_interleaved(
    peers: Mapping[str, Callable[[], object]], seconds: float = 1.0
) -> dict[str, Timing]:
    """Take turns for about `seconds`, and for five rounds at least."""
    rounds = _measure(peers, seconds, lambda rounds: len(rounds) >= _FEWEST_ROUNDS)
    return {name: _quartiles(t for turns in rounds for t in turns[name]) for name in peers}


def time_against_first(
    peers: Mapping[str, Callable[[], object]], seconds: float = 1.0
) -> dict[str, tuple[Timing, RelativeTime]]:
    """As `time_interleaved`, with each peer's time over the first's. Noise makes it take longer."""

    def summary(rounds: list[Round]) -> dict[str, tuple[Timing, RelativeTime]]:
        # Noise only ever adds time, so a turn counts with its best sample.
        times = {name: [min(turns[name]) for turns in rounds] for name in peers}
        first = next(iter(times.values()))
        return {name: (_quartiles(own), relative_time(own, first)) for name, own in times.items()}

    def is_enough(rounds: list[Round]) -> bool:
        if not _FEWEST_ROUNDS <= len(rounds) < _MOST_ROUNDS:
            return len(rounds) >= _MOST_ROUNDS
        return all(r.high < r.low * _NARROW_RANGE for _, r in summary(rounds).values())

    return summary(_measure(peers, seconds, is_enough))
