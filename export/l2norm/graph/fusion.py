"""`fuse`: prepare the model, survey it, rewrite it and report."""

import onnx
import onnx_ir as ir

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.graph.checks import check_model, from_proto
from l2norm.graph.fallback import MIN_OPSET, add_functions, standard_opset
from l2norm.graph.nodes import all_nodes, has_references, in_order, our_nodes, top_graphs
from l2norm.graph.opset import inline, raise_opset
from l2norm.graph.report import Refusal, Report, Site
from l2norm.graph.rewrite import Rewriter, annotate
from l2norm.graph.tracing import REDUCTIONS
from l2norm.graph.walk import Survey


def fuse(model: onnx.ModelProto) -> tuple[onnx.ModelProto, Report]:
    """A copy of the model with each L2 normalisation as one node, and what was done."""
    working = from_proto(model)
    report = fuse_model(working)
    if report.sites or report.notes:
        return ir.serde.serialize_model(working), report
    unchanged = onnx.ModelProto()
    unchanged.CopyFrom(model)
    return unchanged, report


def fuse_model(model: ir.Model, *, trainable: bool = False) -> Report:
    """Fuse in place. With `trainable`, parameters are not taken for constants."""
    check_model(model)
    report = Report()
    triggers = {*REDUCTIONS, "LpNormalization", *spec.SIGNATURES}
    if not any(node.op_type in triggers for node in all_nodes(model)):
        return report
    _sort(model)
    survey = _survey(model, trainable, report)
    rewritten = Rewriter(model, survey).run() if survey.matches else set()
    for node in in_order(model.graph):
        if node.domain == spec.DOMAIN:
            for output in node.outputs:
                annotate(output, survey.facts[output])
    nodes = our_nodes(model)
    for node in nodes:
        if not has_references(node):
            (report.sites if node in rewritten else report.existing).append(Site.of(node))
    report.refusals = [
        Refusal.of(node, reason)
        for node, reason in survey.refusals.items()
        if node.graph is not None
    ]
    if not rewritten and all(node.op_identifier() in model.functions for node in nodes):
        return report
    add_functions(model)
    if not rewritten:
        report.notes.append("Added the missing fallback functions.")
    return report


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
    """Match, after any change that the matches turn out to need."""
    survey = Survey(model, trainable)
    if standard_opset(model) < MIN_OPSET and (survey.matches or our_nodes(model)):
        report.notes.append(raise_opset(model))
        survey = Survey(model, trainable)
    while survey.ambiguous:
        names = sorted(function.name for function in survey.ambiguous)
        report.notes.append(f"Inlined the functions {names}, whose calls fuse differently.")
        inline(model, survey.ambiguous.__contains__)
        survey = Survey(model, trainable)
    return survey
