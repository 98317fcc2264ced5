"""Random dot products of normalised tensors, with random moves around them, keep their results.

Sizes are few and often equal, so that a wrong axis does not show in a shape.
"""

import random

import numpy as np
import onnx_ir as ir
import pytest

import l2norm
from l2norm import spec
from l2norm.graph import fuse_model
from runtime_tests.graph.support import assert_same, op_types, parse, run

MODELS_PER_TEST = 40


class Drawing:
    def __init__(self, seed):
        self.rng, self.lines, self.inputs, self.feeds = random.Random(seed), [], [], {}

    def op(self, text, *inputs):
        names = [x if isinstance(x, str) else self.op(f"Constant<value_ints={x}>") for x in inputs]
        self.lines.append(f"v{len(self.lines)} = {text}({', '.join(names)})")
        return f"v{len(self.lines) - 1}"

    def tensor(self, shape):
        """An input that moves give this shape."""
        rng, rank = self.rng, len(shape)
        units = [axis for axis, size in enumerate(shape) if size == 1]
        moves = {
            "Transpose": (order := rng.sample(range(rank), rank)) and rank > 1,
            "Unsqueeze": units and rank > 1,
            "Expand": True,
            "Tile": True,
        }
        move, axis = rng.choice([*(m for m in moves if moves[m]), *[None] * 4]), rng.randrange(rank)
        if move == "Transpose":
            source = self.tensor([shape[order.index(i)] for i in range(rank)])
            return self.op(f"Transpose<perm={order}>", source)
        if move == "Unsqueeze":
            axis = rng.choice(units)
            return self.op(move, self.tensor(shape[:axis] + shape[axis + 1 :]), [axis])
        if move:
            repeats = [size if i == axis else 1 for i, size in enumerate(shape)]
            return self.op(move, self.tensor([*shape[:axis], 1, *shape[axis + 1 :]]), repeats)
        name, dtype = f"x{len(self.feeds)}", rng.choice(["float", "float", "float16", "int8"])
        sizes = [f"n{size}" if size > 1 and rng.random() < 0.2 else str(size) for size in shape]
        self.inputs.append(f"{dtype}[{', '.join(sizes)}] {name}")
        values = np.random.default_rng(len(self.lines)).integers(1, 99, shape) - 49.5
        self.feeds[name] = (2 * values).astype({"float": "float32"}.get(dtype, dtype))
        return self.op("Cast<to=1>", name)

    def model(self):
        rng = self.rng
        rank = rng.randint(2, 4)
        sizes, axis = [rng.choice([2, 3, 3]) for _ in range(rank)], rng.randrange(rank)
        form = rng.choice(["sum", "sum", "MatMul", "Einsum"])
        axis = rank - 1 if form == "MatMul" else axis
        x = [
            self.tensor([n if i == axis or rng.random() < 0.6 else 1 for i, n in enumerate(sizes)])
            for _ in range(2)
        ]
        axes = [axis if rng.random() < 0.9 else rng.randrange(rank) for _ in x]
        norms = [self.op(f"ReduceL2<axes=[{i}]>", v) for v, i in zip(x, axes, strict=True)]
        is_late = form != "Einsum" and rng.random() < 0.4
        a, b = x if is_late else (self.op("Div", *pair) for pair in zip(x, norms, strict=True))
        turn = f"Transpose<perm={[*range(rank - 2), rank - 1, rank - 2]}>"
        if form == "sum":
            keep = int(is_late or rng.random() < 0.5)
            y = self.op(f"ReduceSum<keepdims={keep}>", self.op("Mul", a, b), [axis])
        elif form == "MatMul":
            y = self.op(form, a, self.op(turn, b))
            norms[1] = self.op(turn, norms[1]) if rng.random() < 0.9 else norms[1]
        else:
            left = "abcd"[:rank]
            right = "".join(
                c if i == axis or rng.random() < 0.5 else c.upper() for i, c in enumerate(left)
            )
            kept = sorted({*left, *right} - {left[axis]})
            y = self.op(
                f'Einsum<equation="{left},{right}->{"".join(rng.sample(kept, len(kept)))}">', a, b
            )
        y = self.op("Div", y, self.op("Mul", *norms)) if is_late else y
        return parse(" ".join(self.lines), ", ".join(self.inputs), f"float[] {y}")


@pytest.mark.parametrize("first", range(0, 200, MODELS_PER_TEST))
def test_the_result_stays(first):
    cosines = 0
    for seed in range(first, first + MODELS_PER_TEST):
        model = (drawing := Drawing(seed)).model()
        expected = run(model, drawing.feeds)
        fused, _ = l2norm.fuse(model)
        fuse_model(trainable := ir.from_proto(Drawing(seed).model()), trainable=True)
        for result, kernel in ((fused, False), (fused, True), (ir.to_proto(trainable), False)):
            assert_same(run(result, drawing.feeds, kernel), expected, atol=1e-6)
        cosines += not set(spec.COSINES).isdisjoint(op_types(fused.graph))
    assert cosines > MODELS_PER_TEST / 4
