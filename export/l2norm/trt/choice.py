"""Building a model by each route, and keeping the best engine."""

import statistics
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple

from l2norm.errors import L2NormError
from l2norm.native import cuda
from l2norm.trt.network import Engine
from l2norm.trt.routes import Plan
from l2norm.trt.running import Runner, load_engine

_TIMING_NOISE = 0.02
_TIMING_SECONDS = 0.5
_FEWEST_TURNS = 5


class Trial(NamedTuple):
    """What an engine that was built came to."""

    kernels: int | None  # if TensorRT listed them
    seconds: float | None = None


class Choice:
    """Engines are compared by time or, if they cannot run, by their numbers of kernels.

    A tie goes to the earlier plan. Only the best engine so far is kept in memory.
    """

    def __init__(self, plans: Sequence[Plan], build: Callable[[Plan], Engine]) -> None:
        """If no plan builds, the first one's error is raised."""
        self.trials: dict[Plan, Trial] = {}
        self._failures: list[L2NormError] = []
        self._why_not_timed = None if cuda.devices() else cuda.NO_GPU
        best: tuple[Plan, Engine] | None = None
        for plan in plans:
            try:
                engine = build(plan)
            except L2NormError as error:
                self._failures.append(error)
                continue
            self.trials[plan] = Trial(len(engine.kernels) or None)
            if best is None or self._is_better((plan, engine), best):
                best = plan, engine
            del engine
        if best is None:
            raise self._failures[0]
        self.plan, self.engine = best

    def reason(self) -> str:
        """In whole sentences. Empty if there was nothing to choose from."""
        among = f"of the {len(self.trials)} engines built"
        if len(self.trials) == 1:
            sentences = []
        elif not self._why_not_timed:
            sentences = [f"None {among} was clearly faster."]
        else:
            sentences = [
                f"None {among} has fewer kernels."
                if self.engine.kernels
                else f"It is the plainest {among}, whose kernels TensorRT did not list.",
                f"They were not timed: {self._why_not_timed}.",
            ]
        if self._failures:
            sentences.append(f"Another way failed: {self._failures[0]}")
        return " ".join(sentences)

    def _is_better(self, challenger: tuple[Plan, Engine], best: tuple[Plan, Engine]) -> bool:
        plans, engines = (challenger[0], best[0]), (challenger[1], best[1])
        if not self._why_not_timed:
            try:
                times = _seconds(engines)
            except L2NormError as error:
                self._why_not_timed = str(error)
            else:
                for plan, seconds in zip(plans, times, strict=True):
                    self.trials[plan] = self.trials[plan]._replace(seconds=seconds)
                return times[0] * (1 + _TIMING_NOISE) < times[1]
        return len(engines[0].kernels) < len(engines[1].kernels)


def _seconds(engines: Sequence[Engine]) -> list[float]:
    """The median time of a run of each. They take turns, so the GPU's clock falls on all alike."""
    runs = []
    for engine in engines:
        runner = Runner(load_engine(engine.data, allow_host_code=True))  # It is our own build.
        runs.append(runner.bind(runner.example(engine.usual_shapes)))
    turns: list[list[float]] = []
    deadline = perf_counter() + _TIMING_SECONDS
    while len(turns) < _FEWEST_TURNS or perf_counter() < deadline:
        turns.append(list(map(_time, runs)))
    return list(map(statistics.median, zip(*turns, strict=True)))


def _time(run: Callable[[], None]) -> float:
    start = perf_counter()
    run()
    return perf_counter() - start
