"""Each of our nodes against the part of the original that it replaced."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, product

import numpy as np
import onnx_ir as ir

from l2norm import spec
from l2norm.graph.nodes import all_nodes, our_nodes, reads_only_shape
from l2norm.spec import describe_epsilons
from l2norm.verify.backends import RUN_ERRORS
from l2norm.verify.counterparts import Candidate, Part
from l2norm.verify.excerpts import cut, start
from l2norm.verify.measure import WORST
from l2norm.verify.pairing import Pair, Pairing
from l2norm.verify.probes import LARGEST_OF_TWO, Function, Probe, Rows, Sizes
from l2norm.verify.results import Check
from l2norm.verify.sampling import Sampler
from l2norm.verify.widening import FLOAT, FLOAT16, narrowest, rounding_error, types_in

_DELETED_BY_PYTORCH = 1.0001e-8
_TAKEN_FOR_ONE = 1.1e-5  # PyTorch also deletes a factor that is this near to 1.
_LEAST_AFTER_CONVERSION = (5.96e-8, 1e-7)  # The two float16 converters raise a constant to these.
_UNDER_ANY_CLAMP = 1e-14


@dataclass
class Replacements:
    checks: list[Check] = field(default_factory=list)
    agreeing: list[Pair] = field(default_factory=list)  # in the order of the graph
    unpaired: list[ir.Node] = field(default_factory=list)


def node_check(node: ir.Node, error: float | None, limit: float, detail: str) -> Check:
    return Check("each node", f"node {node.name or node.outputs[0].name}", error, limit, detail)


def compare_nodes(
    nodes: list[Candidate],
    probes: dict[ir.Node, Probe],
    ours: Sampler,
    others: list[Candidate],
    theirs: Sampler,
) -> Replacements:
    pairing = Pairing(ours, others, theirs)
    found, proven = Replacements(), set[ir.Node]()
    # The normalisations ahead of a matrix product may have no counterparts of their own.
    for candidate in sorted(nodes, key=lambda candidate: not candidate.is_dot):
        node, attempts = candidate.node, []
        readers = [reader for reader in node.outputs[0].consumers() if not reads_only_shape(reader)]
        if proven.issuperset([node, *readers]) and not node.outputs[0].is_graph_output():
            continue
        for other, pair in pairing.options(candidate):
            try:
                inside = [probes[step] for step in pair.ours.nodes if step in probes]
                attempts.append(_compare(candidate, inside, pair, ours, theirs))
            except RUN_ERRORS as error:
                attempts.append(node_check(node, None, 0, str(error)))
            if attempts[-1].verdict == "agrees":
                pairing.take(other)
                found.agreeing.append(pair)
                proven.update(pair.ours.nodes if candidate.is_dot else ())
                del attempts[:-1]
                break
        if attempts:
            found.checks.append(min(attempts, key=lambda check: check.error or math.inf))
        elif node in probes:
            found.unpaired.append(node)
    order = {node.outputs[0]: n for n, node in enumerate(all_nodes(ours.model)) if node.outputs}
    found.agreeing.sort(key=lambda pair: order[pair.ours.end])
    return found


def _compare(
    candidate: Candidate, probes: list[Probe], pair: Pair, ours: Sampler, theirs: Sampler
) -> Check:
    """If they agree only once an epsilon is as the stock tools leave it, the detail says so."""
    samples = [ours.samples[root] for root in pair.ours.roots]
    shapes = [sample.shape for sample in samples]
    dtype, length = FLOAT, max(map(max, filter(None, shapes)), default=1)
    if probes:
        dtype, length = probes[0].dtype, probes[0].length
    held = (ir.DataType.from_numpy(sample.elements.dtype) for sample in samples)
    rows = Rows(shapes, [t if t.is_integer() else dtype for t in held], length, candidate.is_dot)
    shared = {twin: value for value in pair.ours.others if (twin := pair.shared[value])}
    twins = dict(zip(shared, ours.compute(list(shared.values())), strict=True))
    expected = _function(theirs, pair.theirs, twins, {})
    # Both sides are widened, so only their constants show the rounding of a 16-bit type.
    types = {dtype, *types_in(cut(theirs.model, [pair.theirs.end], pair.theirs.inputs))}
    limit = max(rounding_error(types), rows.summing_error, _TAKEN_FOR_ONE)

    def check(attributes: Sequence[spec.Attributes], cases: list[Sizes]) -> Check:
        try:
            named = {probe.node.name: a for probe, a in zip(probes, attributes, strict=True)}
            error, sizes = rows.worst(_function(ours, pair.ours, {}, named), expected, cases)
        except RUN_ERRORS as failure:  # Such as a scale that does not fit wrong axes.
            return node_check(candidate.node, WORST, limit, str(failure))
        nodes = (f"axes {list(a.axes)}, {describe_epsilons(a)}" for a in attributes)
        what = "; ".join(nodes) or "its result"
        how = "another shape, sign or a NaN" if error == WORST else "off"
        detail = f"{what}: {how} on values to {' and '.join(f'{size:.1g}' for size in sizes)}"
        return node_check(candidate.node, error, limit, detail if error > limit else "")

    true = [probe.attributes for probe in probes]
    if (first := check(true, cases := rows.sizes(true))).verdict == "agrees" or not probes:
        return first
    remnants = list(product(*(_remnants(probe, narrowest(types)) for probe in probes)))
    for remnant in islice(remnants, 1, None):
        if (second := check(remnant, cases)).verdict == "agrees":
            lost = f"the original lost {describe_epsilons(true[0])}"
            return replace(second, detail=f"{lost}, leaving {describe_epsilons(remnant[0])}")
    if candidate.is_dot and all(_is_recorded(probe, "min_norm") for probe in probes):
        # Far from where it starts to act, a clamp on the product is one of its root on each norm.
        has_table = len(candidate.sides) == 1  # whose rows cannot be made tiny
        far = [LARGEST_OF_TWO] if has_table else [_UNDER_ANY_CLAMP, LARGEST_OF_TWO]
        rows = replace(rows, types=[FLOAT if t.is_floating_point() else t for t in rows.types])
        for remnant in remnants:
            roots = [replace(a, min_norm=math.sqrt(a.min_norm)) for a in remnant]
            cases = [(size,) * len(shapes) for size in far]
            second = check(remnant if has_table else roots, cases)
            if second.verdict == "agrees":
                return replace(second, detail="the original clamps the product of the two norms")
    return first


def _function(
    sampler: Sampler,
    part: Part,
    given: dict[ir.Value, np.ndarray],
    attributes: dict[str | None, spec.Attributes],
) -> Function:
    """The part as a function of its roots, with these other inputs and these nodes' epsilons."""
    roots = [sampler.samples[root].elements for root in part.roots]
    own = [value for value in part.others if value not in given]
    arrays = {**dict(zip(own, sampler.compute(own), strict=True)), **given}
    others = [arrays[value] for value in part.others]
    excerpt = cut(sampler.model, [part.end], part.inputs)
    for node in our_nodes(excerpt):
        if node.name in attributes:
            for name, value in spec.named_epsilons(attributes[node.name]).items():
                node.attributes[name] = ir.AttrFloat32(name, value)
    run = start(excerpt, [*roots, *others])
    types = [root.dtype for root in roots]
    return lambda tensors: run([*map(np.asarray, tensors, types), *others])[0]


def _is_recorded(probe: Probe, name: str) -> bool:
    recorded = probe.node.metadata_props.get(spec.KEPT_EPSILONS, "").split()
    return f"{name}={getattr(probe.attributes, name):g}" in recorded


def _remnants(probe: Probe, dtype: ir.DataType) -> Iterator[spec.Attributes]:
    """The node's epsilons, then what the stock tools are known to leave of them."""
    floors = (0, *_LEAST_AFTER_CONVERSION) if dtype == FLOAT16 else (0,)
    options = {}
    for name, true in spec.named_epsilons(probe.attributes).items():
        is_clamp = name in spec.CLAMPS
        with np.errstate(over="ignore"):
            left = {
                float(dtype.numpy().type(max(true**power, floor))) ** (1 / power)
                for power in ((1, 2) if is_clamp else (1,))  # It may clamp the sum of squares.
                for floor in (floors if true else ())
            }
        if not is_clamp and true <= _DELETED_BY_PYTORCH:
            left.add(0)
        if not _is_recorded(probe, name):
            left.discard(0)
        others = (v for v in left if v < math.inf and not math.isclose(v, true, rel_tol=1e-6))
        options[name] = [true, *sorted(others)]
    for epsilons in product(*options.values()):
        yield replace(probe.attributes, **dict(zip(options, epsilons, strict=True)))  # type: ignore[arg-type]
