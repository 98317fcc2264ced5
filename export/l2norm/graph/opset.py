"""A model's opset and IR version, and the changes to them that make room for our nodes."""

from collections.abc import Callable
from functools import cache

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.graph.nodes import all_nodes, in_order, opset_imports, user_functions
from l2norm.graph.upgrade import Upgrader

MIN_OPSET = 13  # the oldest in which we write standard operators
# A function needs CastLike to serve any type. Functions came in the same release of ONNX.
FUNCTION_OPSET = 15
_FUNCTION_IR_VERSION = 8


def standard_opset(model: ir.Model) -> int:
    """The model's version of the standard operators."""
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", FUNCTION_OPSET))


def _import_everywhere(model: ir.Model, opset: int) -> None:
    """Safe for functions: ONNX lets one import another opset only if its operators are the same."""
    for imports in opset_imports(model):
        imports["ai.onnx" if "ai.onnx" in imports else ""] = opset


def allow_functions(model: ir.Model) -> None:
    """Raise the IR version to one that has local functions."""
    if model.ir_version < 4:
        # IR 3 had to list weights as inputs. From IR 4 on, that would make them overridable.
        model.graph.inputs[:] = [x for x in model.graph.inputs if not x.is_initializer()]
    model.ir_version = max(model.ir_version, _FUNCTION_IR_VERSION)


def inline(model: ir.Model, is_chosen: Callable[[ir.Function], bool]) -> None:
    """Replace the calls of these functions with their bodies."""
    _import_everywhere(model, standard_opset(model))
    try:
        InlinePass(is_chosen)(model)
    except (ValueError, RuntimeError) as error:
        raise L2NormError(f"a local function cannot be inlined: {str(error)[:200]!r}") from error


def without_calls(model: ir.Model) -> ir.Model:
    """Inlines the functions that hold our nodes, so that each call has its own. In place."""

    @cache
    def holds_ours(function: ir.Function) -> bool:
        nodes = list(in_order(function.graph))
        callees = (model.functions.get(node.op_identifier()) for node in nodes)
        return any(node.domain == spec.DOMAIN for node in nodes) or any(
            holds_ours(callee) for callee in callees if callee is not None
        )

    if any(node.domain == spec.DOMAIN for f in user_functions(model) for node in in_order(f.graph)):
        inline(model, holds_ours)
        for never_called in list(filter(holds_ours, model.functions.values())):
            del model.functions[never_called.identifier()]
    return model


def raise_opset(model: ir.Model, least: int) -> None:
    """Give the model and its functions one opset, no older than `least`, which is 13 or 15."""
    opset = standard_opset(model)
    if opset < MIN_OPSET:  # An attribute that becomes an input cannot refer to a call's.
        inline(model, lambda function: function.domain != spec.DOMAIN)
    if opset < least:
        upgrader = Upgrader(model, opset)
        for node in list(all_nodes(model)):
            upgrader.upgrade(node)
    _import_everywhere(model, FUNCTION_OPSET if opset < least else opset)
