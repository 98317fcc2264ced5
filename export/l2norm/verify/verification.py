"""The steps of `verify`: each node, the rest of the graph, then the outputs on each back end."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path

import onnx_ir as ir

from l2norm import spec
from l2norm.graph import load_model
from l2norm.graph.nodes import our_nodes
from l2norm.graph.report import in_short
from l2norm.inputs import Feeds, cannot_run, model_inputs
from l2norm.verify import backends, outputs, remainder
from l2norm.verify.backends import RUN_ERRORS, Backend
from l2norm.verify.counterparts import FORWARD, Candidate, candidates
from l2norm.verify.excerpts import flatten
from l2norm.verify.interface import input_differences
from l2norm.verify.measure import WORST
from l2norm.verify.outputs import GIVEN
from l2norm.verify.probes import Probe
from l2norm.verify.replacements import compare_nodes, node_check
from l2norm.verify.results import Check, Verification
from l2norm.verify.runnable import Outputs, Runnable
from l2norm.verify.sampling import Sampler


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
    differences = list(input_differences(model, source))
    feeds = model_inputs(model, inputs, sizes, original=source)
    single = feeds if inputs else model_inputs(model, None, sizes, original=source, batch=1)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        job = _Job(path, original, model, source, feeds, tolerance, Path(folder))
        stack.callback(job.close_sessions)  # Windows cannot delete weights that are mapped.
        if any(single[name].shape != array.shape for name, array in feeds.items()):
            job.cases[f"{GIVEN} in a batch of 1"] = single
        del single
        on_step("Running the reference")
        try:
            is_finite = job.run_reference()
        except RUN_ERRORS as error:
            raise cannot_run(original or path, error, inputs) from error
        on_step("Checking each node")
        job.check_graph()
        if not (is_finite or job.has_finite_graft()):
            cause = ArithmeticError("its outputs hold no finite value to compare.")
            raise cannot_run(original or path, cause, inputs)
        for name, backend in job.available.items():
            on_step(f"Running {name}")
            job.check_backend(name, backend)
    job.result.notes += differences
    return job.result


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
        self.cases = {GIVEN: feeds}
        self._has_multiples = True
        self._probes: dict[ir.Node, Probe] = {}
        self._file = Runnable.of(model, path, scratch)
        # The original with our nodes in it. With no original, that is the model itself.
        self._grafted: Callable[[], Runnable] | None = None
        self._sessions: dict[tuple[Path, Backend], Callable[[Feeds], Outputs]] = {}

    def run_reference(self) -> bool:
        """Whether it gives any finite value."""
        source = self._source
        is_bare = any(node.op_identifier() not in source.functions for node in our_nodes(source))
        backend = backends.cpu_kernel if self._original and is_bare else backends.stock
        file = Runnable.of(source, self._original, self._scratch) if self._original else self._file
        self._reference = partial(self._run, file, backend)
        given = self._reference(self._feeds)
        self._expectation = outputs.Expectation(given, self._limit)
        self.close_sessions()
        return outputs.has_finite_value(given)

    def check_graph(self) -> None:
        ours = Sampler(flatten(self._model), self._feeds)
        opset = self._source.opset_imports.get("")
        wanted = self._model.opset_imports.get("", 0)
        source = flatten(self._source, wanted) if self._original else None
        nodes, others = candidates(self._model, source)
        forward = [node.node for node in nodes if node.node.op_type in FORWARD]
        if not forward:
            self._note(f"{self._path} holds no {spec.FORWARD} node")
        operands = (value for node in forward for value in node.inputs if value)
        ours.take([*(value for node in nodes for value in node.inputs), *operands])
        for node in forward:
            try:
                self._probes[node] = Probe(node, ours)
            except RUN_ERRORS as error:
                self.result.checks.append(node_check(node, None, 0, str(error)))
                nodes = [other for other in nodes if other.node is not node]
        if source:
            if opset == source.opset_imports.get("") or self._runs_as_reference(source):
                self._grafted = cache(partial(Runnable.write, source, self._scratch))
            self._check_against_original(ours, nodes, others)
        elif len(self._probes) == len(our_nodes(self._model)):
            self._grafted = lambda: self._file

    def _runs_as_reference(self, converted: ir.Model) -> bool:
        """Raising the opset must not have changed what the original computes."""
        try:
            file = Runnable.write(converted.clone(), self._scratch)
            actual = self._run(file, backends.stock, self._feeds)
            return self._expectation.error(actual, self._reference(self._feeds)) <= self._limit
        except RUN_ERRORS:
            return False
        finally:
            self.close_sessions()

    def _check_against_original(
        self, ours: Sampler, rewritten: list[Candidate], others: list[Candidate]
    ) -> None:
        source = self._source
        nodes = compare_nodes(rewritten, self._probes, ours, others, Sampler(source, self._feeds))
        self._report(nodes.checks, "nodes")
        if nodes.unpaired:
            names = in_short(repr(node.name) for node in nodes.unpaired)
            self._note(
                f"only the outputs check these, which match no part of the original: {names}"
            )
        if spec.KEPT_EPSILONS in self._model.metadata_props.keys() - source.metadata_props:
            self._note("no multiples of the inputs: the stock export lacks a recorded epsilon")
            self._has_multiples = False

        remainder.graft(self._model, source, nodes.agreeing)
        if (weights := remainder.compare_in_place(self._model, source)) is not None:
            self._report(weights, "weights")
            return
        weights, unpaired = remainder.compare_by_contents(self._model, source)
        self._report(weights, "weights")
        if len(nodes.agreeing) == len(nodes.checks):
            self._note("the rest of the graph has other operators, which only the outputs check")
            if unpaired:
                names = in_short(map(repr, unpaired))
                self._note(f"only the outputs check these weights, which match no other: {names}")
            bodies = remainder.compare_bodies(ours, Sampler(source, self._feeds), self._limit)
            self._report(list(bodies), "bodies")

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

    def has_finite_graft(self) -> bool:
        return outputs.has_finite_value(self._run_grafted(backends.cpu_kernel, self._feeds) or {})

    def check_backend(self, name: str, backend: Backend) -> None:
        checks, skipped = self.result.checks, defaultdict(list)
        try:
            kinds = {probe.kind: probe for probe in self._probes.values()}
            checks += [probe.check(name, backend, self._scratch) for probe in kinds.values()]
            for case, feeds in self._all_cases() if name != self.result.reference else ():
                if isinstance(found := self._check_outputs(name, backend, case, feeds), Check):
                    checks.append(found)
                else:
                    skipped[found].append(case)
        except RUN_ERRORS as error:
            checks.append(Check(name, GIVEN, None, self._limit, str(error)))
        for reason, cases in skipped.items():
            self._note(f"{', '.join(cases)}: not compared, since {reason}")
        self.close_sessions()

    def _all_cases(self) -> Iterator[tuple[str, Feeds]]:
        yield from self.cases.items()
        yield from outputs.multiples(self._feeds) if self._has_multiples else ()

    def _check_outputs(self, name: str, backend: Backend, case: str, feeds: Feeds) -> Check | str:
        """The check, or why there can be none."""
        try:
            expected = self._reference(feeds)
        except RUN_ERRORS:
            return "the reference cannot run on them"
        try:
            actual = self._run(self._file, backend, feeds)
        except RUN_ERRORS as error:
            if case == GIVEN:
                raise
            return Check(name, case, WORST, self._limit, f"only the reference runs: {error}")
        # A GPU is held to what the CPU kernel gives. That kernel cannot vouch for itself.
        second = backend if backend is backends.stock else backends.cpu_kernel
        is_alone = backend is second and self._grafted is not None and not self._original
        grafted = (lambda _: None) if is_alone else partial(self._run_grafted, second)
        check = self._expectation.check(
            name, case, feeds, actual, expected, self._reference, grafted
        )
        if check and is_alone and check.limit < (check.error or 0) < WORST:
            return (
                "the kernel and the fallback give other results, and only the original can show "
                "whether that comes from a rounding or an overflow in our nodes"
            )
        return check or "one rounding changes the reference"

    def _run_grafted(self, backend: Backend, feeds: Feeds) -> Outputs | None:
        """None if the graft cannot run, as when the two models differ in type."""
        with suppress(*RUN_ERRORS):
            if self._grafted:
                results = self._run(self._grafted(), backend, feeds)
                return dict(islice(results.items(), len(self._expectation.names)))
        return None

    def _run(self, file: Runnable, backend: Backend, feeds: Feeds) -> Outputs:
        if (key := (file.path, backend)) not in self._sessions:
            try:
                self._sessions[key] = file.open(backend, feeds)
            except RUN_ERRORS:
                if not file.holds_bfloat16:
                    raise
                self._sessions[key] = file.widened(self._scratch).open(backend, feeds)
                self._note(
                    "ONNX Runtime lacks a bfloat16 operator, so a whole model ran in float32"
                )
        return self._sessions[key](feeds)

    def close_sessions(self) -> None:
        self._sessions.clear()

    def _note(self, note: str) -> None:
        if note not in self.result.notes:
            self.result.notes.append(note)
