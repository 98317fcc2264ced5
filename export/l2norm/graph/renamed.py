"""Our nodes in a file whose functions another tool has given a prefix, as `onnx.compose` does.

No kernel has such a name, so the node is a call of an ordinary function until it is restored.
"""

import onnx_ir as ir

from l2norm import spec
from l2norm.graph.nodes import in_order, opset_imports

_DOMAIN = f"{spec.DOMAIN}.renamed"


def _operator(function: ir.Function) -> str | None:
    """Which of our operators the function is a renamed fallback of."""
    if function.domain not in (spec.DOMAIN, _DOMAIN) or function.name in spec.OPERATORS:
        return None
    fitting = [
        name
        for name, operator in spec.OPERATORS.items()
        if function.name.endswith(name) and len(function.inputs) == len(operator.inputs)
    ]
    return max(fitting, key=len, default=None)


def _calls(model: ir.Model) -> list[tuple[ir.Node, str]]:
    names = {key: name for key, f in model.functions.items() if (name := _operator(f))}
    scopes = [model.graph, *(f.graph for f in model.functions.values())] if names else []
    nodes = (node for scope in scopes for node in in_order(scope))
    return [(node, names[node.op_identifier()]) for node in nodes if node.op_identifier() in names]


def _take_functions(model: ir.Model) -> list[ir.Function]:
    return [model.functions.pop(key) for key, f in list(model.functions.items()) if _operator(f)]


def set_aside(model: ir.Model) -> None:
    """Move them out of our domain, in which each node is taken for one of our operators."""
    for node, _ in (calls := _calls(model)):
        node.domain = _DOMAIN
    for function in _take_functions(model):
        function.domain = _DOMAIN
        model.functions[function.identifier()] = function
    for imports in opset_imports(model) if calls else ():
        imports[_DOMAIN] = 1


def restore_names(model: ir.Model) -> list[ir.Node]:
    """Returns the nodes that are ours again. They lack their functions."""
    for node, name in (calls := _calls(model)):
        node.domain, node.op_type = spec.DOMAIN, name
    _take_functions(model)
    for imports in opset_imports(model):
        imports.pop(_DOMAIN, None)
    return [node for node, _ in calls]
