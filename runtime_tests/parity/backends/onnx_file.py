"""Runtimes that are handed an ONNX file with one node of ours."""

import numpy as np

import l2norm
from l2norm import spec
from runtime_tests.parity.backends import Backend


def model_of(case, direction):
    from l2norm.bench.models import operator_model

    if direction == "cosine":
        return operator_model(
            case.op, case.type, case.a_shape, case.attributes, b_shape=case.b_shape
        )
    op = {
        ("forward", False): spec.FORWARD,
        ("forward", True): spec.SCALED_FORWARD,
        ("gradient", False): spec.GRADIENT,
        ("gradient", True): spec.SCALED_GRADIENT,
    }[direction, case.scale is not None]
    return operator_model(op, case.type, case.shape, case.attributes, case.scale_shape)


def _with_float32_ends(model):
    """ONNX Runtime 1.19's Python API has no bfloat16. Float32 holds every such value exactly."""
    from onnx import TensorProto, helper

    graph, [node] = model.graph, model.graph.node
    node.input[:], node.output[:] = ([f"{n}16" for n in side] for side in (node.input, node.output))
    casts_in = [helper.make_node("Cast", [v.name], [f"{v.name}16"], to=16) for v in graph.input]
    casts_out = [helper.make_node("Cast", [f"{v.name}16"], [v.name], to=1) for v in graph.output]
    graph.node.extend([*casts_in, graph.node.pop(), *casts_out])
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.elem_type = TensorProto.FLOAT
    return model


class OnnxFile(Backend):
    directions = ("forward", "gradient", "cosine", "pairwise")

    def load(self, model, case):
        """A function from feeds to the list of outputs."""
        raise NotImplementedError

    def _runner(self, case, direction):
        model = model_of(case, direction)
        names = [value.name for value in model.graph.input]
        run = self.load(model, case)
        return lambda *inputs: [*run(dict(zip(names, inputs, strict=False))), None]

    def forward(self, case):
        run = self._runner(case, "forward")
        return lambda x, scale: run(x, scale)[0]

    def gradient(self, case):
        run = self._runner(case, "gradient")
        return lambda dy, x, scale: run(dy, x, scale)[:2]

    def cosine(self, pair):
        run = self._runner(pair, "cosine")
        return lambda a, b: np.asarray(run(a, b)[0])


class OnnxRuntime(OnnxFile):
    markers = ("every_onnxruntime",)
    case_count = 42

    def __init__(self, is_kernel):
        self.name = f"ONNX Runtime, {'kernel' if is_kernel else 'fallback'}"
        self.is_kernel = is_kernel

    def session(self, model):
        import onnxruntime

        create = l2norm.ort.session if self.is_kernel else onnxruntime.InferenceSession
        return create(model, providers=["CPUExecutionProvider"])

    def load(self, model, case):
        fed_type = np.float32 if case.type == "bfloat16" else case.dtype
        if case.type == "bfloat16":
            model = _with_float32_ends(model)
        session = self.session(model.SerializeToString())

        def run(feeds):
            outputs = session.run(None, {name: x.astype(fed_type) for name, x in feeds.items()})
            return [output.astype(case.dtype) for output in outputs]

        return run


class OnnxReference(OnnxFile):
    name = "onnx.reference, fallback"
    is_kernel = False
    case_count = 21

    def load(self, model, case):
        from onnx.reference import ReferenceEvaluator

        evaluator = ReferenceEvaluator(model)
        return np.errstate(all="ignore")(lambda feeds: evaluator.run(None, feeds))


class OpenVino(OnnxFile):
    name = "OpenVINO, after unfuse"
    is_kernel = False
    # Its CPU plugin computes float64 in float32, and its Python API has no bfloat16.
    types = ("float32", "float16")
    case_count = 21

    def load(self, model, case):
        from l2norm.bench.peers.openvino import compile_model

        compiled = compile_model(l2norm.unfuse(model).SerializeToString(), threads=1)
        return lambda feeds: compiled(feeds).to_tuple()


BACKENDS = [OnnxRuntime(is_kernel=True), OnnxRuntime(is_kernel=False), OnnxReference(), OpenVino()]
