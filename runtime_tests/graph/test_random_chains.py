"""Random chains are all fused, and no mutation of one is ever rewritten to another result."""

import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

import l2norm
from runtime_tests.graph.support import assert_same, run

CHAINS, MUTANTS = 120, 6
INVALID = (
    ort_errors.Fail,
    ort_errors.InvalidArgument,
    ort_errors.InvalidGraph,
    ort_errors.RuntimeException,
)
SWAPS = [
    ["Add", "Sub", "Mul", "Div", "Max", "Min", "Pow"],
    ["Sqrt", "Reciprocal", "Abs", "Neg", "Relu", "Identity", "Tanh"],
    ["ReduceL2", "ReduceL1", "ReduceSum", "ReduceSumSquare", "ReduceMean", "ReduceMax"],
    ["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"],
    ["Unsqueeze", "Squeeze"],
    ["Expand", "Reshape", "Tile"],
]


class Chain:
    """Sizes repeat, so that a chain with its axes mixed up still runs."""

    def __init__(self, rng):
        self.rng, self.nodes, self.constants = rng, [], []
        self.shape = [rng.choice([3, 3, 3, 2, 1]) for _ in range(rng.randint(1, 4))]
        first = rng.randrange(len(self.shape))
        self.axes = list(range(first, rng.randint(first + 1, len(self.shape))))
        self.shape[first] = 3
        self.kept = [1 if axis in self.axes else size for axis, size in enumerate(self.shape)]
        y = self.divide(self.restore(self.guard(self.norm())))
        for _ in range(rng.randint(0, 2)):
            y = self.either("Mul", y, self.scale())
        self.nodes[-1].output[0] = "y"

    def op(self, op_type, *inputs, **attributes):
        self.nodes.append(helper.make_node(op_type, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def either(self, op_type, *inputs):
        return self.op(op_type, *self.rng.sample(inputs, 2))

    def constant(self, value, dtype=np.float32):
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(value, dtype), name))
        return name

    def ints(self, values):
        return self.constant(values, np.int64)

    def pick(self, *options):
        return self.rng.choice(options)()

    def scale(self):
        shape = [self.rng.choice([1, size]) for size in self.shape][self.rng.randint(0, 2) :]
        return self.constant(np.arange(2, 2 + np.prod(shape)).reshape(shape))

    def norm(self):
        rank, x = len(self.shape), "x"
        self.order = self.rng.sample(range(rank), rank) if self.rng.random() < 0.25 else None
        self.keep = bool(self.order) or self.rng.random() < 0.6
        axes = self.axes
        if self.order:
            x, axes = self.op("Transpose", x, perm=self.order), list(map(self.order.index, axes))
        axes = self.ints([axis - self.rng.choice([0, rank]) for axis in axes])
        if self.rng.random() < 0.3:
            return self.op("ReduceL2", x, axes, keepdims=self.keep)
        x = self.pick(lambda: x, lambda: self.op("Abs", x), lambda: self.op("Neg", x))
        reduction, terms = self.pick(
            lambda: ("ReduceSum", self.op("Mul", x, x)),
            lambda: ("ReduceSum", self.op("Pow", x, self.constant(2))),
            lambda: ("ReduceSumSquare", x),
        )
        if reduction == "ReduceSum" and self.rng.random() < 0.2:
            terms = self.either("Mul", terms, self.constant(2))
        total = self.guard(self.op(reduction, terms, axes, keepdims=self.keep))
        return self.pick(
            lambda: self.op("Sqrt", total), lambda: self.op("Pow", total, self.constant(0.5))
        )

    def guard(self, value):
        for _ in range(self.rng.randint(0, 2)):
            epsilon = self.constant(self.rng.choice([1e-6, 0.01, 0.3, 2]))
            kind = self.rng.choice(["Add", "Max", "Clip", "Where", "Mask"])
            if kind == "Mask":
                is_zero = self.op("Equal", value, self.constant(0))
                masks = [self.op("Cast", test, to=1) for test in (is_zero, self.op("Not", is_zero))]
                terms = map(self.either, ["Mul"] * 2, masks, (epsilon, value))
                value = self.either("Add", *terms)
            elif kind == "Where":
                value = self.op("Where", self.op("Less", value, epsilon), epsilon, value)
            else:
                value = (self.op if kind == "Clip" else self.either)(kind, value, epsilon)
        return value

    def restore(self, norm):
        if self.order:
            norm = self.op("Transpose", norm, perm=np.argsort(self.order).tolist())
        if not self.keep:
            norm = self.pick(
                lambda: self.op("Unsqueeze", norm, self.ints(self.axes)),
                lambda: self.op("Reshape", norm, self.ints(self.kept)),
            )
        return self.pick(
            lambda: norm,
            lambda: self.op("Expand", norm, self.op("Shape", "x")),
            lambda: self.op("Expand", norm, self.ints(self.shape)),
            lambda: self.op("Cast", self.op("Cast", norm, to=11), to=1),
            lambda: self.either("Mul", norm, self.constant(0.5)),
        )

    def divide(self, d):
        def times_x(inverse):
            return self.either("Mul", "x", inverse)

        return self.pick(
            lambda: self.op("Div", "x", d),
            lambda: self.op("Div", self.either("Mul", "x", self.scale()), d),
            lambda: times_x(self.op("Reciprocal", d)),
            lambda: times_x(self.op("Pow", d, self.constant(-1))),
            lambda: times_x(self.op("Div", self.scale(), d)),
            lambda: times_x(self.either("Min", self.op("Reciprocal", d), self.constant(4))),
        )

    def model(self):
        x, y = (helper.make_tensor_value_info(n, 1, s) for n, s in (("x", self.shape), ("y", None)))
        graph = helper.make_graph(self.nodes, "chain", [x], [y], self.constants)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])


class Cosine(Chain):
    """Of slices of x that broadcast against each other: row by row, a query, or all pairs."""

    def __init__(self, rng):
        self.rng, self.nodes, self.constants = rng, [], []
        self.shape = [3] * rng.randint(2, 4)
        self.axis = rng.randrange(len(self.shape)) - rng.choice([0, len(self.shape)])
        self.epsilon, self.guard_op = rng.choice([0.01, 0.3]), rng.choice(["Add", "Max", "Clip"])
        self.others = [k for k in range(len(self.shape)) if k != self.axis % len(self.shape)]
        a, b = self.operand("x"), self.operand(self.op("Sin", "x"))
        if rng.random() < 0.5:
            units = [self.op("Div", side, self.length(side, True)) for side in (a, b)]
            self.total(self.either("Mul", *units), rng.random() < 0.5)
        else:
            keep = rng.random() < 0.5
            dot = self.total(self.either("Mul", a, b), keep)
            m, n = self.length(a, keep), self.length(b, keep)
            self.pick(
                lambda: self.op("Div", self.op("Div", dot, m), n),
                lambda: self.either("Mul", dot, self.op("Reciprocal", self.op("Mul", m, n))),
                lambda: self.op(
                    "Div", dot, self.either("Max", self.op("Mul", m, n), self.constant(0.2))
                ),
            )
        self.nodes[-1].output[0] = "y"

    def operand(self, value):
        if self.rng.random() < 0.3:
            value = self.op("Transpose", value)
        if self.rng.random() < 0.6:
            value = self.op("ReduceMax", value, self.ints([self.rng.choice(self.others)]))
            if self.rng.random() < 0.4:
                value = self.op("Expand", value, self.ints(self.shape))
        return value

    def total(self, terms, keep, op_type="ReduceSum"):
        return self.op(op_type, terms, self.ints([self.axis]), keepdims=keep)

    def length(self, value, keep):
        norm = self.pick(
            lambda: self.total(value, keep, "ReduceL2"),
            lambda: self.op("Sqrt", self.total(self.op("Mul", value, value), keep)),
        )
        return self.op(self.guard_op, norm, self.constant(self.epsilon))


def mutate(model, rng):
    """Change one operator, edge, attribute or constant."""
    graph = model.graph
    position = rng.randrange(len(graph.node))
    node, kind = graph.node[position], rng.choice(["operator", "edge", "order", "constant"])
    swaps = next((group for group in SWAPS if node.op_type in group), None)
    if kind == "operator" and swaps:
        node.op_type = rng.choice(swaps)
    elif kind == "edge":
        earlier = ["x", *(earlier.output[0] for earlier in graph.node[:position])]
        node.input[rng.randrange(len(node.input))] = rng.choice(earlier)
    elif kind == "order" and node.attribute:
        rng.shuffle(node.attribute[0].ints)
        if node.attribute[0].name == "keepdims":
            node.attribute[0].i ^= 1
    elif kind == "order":
        node.input.reverse()
    else:
        tensor = rng.choice(graph.initializer)
        array = numpy_helper.to_array(tensor)
        changes = [-array, array * 2, array * 0, array - 1, array.T, array[None], np.flip(array)]
        changes.append(array.reshape(-1, 1, 1, 1, 1))
        tensor.CopyFrom(
            numpy_helper.from_array(np.array(rng.choice(changes), array.dtype), tensor.name)
        )


def is_fused_rightly(model, shape, seed):
    """False if nothing was fused. Fails if the result changed."""
    fused, report = l2norm.fuse(model)
    if not (report.sites or report.notes):
        assert fused == model
        return False
    assert l2norm.fuse(fused)[0] == fused
    x = np.random.default_rng(seed).standard_normal(shape, np.float32)
    if x.ndim > 1 and len(x) > 1:
        x[0] = 0
    for size in (0.003, 0.2, 3):
        feeds = {"x": x * np.float32(size)}
        # A sum of products may cancel, so its error is not relative to the result.
        atol = 2e-6 if any(node.op_type == "Sin" for node in model.graph.node) else None
        assert_same(run(fused, feeds, kernel=size == 0.2), run(model, feeds), atol=atol)
    return True


@pytest.mark.parametrize("seed", range(CHAINS))
@pytest.mark.parametrize("kind", [Chain, Cosine])
def test_chain_and_its_mutants(kind, seed):
    rng = random.Random(seed)
    chain = kind(rng)
    is_fused = is_fused_rightly(chain.model(), chain.shape, seed)
    # Where both operands are repeated along one axis, a cosine has no better form.
    is_repeated = [node.op_type for node in chain.nodes].count("ReduceMax") == 2
    report = "" if is_fused else str(l2norm.fuse(chain.model())[1])
    assert is_fused or is_repeated or "a factor of its own" in report, onnx.printer.to_text(
        chain.model()
    )
    for _ in range(MUTANTS):
        mutant = chain.model()
        for _ in range(rng.randint(1, 2)):
            mutate(mutant, rng)
        try:
            run(mutant, {"x": np.ones(chain.shape, np.float32)})
        except INVALID:
            continue
        is_fused_rightly(mutant, chain.shape, seed)
