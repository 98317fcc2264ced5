"""Operators that ONNX Runtime training cannot take, written out in simpler ones.

It has no gradient for InstanceNormalization, which GroupNorm exports to, and it silently switches a
frozen BatchNormalization to the batch's statistics.
"""

import onnx.parser
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

_DOMAIN = "ai.l2norm.spelled"
_PER_CHANNEL = """
    three_axes = Constant<value_ints = [0, 0, -1]>()
    column = Constant<value_ints = [-1, 1]>()
    rows = Reshape(x, three_axes)
    {statistics}
    given_epsilon = Constant<value_float: float = @epsilon>()
    typed_epsilon = Cast<to: int = @type>(given_epsilon)
    guarded = Add(variance, typed_epsilon)
    deviation = Sqrt(guarded)
    scales = Reshape(scale, column)
    biases = Reshape(bias, column)
    factors = Div(scales, deviation)
    scaled = Mul(centred, factors)
    shifted = Add(scaled, biases)
    shape = Shape(x)
    y = Reshape(shifted, shape)
"""
_STORED_STATISTICS = """
    mean = Reshape(stored_mean, column)
    variance = Reshape(stored_variance, column)
    centred = Sub(rows, mean)
"""
_OWN_STATISTICS = """
    last = Constant<value_ints = [2]>()
    sizes = Shape(rows)
    length = Gather(sizes, last)
    count = Cast<to: int = @type>(length)
    total = ReduceSum(rows, last)
    mean = Div(total, count)
    centred = Sub(rows, mean)
    squares = Mul(centred, centred)
    spread = ReduceSum(squares, last)
    variance = Div(spread, count)
"""
# Operator -> its inputs after x, scale and bias, and where its mean and variance come from.
_SPELLED_OUT = {
    "BatchNormalization": (", stored_mean, stored_variance", _STORED_STATISTICS),
    "InstanceNormalization": ("", _OWN_STATISTICS),
}


def spell_out(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        uses_batch_statistics = any(output.name for output in node.outputs[1:])
        if node.domain or node.op_type not in _SPELLED_OUT or uses_batch_statistics:
            continue
        node.resize_outputs(1)
        types = (value.dtype for value in node.inputs if value and value.dtype)
        node.attributes["type"] = ir.AttrInt64("type", next(types, ir.DataType.FLOAT).value)
        node.attributes.setdefault("epsilon", ir.AttrFloat32("epsilon", 1e-5))
        node.domain = _DOMAIN
        if node.op_identifier() not in model.functions:
            model.functions[node.op_identifier()] = _function(node.op_type, model.opset_imports[""])
    InlinePass(lambda function: function.domain == _DOMAIN)(model)


def _function(op_type: str, opset: int) -> ir.Function:
    more_inputs, statistics = _SPELLED_OUT[op_type]
    text = f"""
        <domain: "{_DOMAIN}", opset_import: ["": {opset}]>
        {op_type} <type, epsilon> (x, scale, bias {more_inputs}) => (y)
        {{ {_PER_CHANNEL.format(statistics=statistics)} }}
    """
    return ir.serde.deserialize_function(onnx.parser.parse_function(text))
