"""Check a model on every back end at hand, against its original or its own fallback."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx_ir as ir

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.graph import load_model
from l2norm.inputs import Feeds, model_inputs, required_inputs
from l2norm.verify import backends, outputs, sites
from l2norm.verify.epsilons import compare_sites
from l2norm.verify.files import Runnable
from l2norm.verify.results import Check, Verification

# Past this, or its inverse, a chain's float32 squares leave their range.
_SAFE_MAGNITUDE = 1e18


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
        mended = None
        if original:
            lacks_range = not 1 / _SAFE_MAGNITUDE < outputs.largest_input(feeds) < _SAFE_MAGNITUDE
            if compare_sites(model, source, result) or lacks_range:
                mended = Runnable.write(source, scratch)
        subject = Runnable.read(path, scratch)
        reference = Runnable.read(original, scratch) if original else subject
        cases = outputs.cases(feeds)
        try:
            expectations = _expect(reference, mended, cases, limit)
        except Exception as error:  # ONNX Runtime's errors share no other base class.
            hint = (
                "" if inputs else " If the generated inputs do not suit it, give sizes or inputs."
            )
            raise L2NormError(f"cannot run {str(original or path)!r}: {error}{hint}") from error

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
    reference: Runnable, mended: Runnable | None, cases: dict[str, Feeds], limit: float
) -> list[outputs.Expectation]:
    feeds = list(cases.values())
    nudged = [outputs.nudged(case) for case in feeds]
    plain = reference.run(
        backends.or_evaluator(backends.stock), feeds if mended else feeds + nudged
    )
    kernel = backends.or_evaluator(backends.cpu_kernel)
    best = mended.run(kernel, feeds + nudged) if mended else plain
    return [
        outputs.Expectation(
            case, plain[index], plain[0], best[index] if mended else None, limit
        ).allowing_for(best[len(feeds) + index])
        for index, case in enumerate(cases)
    ]
