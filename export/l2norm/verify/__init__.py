"""Check a model on every back end at hand, against its original or its own fallback."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx_ir as ir

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.graph import load_model
from l2norm.inputs import Feeds, cannot_run, model_inputs, required_inputs
from l2norm.verify import backends, outputs, ranges, sites
from l2norm.verify.epsilons import compare_sites
from l2norm.verify.files import Runnable
from l2norm.verify.results import Check, Verification


def verify(
    path: Path,
    original: Path | None = None,
    *,
    inputs: Path | None = None,
    sizes: Sequence[str] = (),
    tolerance: float | None = None,
    on_step: Callable[[str], object] = lambda step: None,
) -> Verification:
    """Compare the outputs, each site's epsilons, and each back end on rows of every size."""
    model = load_model(path)
    source = load_model(original) if original else model
    if len(required_inputs(model)) != len(required_inputs(source)):
        raise L2NormError(
            f"the models take different inputs: {list(required_inputs(model))} "
            f"and {list(required_inputs(source))}"
        )
    feeds = model_inputs(model if inputs else max(model, source, key=_fixed_sizes), inputs, sizes)
    limit = outputs.default_tolerance(model, source) if tolerance is None else tolerance
    available, missing = backends.at_hand()
    result = Verification(str(original or backends.STOCK), not_available=missing)
    carried = sites.distinct(list(sites.forward_nodes(model).values()))
    if not carried:
        result.notes.append(f"{path} holds no {spec.FORWARD} node")

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        on_step("Running the reference")
        probes = [sites.Probe(site, model, scratch) for site in carried]
        is_flawed = bool(original) and compare_sites(model, source, result)
        mended = Runnable.write(ranges.watched(source), scratch)
        subject = Runnable.read(path, scratch)
        reference = Runnable.read(original, scratch) if original else subject
        cases = outputs.cases(feeds)
        try:
            expectations = _expect(reference, mended, cases, limit, is_flawed)
        except Exception as error:  # ONNX Runtime's errors share no other base class.
            raise cannot_run(original or path, error, inputs) from error

        for name, backend in available.items():
            on_step(f"Running {name}")
            try:
                if name != result.reference:
                    results = subject.run(backend, list(cases.values()))
                    pairs = zip(expectations, results, strict=True)
                    result.checks += [expected.check(name, actual) for expected, actual in pairs]
                result.checks += [probe.check(name, backend) for probe in probes]
            except Exception as error:
                result.checks.append(Check(name, outputs.GIVEN, None, limit, str(error)))
    return result


def _fixed_sizes(model: ir.Model) -> int:
    shapes = (value.shape or () for value in required_inputs(model).values())
    return sum(isinstance(size, int) for shape in shapes for size in shape)


def _expect(
    reference: Runnable, mended: Runnable, cases: dict[str, Feeds], limit: float, is_flawed: bool
) -> list[outputs.Expectation]:
    """`mended` stands in for a reference that is flawed, or that leaves its range in a case."""
    feeds = list(cases.values())
    plain = reference.run(backends.or_evaluator(backends.stock), feeds)
    kernel = backends.or_evaluator(backends.cpu_kernel)
    best = mended.run(kernel, feeds + [outputs.nudged(case) for case in feeds])
    in_range = [ranges.squares_fit(results.pop(ranges.PEAKS, [])) for results in best]
    if not any(map(outputs.has_finite_value, (plain[0], best[0]))):
        raise ArithmeticError("its outputs hold no finite value to compare.")
    return [
        outputs.Expectation(
            case,
            plain[index],
            plain[0],
            best[index] if is_flawed or not in_range[index] else None,
            limit,
        ).allowing_for(best[index], best[len(feeds) + index])
        for index, case in enumerate(cases)
    ]
