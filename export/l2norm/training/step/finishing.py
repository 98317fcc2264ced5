"""From a trace to a model that holds a check for each of the trace's assumptions."""

import onnx_ir as ir
import sympy
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from l2norm.exporter import places
from l2norm.exporter.optimise import optimise
from l2norm.graph import fuse_model
from l2norm.graph.nodes import origins
from l2norm.training.step import agreement, batch_checks, size_checks, translation
from l2norm.training.step.size_checks import Source
from l2norm.training.step.sizes import Assumption, Symbol
from l2norm.training.step.tracing import Trace

_FIX_THE_SIZES = ". Try fewer variable axes in dynamic_axes"


def checked_model(trace: Trace, outputs: list[str], *, is_step: bool) -> ir.Model:
    """A model for prediction is optimised as a stock export is, and takes an empty batch."""
    model = translation.translate(trace.graph)
    graph, counts = model.graph, [f"count_{index}" for index in range(len(trace.data.tensors))]
    names = {str(symbol): name for name, symbol in trace.symbols.items()}
    translation.name(model, list(trace.signature.examples), outputs + counts, names)
    batch_checks.name_for_causes(model)
    fuse_model(model, trainable=True)
    # Before the checks of sizes, which the optimiser would find needless, given the shapes.
    with places.blamed("ONNX Script cannot optimise the graph", advice=_FIX_THE_SIZES):
        (translation.tidy if is_step else optimise)(model)
    found = [origins(graph.outputs.pop(len(outputs)), "Identity")[-1] for _ in counts]
    _declare_sizes(graph, trace)

    sources = _inputs_sizes(graph, trace)
    assumptions = _equal_sizes(graph, trace, sources)
    if is_step:  # It would divide by an empty batch's size.
        assumptions += [
            Assumption(sympy.Ne(symbol, 0, evaluate=False), f"{source.value.name} is empty")
            for symbol, source in _inputs_sizes(graph, trace).items()
            if source.name not in trace.fixed
        ]
    fixed = {trace.symbols[name] for name in trace.fixed}  # The runtime checks those itself.
    assumed = trace.sizes.assumptions(list(trace.symbols.values()))
    assumptions += [a for a in assumed if not a.condition.free_symbols <= fixed]
    for symbol, (index, axis) in trace.data.sources.items():
        sources[symbol] = Source(found[index], axis, counts[index])
    size_checks.add(graph, assumptions, sources)
    RemoveUnusedNodesPass()(model)
    _name_checks(model)
    return model


def compare(
    model: ir.Model, trace: Trace, reference: agreement.Reference | None, *, is_pytorch: bool
) -> None:
    """Raises if the model is wrong, but adds a check where only a size of 1 makes it so."""
    comparison = agreement.Comparison(model, trace.signature, reference)
    comparison.on_the_example()
    variable = [name for name in trace.symbols if name not in trace.fixed]
    comparison.on_other_sizes(variable)
    # Only PyTorch itself can show that squeezing an axis of length 1 changes nothing.
    unproven = () if is_pytorch else trace.sizes.squeezed
    sizes = {name: trace.symbols[name] for name in variable}
    unfit = [
        size for name, size in sizes.items() if size in unproven or comparison.fails_at_one(name)
    ]
    size_checks.add(
        model.graph, [_not_one(size, trace) for size in unfit], _inputs_sizes(model.graph, trace)
    )
    _name_checks(model)


def _not_one(size: Symbol, trace: Trace) -> Assumption:
    place = trace.sizes.squeezed.get(size)
    culprit = "the model" if place is None else f"the squeeze{place}"
    return Assumption(sympy.Ne(size, 1), f"{culprit} was exported only for {{condition}}")


def _variable_axes(graph: ir.Graph, trace: Trace) -> list[Source]:
    return [
        Source(value, axis, name)
        for value in graph.inputs
        for axis, name in trace.signature.axes.get(str(value.name), {}).items()
    ]


def _declare_sizes(graph: ir.Graph, trace: Trace) -> None:
    """The tracer spells a size in terms of any other that it has assumed to be related."""
    for source in _variable_axes(graph, trace):
        assert source.value.shape is not None
        if source.name not in trace.fixed:
            sizes = list(source.value.shape)
            sizes[source.axis or 0] = ir.SymbolicDim(source.name)
            source.value.shape = ir.Shape(sizes)


def _inputs_sizes(graph: ir.Graph, trace: Trace) -> dict[Symbol, Source]:
    sources: dict[Symbol, Source] = {}
    for source in _variable_axes(graph, trace):
        sources.setdefault(trace.symbols[source.name], source)
    return sources


def _equal_sizes(graph: ir.Graph, trace: Trace, sources: dict[Symbol, Source]) -> list[Assumption]:
    """A runtime would broadcast one target over a batch. `sources` takes up the further axes."""
    assumptions = []
    for source in _variable_axes(graph, trace):
        first = sources[symbol := trace.symbols[source.name]]
        if source != first and source.name not in trace.fixed:
            sources[other := sympy.Dummy()] = source
            cause = f"{first.value.name} and {source.value.name} differ in {source.name}"
            assumptions.append(Assumption(sympy.Eq(symbol, other), cause))
    return assumptions


def _name_checks(model: ir.Model) -> None:
    batch_checks.name_for_causes(model)
    NameFixPass()(model)
