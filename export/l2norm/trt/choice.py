"""Building a model in several ways, and keeping the best engine."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from l2norm.bench.timing import time_interleaved
from l2norm.errors import L2NormError
from l2norm.native import cuda
from l2norm.trt.network import Engine
from l2norm.trt.routes import Route
from l2norm.trt.running import Runner, load_engine

# Routes are mixed only until the search as a whole reaches one of these limits.
MOST_BUILDS = 16
MOST_SECONDS = 120
_TIMING_NOISE = 0.02
_TIMING_SECONDS = 0.5

Plan = tuple[Route, ...]  # a route for each kind of node


class Trial(NamedTuple):
    """What an engine that was built came to."""

    kernels: int | None  # if TensorRT listed them
    seconds: float | None = None


class Search:
    """Tries each route on all nodes, and then changes the route of one kind of node at a time.

    Engines are compared by time or, if they cannot run, by their numbers of kernels. A tie goes to
    the one with fewer plugin layers. Only the best one so far is kept in memory.
    """

    def __init__(self, options: Sequence[Sequence[Route]], build: Callable[[Plan], Engine]) -> None:
        self._options, self._build = options, build
        self._best: tuple[Plan, Engine] | None = None
        self.failures: dict[Plan, L2NormError] = {}
        self.trials: dict[Plan, Trial] = {}
        self.why_not_timed = None if cuda.devices() else cuda.NO_GPU

    def run(self) -> tuple[Plan, Engine]:
        """The best. If no route builds, the first one's error is raised."""
        deadline = time.monotonic() + MOST_SECONDS
        for plan in self._unmixed_plans():
            self._try(plan)
        if self._best is None:
            raise next(iter(self.failures.values()))
        for kind, routes in enumerate(self._options):
            for route in routes:
                builds = len(self.trials) + len(self.failures)
                if builds < MOST_BUILDS and time.monotonic() < deadline:
                    plan, _ = self._best
                    self._try((*plan[:kind], route, *plan[kind + 1 :]))
        return self._best

    def reason(self, chosen: Plan) -> str:
        """Why `run` chose it, in whole sentences. Empty if there was nothing to choose from."""
        among = f"of the {len(self.trials)} engines built"
        if len(self.trials) == 1:
            sentences = []
        elif not self.why_not_timed:
            sentences = [f"None {among} was clearly faster."]
        else:
            sentences = [
                f"None {among} has fewer kernels."
                if self.trials[chosen].kernels
                else f"It is the plainest {among}, whose kernels TensorRT did not list.",
                f"They were not timed: {self.why_not_timed}.",
            ]
        if self.failures:
            sentences.append(f"Another way failed: {next(iter(self.failures.values()))}")
        return " ".join(sentences)

    def _unmixed_plans(self) -> Iterator[Plan]:
        for route in Route:
            wanted = route, Route.PLUGIN if route.is_plugin else Route.STANDARD
            yield tuple(
                next(each for each in (*wanted, *routes) if each in routes)
                for routes in self._options
            )

    def _try(self, plan: Plan) -> None:
        if plan in self.trials or plan in self.failures:
            return
        try:
            engine = self._build(plan)
        except L2NormError as error:
            self.failures[plan] = error
            return
        self.trials[plan] = Trial(len(engine.kernels) or None)
        if self._best is None or self._is_better((plan, engine), self._best):
            self._best = plan, engine

    def _is_better(self, challenger: tuple[Plan, Engine], best: tuple[Plan, Engine]) -> bool:
        plans, engines = (challenger[0], best[0]), (challenger[1], best[1])
        costs: list[float] = [len(engine.kernels) for engine in engines]
        noise = 0.0
        if not self.why_not_timed:
            try:
                costs = _seconds(engines)
            except L2NormError as error:
                self.why_not_timed = str(error)
            else:
                noise = _TIMING_NOISE * min(costs)
                for plan, seconds in zip(plans, costs, strict=True):
                    self.trials[plan] = self.trials[plan]._replace(seconds=seconds)
        if abs(costs[0] - costs[1]) <= noise:
            return engines[0].plugin_layers < engines[1].plugin_layers
        return costs[0] < costs[1]


def _seconds(engines: Sequence[Engine]) -> list[float]:
    """The time of one run of each, taken in turns."""
    runs = {}
    for number, engine in enumerate(engines):
        runner = Runner(load_engine(engine.data, allow_host_code=True))  # It is our own build.
        runs[str(number)] = runner.bind(runner.example(engine.usual_shapes))
    return [timing.median for timing in time_interleaved(runs, _TIMING_SECONDS).values()]
