"""The second half of a step: the graphs that add up gradients, and that clip and apply them."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir
from onnx_ir.passes import common as passes

from l2norm.graph.nodes import Builder
from l2norm.ort.oldest import MAX_IR_VERSION
from l2norm.training.state_files import Arrays
from l2norm.training.step.optimizers import Member, Rule, Scalars, Values
from l2norm.training.step_format import GRADIENT, HELD, HELD_BATCHES, LEARNING_RATES, NEXT, STEPS

_OPSET = 20
_DOUBLE = ir.DataType.DOUBLE  # for the scalars: 1 - 0.999 has only four good digits in float32
_CLIPPING_EPSILON = 1e-6  # clip_grad_norm_'s


def _inputs(examples: Arrays) -> Values:
    return {
        name: ir.val(name, ir.DataType.from_numpy(x.dtype), x.shape) for name, x in examples.items()
    }


def _model(name: str, op: Builder, inputs: Values, changed: Values) -> ir.Model:
    for key, value in changed.items():
        value.name, value.type, value.shape = NEXT + key, inputs[key].type, inputs[key].shape
    graph = ir.Graph(
        list(inputs.values()),
        list(changed.values()),
        nodes=op.nodes,
        opset_imports={"": _OPSET},
        name=name,
    )
    model = ir.Model(graph, ir_version=MAX_IR_VERSION)
    passes.CommonSubexpressionEliminationPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    return model


def sum_model(members: Sequence[Member], state: Arrays) -> ir.Model:
    names, op = [member.name for member in members], Builder()
    inputs = _inputs({kind + name: state[name] for kind in (GRADIENT, HELD) for name in names})
    sums = {GRADIENT + n: op("Add", inputs[HELD + n], inputs[GRADIENT + n]) for n in names}
    return _model("sum", op, inputs, sums)


def update_model(members: Sequence[Member], state: Arrays, max_norm: float | None) -> ir.Model:
    """It takes sums of gradients, and divides them by their number of batches."""
    examples = {name: state[name] for name in (STEPS, LEARNING_RATES, HELD_BATCHES)}
    for member in members:
        examples |= {name: state[name] for name in (member.name, *member.slots.values())}
        examples[GRADIENT + member.name] = state[member.name]
    inputs, op = _inputs(examples), Builder(_DOUBLE)

    factor = op("Div", 1.0, op("Add", op("Cast", inputs[HELD_BATCHES], to=_DOUBLE), 1.0))
    if max_norm is not None:
        norm = _norm(op, (inputs[GRADIENT + member.name] for member in members))
        padded = op("Add", op("Mul", norm, factor), _CLIPPING_EPSILON)
        factor = op("Mul", factor, op("Min", op("Div", float(max_norm), padded), 1.0))

    changed = {STEPS: op("Add", inputs[STEPS], 1)}
    rules: dict[tuple[int, int, ir.DataType], Rule] = {}
    for member in members:
        dtype = ir.DataType.from_numpy(state[member.name].dtype)
        if (kind := (member.group, member.earlier_steps, dtype)) not in rules:
            rate = op("Gather", inputs[LEARNING_RATES], member.group)
            count = op("Add", op("Cast", changed[STEPS], to=_DOUBLE), float(member.earlier_steps))
            rules[kind] = member.rule(op, member.options, Scalars(rate, count, factor), dtype)
        slots = {slot: inputs[key] for slot, key in member.slots.items()}
        weight, gradient = inputs[member.name], inputs[GRADIENT + member.name]
        changed[member.name] = rules[kind].apply(weight, gradient, slots)
        changed |= {key: slots[slot] for slot, key in member.slots.items()}
    return _model("update", op, inputs, changed)


def _norm(op: Builder, gradients: Iterable[ir.Value]) -> ir.Value:
    """Row by row, and then in float64: one float32 sum of millions of squares is off by 1e-3."""
    sums = []
    for gradient in gradients:
        assert gradient.shape is not None
        rows = op("Flatten", gradient, axis=int(gradient.shape.rank() > 1))
        of_rows = op("ReduceSum", op("Mul", rows, rows), [1])
        sums.append(op("ReduceSum", op("Cast", of_rows, to=_DOUBLE), keepdims=0))
    return op("Sqrt", op("Sum", *sums))
