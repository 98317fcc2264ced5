"""Each of our nodes against the part of the original that it replaced."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product

import ml_dtypes
import numpy as np
import onnx_ir as ir

from l2norm import spec
from l2norm.graph.nodes import our_nodes
from l2norm.verify.counterparts import Pair, Quotient, pairings, quotients
from l2norm.verify.excerpts import Sampler, cut, is_constant, start
from l2norm.verify.measure import WORST, elementwise_error
from l2norm.verify.probes import Probe, describe
from l2norm.verify.results import Check
from l2norm.verify.widening import BFLOAT16, FLOAT, FLOAT16, types_in

_DELETED_BY_PYTORCH = 1.0001e-8
_TAKEN_FOR_ONE = 1.1e-5  # PyTorch also deletes a factor that is this near to 1.
_LEAST_AFTER_CONVERSION = (5.96e-8, 1e-7)  # The two float16 converters raise a constant to these.


@dataclass
class Replacements:
    checks: list[Check] = field(default_factory=list)
    agreeing: list[Pair] = field(default_factory=list)
    unpaired: list[Quotient] = field(default_factory=list)


def node_check(node: ir.Node, error: float | None, limit: float, detail: str) -> Check:
    return Check("each node", f"node {node.name}", error, limit, detail)


def compare_nodes(probes: dict[Quotient, Probe], ours: Sampler, theirs: Sampler) -> Replacements:
    candidates = list(quotients(theirs.model)) if probes else []
    theirs.take(value for candidate in candidates for value in candidate.inputs)
    found = Replacements()
    for node, probe in probes.items():
        attempts = []
        for candidate, pair in pairings(node, ours, candidates, theirs):
            try:
                attempts.append(_compare(probe, pair, ours, theirs))
            except Exception as error:  # ONNX Runtime's errors share no other base class.
                attempts.append(node_check(node.node, None, 0, str(error)))
            if attempts[-1].verdict == "agrees":
                candidates.remove(candidate)
                found.agreeing.append(pair)
                del attempts[:-1]
                break
        if attempts:
            found.checks.append(min(attempts, key=lambda check: check.error or math.inf))
        else:
            found.unpaired.append(node)
    return found


def _compare(probe: Probe, pair: Pair, ours: Sampler, theirs: Sampler) -> Check:
    """If they agree only once an epsilon is as the stock tools leave it, the detail says so."""
    root, *our_rest = ours.compute(pair.ours.inputs)
    their_root, *their_rest = theirs.compute(pair.theirs.inputs)
    twins = {twin: ours.arrays[value] for value, twin in pair.shared.items()}
    their_rest = list(map(twins.get, pair.theirs.inputs[1:], their_rest))
    part = cut(theirs.model, [pair.theirs.end], pair.theirs.inputs)
    run_theirs = start(part, [their_root, *their_rest])
    tensors = probe.tensors(root.shape)
    expected = {
        size: run_theirs([x.astype(their_root.dtype), *their_rest])[0]
        for size, x in tensors.items()
    }

    def check(attributes: spec.Attributes, limit: float) -> Check:
        part = cut(ours.model, [pair.ours.end], pair.ours.inputs)
        node = next(node for node in our_nodes(part) if node.name == probe.node.name)
        for name, value in zip(spec.EPSILONS, attributes.epsilons, strict=True):
            node.attributes[name] = ir.AttrFloat32(name, value)
        try:
            run = start(part, [root, *our_rest])
            error, size = max(
                (elementwise_error(run([x.astype(root.dtype), *our_rest])[0], expected[size]), size)
                for size, x in tensors.items()
            )
        except Exception as failure:  # Such as a scale that does not fit wrong axes.
            return node_check(probe.node, WORST, limit, str(failure))
        detail = (
            f"axes {list(attributes.axes)}, {describe(attributes)}: off on values to {size:.1g}"
        )
        return node_check(probe.node, error, limit, detail if error > limit else "")

    # Both sides are widened, so only their constants show the rounding of a 16-bit type.
    narrowest = _narrowest(probe, pair, theirs.model)
    limit = max(float(ml_dtypes.finfo(narrowest.numpy()).eps), probe.summing_error, _TAKEN_FOR_ONE)
    if (first := check(probe.attributes, limit)).verdict == "differs":
        for remnant in _remnants(probe, narrowest):
            if (second := check(remnant, limit)).verdict == "agrees":
                lost = f"the original lost {describe(probe.attributes)}"
                return replace(second, detail=f"{lost}, leaving {describe(remnant)}")
    return first


def _narrowest(probe: Probe, pair: Pair, original: ir.Model) -> ir.DataType:
    root, *rest = pair.theirs.inputs
    variable = [root, *(value for value in rest if not is_constant(value))]
    types = {probe.dtype, *types_in(cut(original, [pair.theirs.end], variable))}
    return next((dtype for dtype in (BFLOAT16, FLOAT16) if dtype in types), FLOAT)


def _remnants(probe: Probe, dtype: ir.DataType) -> Iterator[spec.Attributes]:
    """What the stock tools are known to leave of the node's epsilons."""
    recorded = probe.node.metadata_props.get(spec.KEPT_EPSILONS, "").split()
    floors = (0, *_LEAST_AFTER_CONVERSION) if dtype == FLOAT16 else (0,)
    options = []
    for name, true in zip(spec.EPSILONS, probe.attributes.epsilons, strict=True):
        is_clamp = name == "min_norm"
        with np.errstate(over="ignore"):
            left = {
                float(dtype.numpy().type(max(true**power, floor))) ** (1 / power)
                for power in ((1, 2) if is_clamp else (1,))  # It may clamp the sum of squares.
                for floor in (floors if true else ())
            }
        if not is_clamp and true <= _DELETED_BY_PYTORCH:
            left.add(0)
        if f"{name}={true:g}" not in recorded:
            left.discard(0)
        others = (v for v in left if v < math.inf and not math.isclose(v, true, rel_tol=1e-6))
        options.append([true, *sorted(others)])
    for epsilons in list(product(*options))[1:]:
        yield spec.Attributes(probe.attributes.axes, *epsilons)


def is_in_recorded_cosine(node: Quotient) -> bool:
    """The TorchScript exporter's `cosine_similarity` clamps the product of the two norms."""
    readers = [reader for value in node.ends for reader in value.consumers()]
    is_summed = any(reader.op_type == "ReduceSum" for reader in readers)
    return is_summed and spec.KEPT_EPSILONS in node.node.metadata_props
