"""The second half of a step: the graphs that add up gradients, and that clip and apply them."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir
from onnx_ir.passes import common as passes

from l2norm.ort.oldest import MAX_IR_VERSION
from l2norm.training.state_files import Arrays
from l2norm.training.step.optimizers import Member, Rule, Scalars, Values, operator
from l2norm.training.step_format import GRADIENT, HELD, HELD_BATCHES, LEARNING_RATES, NEXT, STEPS

_OPSET = 20
_CLIPPING_EPSILON = 1e-6  # clip_grad_norm_'s


def _inputs(examples: Arrays) -> Values:
    return {
        name: ir.val(name, ir.DataType.from_numpy(x.dtype), x.shape) for name, x in examples.items()
    }


def _model(name: str, tape: ir.tape.Tape, inputs: Values, changed: Values) -> ir.Model:
    for key, value in changed.items():
        value.name, value.type, value.shape = NEXT + key, inputs[key].type, inputs[key].shape
    graph = ir.Graph(
        list(inputs.values()),
        list(changed.values()),
        nodes=tape.nodes,
        opset_imports={"": _OPSET},
        name=name,
    )
    model = ir.Model(graph, ir_version=MAX_IR_VERSION)
    ir.passes.Sequential(
        passes.IdentityEliminationPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.RemoveUnusedNodesPass(),
    )(model)
    return model


def sum_model(members: Sequence[Member], state: Arrays) -> ir.Model:
    names, tape = [member.name for member in members], ir.tape.Tape()
    inputs = _inputs({kind + name: state[name] for kind in (GRADIENT, HELD) for name in names})
    sums = {GRADIENT + n: tape.op("Add", [inputs[HELD + n], inputs[GRADIENT + n]]) for n in names}
    return _model("sum", tape, inputs, sums)


def update_model(members: Sequence[Member], state: Arrays, max_norm: float | None) -> ir.Model:
    """It takes sums of gradients, and divides them by their number of batches."""
    examples = {name: state[name] for name in (STEPS, LEARNING_RATES, HELD_BATCHES)}
    for member in members:
        examples |= {name: state[name] for name in (member.name, *member.slots.values())}
        examples[GRADIENT + member.name] = state[member.name]
    inputs, tape = _inputs(examples), ir.tape.Tape()

    batches = operator(tape, "Add", _as_float64(tape, inputs[HELD_BATCHES]), 1)
    factor = operator(tape, "Div", 1, batches)
    if max_norm is not None:
        norm = _norm(tape, (inputs[GRADIENT + member.name] for member in members))
        padded = operator(tape, "Add", operator(tape, "Mul", norm, factor), _CLIPPING_EPSILON)
        share = operator(tape, "Min", operator(tape, "Div", max_norm, padded), 1)
        factor = operator(tape, "Mul", factor, share)

    changed = {STEPS: tape.op("Add", [inputs[STEPS], _integer(tape, 1)])}
    rules: dict[tuple[int, int, ir.DataType], Rule] = {}
    for member in members:
        dtype = ir.DataType.from_numpy(state[member.name].dtype)
        if (kind := (member.group, member.earlier_steps, dtype)) not in rules:
            rate = tape.op("Gather", [inputs[LEARNING_RATES], _integer(tape, member.group)])
            count = operator(tape, "Add", _as_float64(tape, changed[STEPS]), member.earlier_steps)
            rules[kind] = member.rule(tape, member.options, Scalars(rate, count, factor), dtype)
        slots = {slot: inputs[key] for slot, key in member.slots.items()}
        weight, gradient = inputs[member.name], inputs[GRADIENT + member.name]
        changed[member.name] = rules[kind].apply(weight, gradient, slots)
        changed |= {key: slots[slot] for slot, key in member.slots.items()}
    return _model("update", tape, inputs, changed)


def _integer(tape: ir.tape.Tape, number: int) -> ir.Value:
    return tape.op("Constant", [], {"value_int": number})


def _as_float64(tape: ir.tape.Tape, value: ir.Value) -> ir.Value:
    return tape.op("Cast", [value], {"to": ir.DataType.DOUBLE})


def _norm(tape: ir.tape.Tape, gradients: Iterable[ir.Value]) -> ir.Value:
    """Row by row, and then in float64: one float32 sum of millions of squares is off by 1e-3."""
    sums, last_axis = [], tape.op("Constant", [], {"value_ints": [1]})
    for gradient in gradients:
        assert gradient.shape is not None
        rows = tape.op("Flatten", [gradient], {"axis": int(gradient.shape.rank() > 1)})
        of_rows = tape.op("ReduceSum", [tape.op("Mul", [rows, rows]), last_axis])
        sums.append(tape.op("ReduceSum", [_as_float64(tape, of_rows)], {"keepdims": 0}))
    return tape.op("Sqrt", [tape.op("Sum", sums)])
