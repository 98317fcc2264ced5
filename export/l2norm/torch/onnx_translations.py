"""`torch.ops.l2norm` as ONNX nodes, under each of PyTorch's exporters.

ONNX is imported on first use, so that running the op needs only PyTorch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from l2norm import spec
from l2norm.torch import kernels, ops


def _attributes(onnx_type: int, axes: Sequence[int], epsilons: Sequence[float]) -> dict[str, Any]:
    import onnx_ir as ir

    from l2norm.graph import node_attributes

    return node_attributes(spec.Attributes(tuple(axes), *epsilons), ir.DataType(onnx_type))


def _forward_node(x: Any, scale: Any) -> tuple[str, list[Any]]:
    return (spec.FORWARD, [x]) if scale is None else (spec.SCALED_FORWARD, [x, scale])


def _record(op_type: str, inputs: list[Any], axes: Sequence[int], *epsilons: float) -> Any:
    """Add a node to the graph that the default exporter is building."""
    import onnx_ir as ir
    import onnxscript
    from onnx.defs import OpSchema

    attributes = _attributes(inputs[0].dtype, axes, epsilons)
    schema = OpSchema(
        op_type,
        spec.DOMAIN,
        spec.VERSION,
        inputs=[OpSchema.FormalParameter(name, "T") for name in spec.OPERATORS[op_type].inputs],
        outputs=[OpSchema.FormalParameter(name, "T") for name in spec.OPERATORS[op_type].outputs],
        type_constraints=[("T", [f"tensor({inputs[0].dtype.name.lower()})"], "")],
        attributes=[
            OpSchema.Attribute(attribute.name, getattr(OpSchema.AttrType, attribute.type.name), "")
            for attribute in ir.convenience.convert_attributes(attributes)
        ],
    )
    opset = onnxscript.values.Opset(spec.DOMAIN, spec.VERSION)
    return onnxscript.values.Op(opset, op_type, schema)(*inputs, **attributes)


def _forward(x: Any, scale: Any, *attributes: Any) -> Any:
    return _record(*_forward_node(x, scale), *attributes)


def _backward(dy: Any, x: Any, scale: Any, *attributes: Any) -> list[Any]:
    if scale is None:
        return [_record(spec.GRADIENT, [dy, x], *attributes)]
    return list(_record(spec.SCALED_GRADIENT, [dy, x, scale], *attributes))


# For `custom_translation_table`, which a program captured beforehand (a .pt2 file) needs.
TRANSLATIONS: dict[Any, Callable[..., Any]] = {ops.FORWARD: _forward, ops.BACKWARD: _backward}


def symbolic_node(x: Tensor, scale: Tensor | None, axes: Sequence[int], *epsilons: float) -> Tensor:
    """The forward node, for the default exporter to capture with no translation table."""
    kernels.check_operands(x, scale, axes, *epsilons)
    op_type, inputs = _forward_node(x, scale)
    return torch.onnx.ops.symbolic(
        f"{spec.DOMAIN}::{op_type}",
        inputs,
        _attributes(spec.TYPES[kernels.type_name(x.dtype)], axes, epsilons),
        dtype=x.dtype,
        shape=x.shape,
        version=spec.VERSION,
    )


def _torchscript_node(
    graph: Any,
    x: Any,
    scale: Any,
    axes: Sequence[int],
    sum_epsilon: float,
    min_norm: float,
    norm_epsilon: float,
) -> Any:
    epsilons = sum_epsilon, min_norm, norm_epsilon  # parse_args needs a name for each
    op_type, inputs = _forward_node(x, None if scale.node().mustBeNone() else scale)
    onnx_type = spec.TYPES[kernels.type_name(x.type().dtype() or torch.float32)]
    suffixes = {list: "i", int: "i", float: "f", str: "s"}
    attributes = {
        f"{name}_{suffixes[type(value)]}": value
        for name, value in _attributes(onnx_type, axes, epsilons).items()
    }
    return graph.op(f"{spec.DOMAIN}::{op_type}", *inputs, **attributes).setType(x.type())


def _torchscript_translation(graph: Any, *arguments: Any) -> Any:
    from torch.onnx.symbolic_helper import parse_args

    return parse_args("v", "v", "is", "f", "f", "f")(_torchscript_node)(graph, *arguments)


if hasattr(torch.onnx, "register_custom_op_symbolic"):  # PyTorch plans to remove that exporter.
    torch.onnx.register_custom_op_symbolic(ops.FORWARD.name(), _torchscript_translation, 9)
