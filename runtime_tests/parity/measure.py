"""Runs a case on a back end and measures it against the oracle."""

from dataclasses import dataclass

from l2norm import reference
from runtime_tests.parity import values

DIRECTIONS = ("forward", "gradient")


@dataclass(frozen=True)
class Result:
    label: str
    error: float  # forward: ULP; otherwise a share of the kernels' bound
    allowed: float


def kernel_promise(case, direction):
    if direction != "forward":
        return 1
    return reference.FORWARD_ULP[case.type] + (case.scale is not None and case.dtype.itemsize > 2)


def fallback_promise(case, direction):
    """The kernels' promise, plus what a runtime loses by adding a sum's terms one by one."""
    if direction == "cosine":
        return 1 + 2 * case.length / reference.COSINE_ROUNDOFFS
    if direction == "pairwise":
        return 1 + 2 * case.length / reference.pairwise_roundoffs(case.length)
    outer, length, inner = case.extents
    if direction == "gradient":
        scale_terms = outer * length * inner / case.scale_shape[0] if case.scale else 0
        return 1 + max(length, scale_terms) / reference.GRADIENT_ROUNDOFFS
    return kernel_promise(case, direction) + (length / 2 if case.dtype.itemsize > 2 else 0)


def _check_form(actual, like):
    assert (actual.dtype, actual.shape) == (like.dtype, like.shape)


def _forward_error(run, case, kind):
    _, x, scale = values.make(case, kind)
    y = run(x, scale)
    _check_form(y, x)
    return reference.forward_error(y, x, case.attributes, scale)


def _gradient_error(run, case, kind):
    dy, x, scale = values.make(case, kind)
    dx, dscale = run(dy, x, scale)
    _check_form(dx, x)
    error = reference.gradient_error(dx, dy, x, case.attributes, scale)
    if scale is None:
        return error
    _check_form(dscale, scale)
    return max(error, reference.scale_gradient_error(dscale, dy, x, case.attributes, scale))


def _cosine_error(run, pair, kind):
    c = run(*(operands := pair.make(kind)))
    assert (c.dtype, c.shape) == (pair.dtype, pair.result_shape), pair
    return pair.error(c, *operands)


_ERRORS = {
    "forward": _forward_error,
    "gradient": _gradient_error,
    "cosine": _cosine_error,
    "pairwise": _cosine_error,
}


def measure(backend, case, direction, kinds=None):
    """One Result for each kind of value."""
    run = getattr(backend, direction)(case)
    allowed = (kernel_promise if backend.is_kernel else fallback_promise)(case, direction)
    return [
        Result(f"{case}, {kind}", _ERRORS[direction](run, case, kind), allowed)
        for kind in kinds or (values.KINDS if backend.is_kernel else values.MODERATE)
    ]


def assert_promise_kept(backend, cases, direction, kinds=None):
    results = [result for case in cases for result in measure(backend, case, direction, kinds)]
    assert results
    broken = [result for result in results if not result.error <= result.allowed]
    assert not broken, f"{len(broken)} of {len(results)}:\n" + "\n".join(map(str, broken[:12]))


def both_directions(kernels, case, dy, x, scale):
    results = [kernels.forward(case)(x, scale), *kernels.gradient(case)(dy, x, scale)]
    return [result for result in results if result is not None]


def assert_contract(kernels, case, dy, x, scale):
    y, dx, *dscale = both_directions(kernels, case, dy, x, scale)
    assert reference.forward_error(y, x, case.attributes, scale) <= kernel_promise(case, "forward")
    assert reference.gradient_error(dx, dy, x, case.attributes, scale) <= 1
    for result in dscale:
        assert reference.scale_gradient_error(result, dy, x, case.attributes, scale) <= 1
