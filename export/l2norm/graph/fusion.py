"""`fuse`: prepare the model, survey it, rewrite it and report."""

from contextlib import suppress

import onnx
import onnx_ir as ir

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.graph.checks import check_model
from l2norm.graph.fallback import STYLE, Style
from l2norm.graph.functions import add_functions, our_functions
from l2norm.graph.match.layout import Layout
from l2norm.graph.match.reasons import MismatchError
from l2norm.graph.match.survey import Survey
from l2norm.graph.neighbours import keep_neighbours
from l2norm.graph.nodes import (
    has_references,
    in_order,
    our_nodes,
    read_attributes,
    top_graphs,
)
from l2norm.graph.opset import MIN_OPSET, inline, raise_opset, standard_opset
from l2norm.graph.protos import from_proto, to_proto
from l2norm.graph.renamed import restore_names
from l2norm.graph.report import Refusal, Report, Site
from l2norm.graph.rewrite import Rewriter, annotate


def fuse(model: onnx.ModelProto) -> tuple[onnx.ModelProto, Report]:
    """A copy of the model with each L2 normalisation as one node, and what was done."""
    working = from_proto(model)
    report = fuse_model(working)
    if report.sites or report.notes:
        return to_proto(working), report
    unchanged = onnx.ModelProto()
    unchanged.CopyFrom(model)
    return unchanged, report


def fuse_model(model: ir.Model, *, trainable: bool = False) -> Report:
    """Fuse in place. With `trainable`, parameters are not taken for constants."""
    rewritten = set(restore_names(model))
    check_model(model)
    report = Report()
    _sort(model)
    opset = standard_opset(model)
    # One rewrite can make another possible, as when it removes a norm's other reader.
    while (survey := _survey(model, trainable, report)).matches or survey.dots:
        rewriter = Rewriter(model, survey)
        rewritten |= rewriter.run()
        report.notes += reversed(rewriter.notes)
    is_stale = False
    for node in in_order(model.graph):
        if node.domain == spec.DOMAIN:
            _note_broadcast(node, survey)
            # The fallback for all pairs is faster if it knows its inputs' ranks.
            inputs = filter(None, node.inputs) if node.op_type == spec.PAIRWISE else ()
            for value in (*inputs, *node.outputs):
                is_stale |= annotate(value, survey.facts[value])
    is_rearranged = not trainable and our_nodes(model) and keep_neighbours(model, survey.facts)
    for node in our_nodes(model):
        if not has_references(node):
            (report.sites if node in rewritten else report.existing).append(Site.of(node))
    report.refusals = [Refusal.of(node, reason) for node, reason in survey.refusals.items()]
    if not (rewritten or our_nodes(model)):
        return report
    before = _serialised_functions(model)
    add_functions(model)
    report.note_opset(opset, standard_opset(model))
    if not rewritten and before != _serialised_functions(model):
        change = "Updated the" if before else "Added the missing"
        report.notes.append(f"{change} fallback functions.")
    if not rewritten and is_stale:
        report.notes.append("Updated the shapes that the file gives for our nodes' outputs.")
    if not rewritten and is_rearranged:
        report.notes.append("Made ONNX Runtime treat the nodes around ours as around a chain.")
    return report


def _serialised_functions(model: ir.Model) -> list[onnx.FunctionProto]:
    return list(map(ir.serde.serialize_function, our_functions(model)))


def _note_broadcast(node: ir.Node, survey: Survey) -> None:
    """If a scaled node has no style and its S broadcasts, let its fallback skip the reshape."""
    if node.op_type == spec.SCALED_FORWARD and STYLE not in node.attributes:
        x, scale = (survey.facts[value] for value in node.inputs)
        with suppress(MismatchError):
            if Layout.of(x).fits_scale(scale.shape, read_attributes(node).axes):
                node.attributes.add(ir.AttrInt64(STYLE, Style.SCALE_BROADCASTS.value))


class FusePass(ir.passes.InPlacePass):
    """`fuse_model` as an onnx-ir pass. `report` is that of the last run."""

    def __init__(self, *, trainable: bool = False) -> None:
        super().__init__()
        self.trainable = trainable
        self.report = Report()

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        """Run the pass."""
        self.report = fuse_model(model, trainable=self.trainable)
        return ir.passes.PassResult(model, modified=bool(self.report.sites or self.report.notes))


def _sort(model: ir.Model) -> None:
    """ONNX requires topological order, but runtimes accept files without it."""
    for graph in top_graphs(model):
        seen: set[ir.Node | None] = {None}
        for node in in_order(graph):
            if not seen.issuperset(value.producer() for value in node.inputs if value):
                try:
                    graph.sort()
                except ValueError as error:
                    raise L2NormError("the model's graph has a cycle") from error
                break
            seen.add(node)


def _survey(model: ir.Model, trainable: bool, report: Report) -> Survey:
    """Find the matches, first raising the opset or inlining functions if they need that."""
    survey = Survey(model, trainable)
    if standard_opset(model) < MIN_OPSET and (survey.matches or survey.dots or our_nodes(model)):
        raise_opset(model, MIN_OPSET)
        survey = Survey(model, trainable)
    while survey.ambiguous:
        names = sorted(function.name for function in survey.ambiguous)
        report.notes.append(f"Inlined the functions {names}, whose calls fuse differently.")
        inline(model, survey.ambiguous.__contains__)
        survey = Survey(model, trainable)
    return survey
