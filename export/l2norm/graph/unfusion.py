"""Turns our nodes back into standard ops, for runtimes that ignore local functions."""

import warnings
from collections.abc import Callable

import onnx
import onnx_ir as ir

from l2norm import spec
from l2norm.graph.checks import check_model
from l2norm.graph.fallback import Expansion
from l2norm.graph.functions import complete_attributes, remove_functions
from l2norm.graph.fusion import fuse_model
from l2norm.graph.lp_normalization import LpNormalization, dropped_epsilons, obstacle
from l2norm.graph.neighbours import second_readers
from l2norm.graph.nodes import (
    Inserter,
    Names,
    all_graphs,
    has_references,
    made_by,
    node_dtype,
    opset_imports,
    our_nodes,
)
from l2norm.graph.opset import FUNCTION_OPSET, MIN_OPSET, raise_opset, standard_opset, without_calls
from l2norm.graph.protos import from_proto, to_proto
from l2norm.graph.renamed import restore_names
from l2norm.graph.report import Refusal, Report, Site

_NEWER_LP_OPSET = 22


def unfuse(model: onnx.ModelProto, *, lp_normalization: bool = False) -> onnx.ModelProto:
    """A copy of the model with standard ops in place of ours.

    With `lp_normalization`, a warning names each epsilon that is dropped, and each normalisation
    that could not become that operator. `unfuse_model` returns them as a report.
    """
    working = from_proto(model)
    report = unfuse_model(working, lp_normalization=lp_normalization)
    for entry in (*report.dropped_epsilons, *report.refusals):
        warnings.warn(str(entry), stacklevel=2)
    return to_proto(working)


def unfuse_model(model: ir.Model, *, lp_normalization: bool = False) -> Report:
    """Unfuse in place. The report's sites are the nodes that were replaced.

    With `lp_normalization`, they are the normalisations, fused or not, that became that operator.
    """
    if lp_normalization:
        return _to_lp_normalization(model)
    return expand_nodes(model, lambda _: Expansion)


def _to_lp_normalization(model: ir.Model) -> Report:
    restore_names(model)
    check_model(model)
    if any(map(has_references, our_nodes(model))):
        without_calls(model)
    fused = fuse_model(model)
    report = Report(refusals=fused.refusals, notes=fused.notes)
    forms: dict[ir.Node, type[Expansion]] = {}
    for node in our_nodes(model):
        if cause := obstacle(node):
            reason = f"{cause}, so it is written without LpNormalization."
            report.refusals.append(Refusal.of(node, reason))
        else:
            forms[node] = LpNormalization
            report.sites.append(Site.of(node))
            report.dropped_epsilons += dropped_epsilons(node)
    held = (x for reader in second_readers(model) for x in reader.inputs if x)
    if any(made_by(x, "QuantizeLinear") for x in held):
        report.notes.append(
            "Left out the unused Size nodes, which an accelerator would hand to the CPU. "
            "The layers before them may now run in 8 bits."
        )
    expand_nodes(model, lambda node: forms.get(node, Expansion))
    if forms and standard_opset(model) >= _NEWER_LP_OPSET:
        report.notes.append(
            f"From opset {_NEWER_LP_OPSET}, the CPU runs LpNormalization only in "
            "ONNX Runtime 1.25 and later."
        )
    return report


def expand_nodes(model: ir.Model, form_of: Callable[[ir.Node], type[Expansion] | None]) -> Report:
    """`form_of` says how to write each node. With None, the node stays but loses its function."""
    restore_names(model)
    check_model(model)
    for reader in second_readers(model):  # Standard operators read their input twice.
        assert reader.graph is not None
        reader.graph.remove(reader, safe=True)
    report = Report()
    opset = standard_opset(model)
    if nodes := our_nodes(model):
        raise_opset(model, MIN_OPSET if all(map(node_dtype, nodes)) else FUNCTION_OPSET)
        report.note_opset(opset, standard_opset(model))
    names = Names(model)
    replacements: dict[ir.Value, ir.Value] = {}
    forms = {node: form for node in our_nodes(model) if (form := form_of(node))}
    for node, form in forms.items():
        if not has_references(node):
            report.sites.append(Site.of(node))
        complete_attributes(node)
        inputs = [value for value in node.inputs if value is not None]
        expansion = form(Inserter(node, names), [node], node.attributes, standard_opset(model))
        results = expansion.build(inputs, for_any_type=False)
        for output, result in zip(node.outputs, results, strict=True):
            result.name, result.type, result.shape = output.name, output.type, output.shape
            result.doc_string = output.doc_string
            result.metadata_props.update(output.metadata_props)
            for user, position in output.uses():
                user.replace_input_with(position, result)
            replacements[output] = result
    # onnx-ir's own replacement would search a graph's outputs once for each node.
    for graph in all_graphs(model):
        for position, output in enumerate(graph.outputs):
            graph.outputs[position] = replacements.get(output, output)
        graph.remove([node for node in graph if node in forms], safe=True)
    remove_functions(model)
    if len(forms) < len(nodes):
        for imports in opset_imports(model):
            imports[spec.DOMAIN] = spec.VERSION
    return report
