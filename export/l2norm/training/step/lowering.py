"""PyTorch's ONNX translations, applied straight to a traced graph.

`torch.onnx.export` would trace that graph twice more, which takes four times as long as all the
rest of a step's export. The parts of it that are needed here have no public names.
"""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import version_converter
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch.onnx._internal.exporter import _core, _decomp, _ir_passes, _registration
from torch.onnx._internal.fx.passes import type_promotion

Table = Mapping[Any, Callable[..., Any]]
_OPSET = 20
_IR_VERSION = 10  # The newest that ONNX Runtime 1.19.2 loads.


@functools.cache
def _registry() -> _registration.ONNXRegistry:
    logging.getLogger(_registration.__name__).addFilter(lambda line: "torchvision" not in line.msg)
    return _registration.ONNXRegistry.from_torchlib(_OPSET)


@functools.cache
def decompositions() -> Table:
    """For the operators that have no translation of their own."""
    translated = set(_decomp.get_onnx_implemented_overloads(_registry()))
    return _decomp.create_onnx_friendly_decomposition_table(translated)


class _Promoter(type_promotion._TypePromotionInterpreter):
    """Casts operands to one type, as ONNX needs. PyTorch's own pass runs every node again."""

    def run_node(self, n: fx.Node) -> Any:
        value = n.meta.get("val")
        if type_promotion.get_type_promotion_rule(n, self.type_promotion_table):
            operands = [a.meta["val"] if isinstance(a, fx.Node) else a for a in n.args]
            if not all(_fits(operand, value) for operand in (*operands, *n.kwargs.values())):
                return super().run_node(n)
        return value


def _fits(operand: Any, result: Any) -> bool:
    dtype = torch.float32 if isinstance(operand, float) else getattr(operand, "dtype", None)
    return isinstance(result, torch.Tensor) and dtype == result.dtype and dtype.is_floating_point


def lower(graph: fx.GraphModule, translations: Table) -> ir.Model:
    """The graph must change no tensor in place, and take its constants as inputs."""
    example = graph.graph.find_nodes(op="placeholder")[0].meta["val"]
    with example.fake_mode, enable_python_dispatcher():
        _Promoter(graph, type_promotion.TypePromotionTable()).run(enable_io_processing=False)
    for node in graph.graph.nodes:
        node.meta["nn_module_stack"] = {}  # Without one, each node logs a warning.
    for operator, translation in translations.items():
        if not _registry().is_registered(operator):
            _registry().register_op(operator, translation)
    model = ir.Model(ir.Graph([], [], nodes=[], name="main_graph"), ir_version=_IR_VERSION)
    _core._translate_fx_graph(
        graph.graph,
        model,
        graph_like=model.graph,
        owned_graphs={},
        lower="at_conversion",
        registry=_registry(),
    )
    _ir_passes.add_opset_imports(model)
    version_converter.convert_version(model, _OPSET)
    return model
