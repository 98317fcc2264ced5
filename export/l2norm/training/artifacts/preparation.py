"""The model on its way into ONNX Runtime's generator, and the models that come out."""

import os
from collections.abc import Collection
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass, shape_inference

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.graph import add_functions, fuse_model, load_model, save_model
from l2norm.graph.differentiable.forward_mends import make_differentiable
from l2norm.graph.fallback import Expansion
from l2norm.graph.match.survey import INPUT_KIND
from l2norm.graph.nodes import node_name
from l2norm.graph.opset import standard_opset
from l2norm.graph.protos import from_proto
from l2norm.graph.tensors import read_tensor, tensor_slots
from l2norm.graph.unfusion import expand_nodes
from l2norm.ort.oldest import MAX_IR_VERSION, MAX_OPSET
from l2norm.training.workarounds import gradient_mends
from l2norm.training.workarounds.indices import check_before_statistics, check_indices
from l2norm.training.workarounds.logarithms import steady_logarithms

_LARGEST_IN_MEMORY = 2**30  # bytes of weights; protobuf stops at twice that


class _CosineAsChains(Expansion):
    """A cosine node has no gradient, but its two normalisations have once they are fused again."""

    def _cosine_with_axes(self, a: ir.Value, b: ir.Value) -> ir.Value:
        if self._is_used("min_product"):
            return super()._cosine_with_axes(a, b)
        return self._sum(self._op("Mul", *self._forward(a), *self._forward(b)))

    def _in_range(self, cosine: ir.Value) -> ir.Value:
        return cosine


def prepare(
    source: onnx.ModelProto | str | os.PathLike[str], trained: list[str], frozen: list[str]
) -> ir.Model:
    """A fused copy that ONNX Runtime can differentiate."""
    model = load_model(source) if isinstance(source, str | os.PathLike) else from_proto(source)
    if (opset := standard_opset(model)) > MAX_OPSET:
        raise L2NormError(
            f"the model has opset {opset}, and ONNX Runtime training stops at {MAX_OPSET}: "
            "export it with l2norm.export(..., trainable=True)"
        )
    if not trained:
        raise L2NormError("requires_grad must name the parameters to train")
    parameters, graph = {*trained, *frozen}, model.graph
    if unknown := sorted(parameters - graph.initializers.keys()):
        raise L2NormError(
            f"the model has no initializer named {unknown[0]!r}. PyTorch's exporter folds and "
            "renames parameters, and fusing makes an epsilon an attribute of our node. "
            "l2norm.export(..., trainable=True) keeps every nn.Parameter"
        )
    for name, value in graph.initializers.items():
        value.metadata_props[INPUT_KIND] = "PARAMETER" if name in parameters else "CONSTANT_TENSOR"
        if value.is_graph_input():
            graph.inputs.remove(value)  # Upstream adds each parameter as an input itself.
    InlinePass(lambda function: function.domain != spec.DOMAIN)(model)
    expand_nodes(model, lambda node: _CosineAsChains if node.op_type in spec.COSINES else None)
    fuse_model(model, trainable=True)
    make_differentiable(model)
    shape_inference.infer_shapes(model)
    _refuse_settings(model, trained)
    model.ir_version = min(model.ir_version, MAX_IR_VERSION)
    return model


def _refuse_settings(model: ir.Model, trained: list[str]) -> None:
    for name in trained:
        value = model.graph.initializers[name]
        if value.dtype and not value.dtype.is_floating_point():
            raise L2NormError(
                f"{name!r} is {value.dtype} and has no gradient: take it out of requires_grad"
            )
        for node, position in value.uses():
            if node.op_type == "Clip" and position:
                raise L2NormError(
                    f"{name!r} is an epsilon or another bound of the Clip {node_name(node)!r}, and "
                    "gets no gradient there: take it out of requires_grad. To learn it, make it an "
                    "nn.Parameter and use l2norm.export(..., trainable=True)"
                )


def mend_values(proto: onnx.ModelProto) -> None:
    """For the model with its loss, before the training and the evaluation model part."""
    model = ir.from_proto(proto)
    check_indices(model.graph)
    steady_logarithms(model.graph)
    proto.CopyFrom(_tidied(model))


def with_sound_gradients(serialised: bytes, trained: Collection[str]) -> bytes:
    """For the training model alone, so that the trained model is served with stock operators."""
    model = ir.from_proto(onnx.load_from_string(serialised))
    gradient_mends.mend_gradients(model, trained)
    check_before_statistics(model.graph)
    return _tidied(model).SerializeToString()


def _tidied(model: ir.Model) -> onnx.ModelProto:
    NameFixPass()(model)
    return ir.to_proto(model)


def as_argument(model: ir.Model, scratch: Path) -> onnx.ModelProto | str:
    """In memory if it fits: given a path, upstream writes all weights again for each block."""
    slots = list(tensor_slots(model))
    if sum(tensor.nbytes for tensor, _ in slots) > _LARGEST_IN_MEMORY:
        save_model(model, scratch / "model.onnx", external_data=True)
        return str(scratch / "model.onnx")
    for tensor, replace in slots:
        replace(read_tensor(tensor))
    return ir.to_proto(model)


def finish(path: Path) -> None:
    """Give a generated model its fallback functions, and an IR version that 1.19.2 loads."""
    model = ir.from_proto(onnx.load(path))
    gradient_mends.drop_training_outputs(model)
    add_functions(model)
    model.ir_version = min(model.ir_version, MAX_IR_VERSION)
    save_model(model, path)
