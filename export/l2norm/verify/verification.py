"""The steps of `verify`: each node, the rest of the graph, then the outputs on each back end."""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path

import onnx_ir as ir

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.graph import load_model
from l2norm.graph.nodes import our_nodes
from l2norm.inputs import Feeds, cannot_run, model_inputs, required_inputs
from l2norm.verify import backends, outputs, remainder
from l2norm.verify.counterparts import FORWARD, Candidate, candidates
from l2norm.verify.excerpts import Sampler, flatten
from l2norm.verify.outputs import GIVEN
from l2norm.verify.probes import Probe
from l2norm.verify.replacements import compare_nodes, node_check
from l2norm.verify.results import Check, Verification
from l2norm.verify.runnable import Outputs, Runnable


def verify(
    path: Path,
    original: Path | None = None,
    *,
    inputs: Path | None = None,
    sizes: Sequence[str] = (),
    tolerance: float | None = None,
    on_step: Callable[[str], object] = lambda step: None,
) -> Verification:
    """Compare each node with the part that it replaced, and the outputs on each back end."""
    model = load_model(path)
    source = load_model(original) if original else model
    if len(required_inputs(model)) != len(required_inputs(source)):
        raise L2NormError(
            f"the models take different inputs: {list(required_inputs(model))} "
            f"and {list(required_inputs(source))}"
        )
    feeds = model_inputs(model if inputs else max(model, source, key=_fixed_sizes), inputs, sizes)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        job = _Job(path, original, model, source, feeds, tolerance, Path(folder))
        on_step("Running the reference")
        try:
            job.run_reference()
        except Exception as error:  # ONNX Runtime's errors share no other base class.
            raise cannot_run(original or path, error, inputs) from error
        on_step("Checking each node")
        job.check_graph()
        if not job.has_finite_reference():
            cause = ArithmeticError("its outputs hold no finite value to compare.")
            raise cannot_run(original or path, cause, inputs)
        for name, backend in job.available.items():
            on_step(f"Running {name}")
            job.check_backend(name, backend)
    return job.result


def _fixed_sizes(model: ir.Model) -> int:
    shapes = (value.shape or () for value in required_inputs(model).values())
    return sum(isinstance(size, int) for shape in shapes for size in shape)


class _Job:
    """One verification. Its methods are called in the order in which they stand."""

    def __init__(
        self,
        path: Path,
        original: Path | None,
        model: ir.Model,
        source: ir.Model,
        feeds: Feeds,
        tolerance: float | None,
        scratch: Path,
    ) -> None:
        self._path, self._original, self._feeds, self._scratch = path, original, feeds, scratch
        self._model, self._source = model, source
        self._given_limit = tolerance or 0
        self._limit = outputs.default_tolerance(model, source) if tolerance is None else tolerance
        self.available, missing = backends.at_hand()
        self.result = Verification(str(original or backends.STOCK), not_available=missing)
        self._cases = outputs.cases(feeds)
        self._probes: dict[ir.Node, Probe] = {}
        # The original with our nodes in it. With no original, that is the model itself.
        self._grafted: Callable[[], Runnable] | None = None
        self._run_grafted = cache(self._run_grafted_once)

    def run_reference(self) -> None:
        lacks_function = any(
            node.op_identifier() not in self._source.functions for node in our_nodes(self._source)
        )
        backend = backends.cpu_kernel if self._original and lacks_function else backends.stock
        file = Runnable.read(self._original or self._path, self._scratch)
        self._expected = outputs.Expectation(
            partial(self._run, file, backend), self._cases, self._limit
        )

    def has_finite_reference(self) -> bool:
        return outputs.has_finite_value(self._expected.outputs[GIVEN]) or outputs.has_finite_value(
            self._run_grafted(backends.cpu_kernel).get(GIVEN, {})
        )

    def check_graph(self) -> None:
        ours = Sampler(flatten(self._model), self._feeds)
        opset = self._source.opset_imports.get("")
        wanted = self._model.opset_imports.get("", 0)
        source = flatten(self._source, wanted) if self._original else None
        nodes, others = candidates(self._model, source)
        forward = [node.node for node in nodes if node.node.op_type in FORWARD]
        if not forward:
            self._note(f"{self._path} holds no {spec.FORWARD} node")
        ours.take(value for node in nodes for value in node.inputs)
        for node in forward:
            try:
                self._probes[node] = Probe(node, ours)
            except Exception as error:
                self.result.checks.append(node_check(node, None, 0, str(error)))
                nodes = [other for other in nodes if other.node is not node]
        if source:
            if opset == source.opset_imports.get("") or self._runs_as_reference(source):
                self._grafted = cache(partial(Runnable.write, source, self._scratch))
            self._check_against_original(ours, nodes, others)
        elif len(self._probes) == len(our_nodes(self._model)):
            self._grafted = cache(partial(Runnable.read, self._path, self._scratch))

    def _check_against_original(
        self, ours: Sampler, rewritten: list[Candidate], others: list[Candidate]
    ) -> None:
        source = self._source
        nodes = compare_nodes(rewritten, self._probes, ours, others, Sampler(source, self._feeds))
        self._report(nodes.checks, "nodes")
        if nodes.unpaired:
            names = ", ".join(repr(node.name) for node in nodes.unpaired)
            self._note(
                f"only the outputs check these, which match no part of the original: {names}"
            )
        if spec.KEPT_EPSILONS in self._model.metadata_props.keys() - source.metadata_props:
            self._note("no multiples of the inputs: the stock export lacks a recorded epsilon")
            self._cases = {GIVEN: self._feeds}

        remainder.graft(self._model, source, nodes.agreeing)
        if (weights := remainder.compare_weights(self._model, source)) is not None:
            self._report(weights, "weights")
        elif len(nodes.agreeing) == len(nodes.checks):
            self._note("the rest of the graph has other operators, so only the outputs check it")
            bodies = remainder.compare_bodies(ours, Sampler(source, self._feeds), self._limit)
            self._report(list(bodies), "bodies")

    def _runs_as_reference(self, converted: ir.Model) -> bool:
        """ONNX's converter changes the meaning of a few operators."""
        with suppress(Exception):
            file = Runnable.write(converted.clone(), self._scratch)
            (actual,) = self._run(file, backends.stock, [self._feeds])
            return self._expected.error(actual, self._expected.outputs[GIVEN]) <= self._limit
        return False

    def _report(self, checks: list[Check], noun: str) -> None:
        """Each check that fails, or else one line for all."""
        checks = [replace(check, limit=max(check.limit, self._given_limit)) for check in checks]
        if failed := [check for check in checks if check.verdict != "agrees"]:
            self.result.checks += failed
        elif checks:
            worst = max(checks, key=lambda check: check.error or 0)
            case = f"{len(checks)} {noun}" if len(checks) > 1 else worst.case
            self.result.checks.append(replace(worst, case=case, detail=""))
            for detail, count in Counter(check.detail for check in checks if check.detail).items():
                self._note(f"{detail}, at {count} node(s)")

    def check_backend(self, name: str, backend: backends.Backend) -> None:
        checks = self.result.checks
        # A GPU is held to what the CPU kernel gives.
        second = backend if backend is backends.stock else backends.cpu_kernel
        try:
            kinds = {probe.kind: probe for probe in self._probes.values()}
            checks += [probe.check(name, backend, self._scratch) for probe in kinds.values()]
            if name == self.result.reference:
                return
            file = Runnable.read(self._path, self._scratch)
            results = self._run(file, backend, list(self._cases.values()))
            for case, actual in zip(self._cases, results, strict=True):
                check = self._expected.check(
                    name, case, actual, lambda case: self._run_grafted(second).get(case)
                )
                if check:
                    checks.append(check)
                else:
                    self._note(f"{case}: not compared, since one rounding changes the reference")
        except Exception as error:
            checks.append(Check(name, GIVEN, None, self._limit, str(error)))

    def _run(self, file: Runnable, backend: backends.Backend, cases: list[Feeds]) -> list[Outputs]:
        runnable = file.widened_if_needed(backend, cases[0], self._scratch)
        if runnable is not file:
            self._note("ONNX Runtime lacks a bfloat16 operator, so a whole model ran in float32")
        return runnable.run(backend, cases)

    def _run_grafted_once(self, backend: backends.Backend) -> dict[str, Outputs]:
        """Nothing if the graft cannot run, as when the two models differ in type."""
        with suppress(Exception):
            if self._grafted:
                results = self._run(self._grafted(), backend, list(self._cases.values()))
                count = len(self._expected.outputs[GIVEN])
                own = (dict(islice(result.items(), count)) for result in results)
                return dict(zip(self._cases, own, strict=True))
        return {}

    def _note(self, note: str) -> None:
        if note not in self.result.notes:
            self.result.notes.append(note)
