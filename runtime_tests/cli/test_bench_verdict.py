"""`bench`'s verdict, on a simulated clock."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from l2norm.bench import timing
from l2norm.bench.verdict import relative_time

NO_CHANGE = "no measurable change"


class Machine:
    """Other programs slow this one in phases, and now and then stop it for a while."""

    def __init__(self, seed, load):
        self.now, self._load, self._random = 0.0, load, random.Random(seed)
        self._slowdown, self._phase_ends = 1.0, 0.0

    def sleep(self, seconds):
        self.now += seconds

    def work(self, seconds):
        draw = self._random
        if self.now >= self._phase_ends:
            self._slowdown = 1 + self._load * draw.choice([0, 0, 1, 2])
            self._phase_ends = self.now + draw.expovariate(1 / 0.3)
        self.now += seconds * self._slowdown * draw.uniform(1, 1.02 + 0.2 * self._load)
        if draw.random() < self._load * min(seconds / 0.02, 0.15):
            self.now += draw.expovariate(1 / 0.05)


def measure(monkeypatch, seed, load, seconds, ratio):
    machine = Machine(seed, load)
    clock = {"perf_counter": lambda: machine.now, "process_time": float, "sleep": machine.sleep}
    monkeypatch.setattr(timing, "time", SimpleNamespace(**clock))
    peers = {"a": lambda: machine.work(seconds), "b": lambda: machine.work(seconds * ratio)}
    _, relative = timing.time_against_first(peers, 2)["b"]
    return relative, machine.now


@pytest.mark.parametrize("seconds", [5e-4, 0.01, 0.1])
@pytest.mark.parametrize(
    ("ratio", "right"), [(0.66, "faster"), (0.99, NO_CHANGE), (1, NO_CHANGE), (1.5, "slower")]
)
def test_a_busy_machine_gives_the_true_verdict_or_none(ratio, right, seconds, monkeypatch):
    found = [measure(monkeypatch, seed, 1, seconds, ratio)[0] for seed in range(20)]
    verdicts = Counter(relative.verdict for relative in found)
    assert set(verdicts) <= {right, NO_CHANGE}
    assert verdicts[right] >= (20 if right == NO_CHANGE else 15)
    assert sum(relative.low <= ratio <= relative.high for relative in found) >= 19


def test_a_quiet_machine_shows_a_small_change_in_few_rounds(monkeypatch):
    relative, elapsed = measure(monkeypatch, 0, 0, 1, 0.94)
    assert relative.verdict == "faster"
    assert relative.ratio == pytest.approx(0.94, abs=0.01)
    assert elapsed < 25


def test_a_few_rounds_prove_nothing():
    assert relative_time([1] * 5, [2] * 5).verdict == NO_CHANGE
    assert relative_time([1] * 9, [2] * 9).verdict == "faster"
