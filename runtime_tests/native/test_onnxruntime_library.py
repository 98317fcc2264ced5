"""The custom-op library's own behaviour. The parity table checks its numbers."""

import dataclasses
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import l2norm
from l2norm import native, reference, spec
from runtime_tests import builds
from runtime_tests.native import cosines, hosts
from runtime_tests.parity.cases import Case

pytestmark = pytest.mark.every_onnxruntime

LIBRARY = os.environ.get("L2NORM_TESTED_ORT_LIBRARY") or l2norm.ort.library_path()
X = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)


def bare_model(op=spec.FORWARD, outputs=None, version=spec.VERSION, after=(), **attributes):
    """One node on tensors of unknown rank, with no fallback function to hide behind."""
    inputs, outputs = spec.OPERATORS[op].inputs, outputs or spec.OPERATORS[op].outputs
    node = helper.make_node(op, inputs, outputs, "my/node", domain=spec.DOMAIN)
    for name, value in attributes.items():
        kind = {"attr_type": 7} if value == [] else {}
        node.attribute.append(helper.make_attribute(name, value, **kind))
    infos = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names if name]
        for names in (inputs, outputs)
    ]
    infos[1] += [helper.make_empty_tensor_value_info(other.output[0]) for other in after]
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(spec.DOMAIN, version)]
    graph = helper.make_graph([node, *after], "bare", *infos)
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def session_of(model, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.register_custom_ops_library(LIBRARY)
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def test_a_node_may_omit_every_attribute():
    [y] = session_of(bare_model()).run(None, {"X": X})
    assert reference.forward_error(y, X, spec.Attributes()) <= 4


@pytest.mark.parametrize(
    ("attributes", "x", "cause"),
    [
        ({}, np.array(1, np.float32), "rank 0"),
        ({"axes": [3]}, X, r"out of range.*\[3\].*\[2, 3, 4\]"),
        ({"axes": [-(2**63)]}, X, "out of range"),
        ({"axes": [0, 2]}, X, "adjacent"),
        ({"axes": [2, -1]}, X, "twice"),
        ({"axes": []}, X, "empty"),
        ({"axes": 1}, X, "axes must be a list of integers"),
        ({"axes": [1.0]}, X, "axes must be a list of integers"),
        ({"min_norm": -1.0}, X, "min_norm must be finite"),
        ({"min_norm": 1}, X, "min_norm must be a float"),
        ({"sum_epsilon": float("nan")}, X, "sum_epsilon must be finite"),
        ({"norm_epsilon": float("inf")}, X, "norm_epsilon must be finite"),
        ({"norm_epsilon": "1e-6"}, X, "norm_epsilon must be a float"),
    ],
)
def test_errors_name_the_node_and_the_cause(attributes, x, cause):
    with pytest.raises(Exception, match=f"L2Normalization node 'my/node': .*{cause}"):
        session_of(bare_model(**attributes)).run(None, {"X": x})


def test_inputs_that_do_not_fit_each_other_are_refused():
    with pytest.raises(Exception, match=r"'my/node': .*same shape.*dY \[3, 4\], X \[2, 3, 4\]"):
        session_of(bare_model(spec.GRADIENT)).run(None, {"dY": X[0], "X": X})
    for size in (0, 3):
        with pytest.raises(Exception, match=r"'my/node': the scale must hold"):
            session_of(bare_model(spec.SCALED_FORWARD)).run(None, {"X": X, "S": X[0, 0, :size]})


def test_fuzzed_attributes_give_the_right_value_or_a_named_error():
    rng, accepted = random.Random(0), 0
    odd = [0, 1, -1.0, float("nan"), float("inf"), 3e38, 1e-45, "x", [0.5], [1], [2**63 - 1], []]
    for _ in range(400):
        attributes = {
            name: rng.choice([0.0, 0.25] * 3 + [rng.choice(odd)]) for name in spec.EPSILONS
        }
        axes = [rng.randint(-4, 3) for _ in range(rng.randint(1, 2))]
        attributes["axes"] = rng.choice([axes, axes, axes, rng.choice(odd)])
        x = np.array(X[(0,) * rng.choice([0, 0, 0, 1, 2, 3])])
        try:
            [y] = session_of(bare_model(**attributes)).run(None, {"X": x})
        except Exception as error:
            assert "node 'my/node'" in str(error), attributes  # noqa: PT017
            continue
        accepted += 1
        epsilons = (float(np.float32(attributes[name])) for name in spec.EPSILONS)
        assert reference.forward_error(y, x, spec.Attributes(attributes["axes"], *epsilons)) <= 4
    assert 40 < accepted < 360


@pytest.mark.parametrize("shape", [(5,), (2, 0, 4), (2, 3, 4, 5)])
def test_a_following_shape_node_sees_the_true_shape(shape):
    model = bare_model(after=[helper.make_node("Shape", ["Y"], ["shape"])])
    [seen] = session_of(model).run(["shape"], {"X": np.ones(shape, np.float32)})
    assert tuple(seen) == shape


def declared_model(op, input_shapes, result_shape, **attributes):
    """A Shape reads the node's result, which is declared as `result_shape`."""
    result = spec.OPERATORS[op].outputs[0]
    after = [helper.make_node("Shape", [result], ["shape"])]
    model = onnx.load_from_string(bare_model(op, [result], after=after, **attributes))
    declared = [*model.graph.input, model.graph.output[0]]
    for info, shape in zip(declared, [*input_shapes, result_shape], strict=True):
        info.CopyFrom(helper.make_tensor_value_info(info.name, TensorProto.FLOAT, shape))
    return model


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "stale", "expected"),
    [
        (spec.FORWARD, [[3, 4]], {}, [1, 4], [3, 4]),
        (spec.FORWARD, [[3, None, 4]], {}, [1, None, 4], [3, 5, 4]),
        (spec.FORWARD, [[None, "n"]], {}, None, [5, 5]),
        (spec.SCALED_GRADIENT, [[3, 4], [3, 4], [4]], {}, [1, 4], [3, 4]),
        (spec.COSINE, [[3, 4], [4]], {}, [1], [3]),
        (spec.COSINE, [[4], [4]], {}, None, []),
        (spec.COSINE, [[1, 2, None], [3, 2, 1]], {"axes": [1], "keepdims": 1}, None, [3, 1, 5]),
        (spec.COSINE, [[3, 2, 4], ["n", 1, 2, 4]], {"axes": [-1, -2]}, ["n", 1], [5, 3]),
        (spec.PAIRWISE, [[3, 4], [2, 4]], {}, [1, 1], [3, 2]),
        (spec.PAIRWISE, [[2, 1, "n", 4], [3, None, 4]], {}, [2, 1, 1, 1], [2, 3, 5, 5]),
    ],
)
def test_a_stale_declared_shape_is_not_trusted(op, inputs, attributes, stale, expected):
    model = declared_model(op, inputs, stale, **attributes)
    model.graph.value_info.append(model.graph.output.pop(0))
    feeds = {
        info.name: np.ones([size if isinstance(size, int) else 5 for size in shape], np.float32)
        for info, shape in zip(model.graph.input, inputs, strict=True)
    }
    assert session_of(model.SerializeToString()).run(None, feeds)[0].tolist() == expected


@pytest.mark.parametrize("x", [None, [None, 4], ["rows", 4], ["batch", None]], ids=str)
def test_a_graph_output_keeps_its_declared_shape(x):
    model = declared_model(spec.FORWARD, [x], ["batch", 4])
    assert session_of(model.SerializeToString()).get_outputs()[0].shape == ["batch", 4]


@pytest.mark.parametrize("outputs", [["dX"], ["dX", ""]])
def test_the_scale_gradient_may_be_left_out(outputs):
    feeds = {"dY": X[::-1].copy(), "X": X, "S": X[0, 0]}
    [dx] = session_of(bare_model(spec.SCALED_GRADIENT, outputs)).run(None, feeds)
    assert reference.gradient_error(dx, feeds["dY"], X, spec.Attributes(), feeds["S"]) <= 1


def run_bound(session, inputs, outputs):
    binding = session.io_binding()
    for bind, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, array in tensors.items():
            bind(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
    session.run_with_iobinding(binding)


@pytest.mark.parametrize("value", [1e-10, 1, 1e9])
def test_the_output_may_be_bound_to_the_input(value):
    x = np.full((3, 4), value, np.float32)
    run_bound(session_of(bare_model()), {"X": x}, {"Y": x})
    np.testing.assert_allclose(x, 0.5, rtol=3e-7)


@pytest.mark.parametrize(
    "op", [spec.FORWARD, spec.SCALED_FORWARD, spec.GRADIENT, spec.SCALED_GRADIENT]
)
@pytest.mark.parametrize("shape", [(700, 301), (3, 40, 1100)], ids=str)
def test_every_output_may_lie_over_an_input_at_an_odd_address(op, shape):
    session = session_of(bare_model(op, axes=[1]), threads=2)
    names, results = (
        [each.name for each in side] for side in (session.get_inputs(), session.get_outputs())
    )
    case = Case("float32", shape, (1,), scale="each" if "S" in names else None)
    tensors = dict(zip(("dY", "X", "S"), hosts.with_careful_rows(case), strict=True))
    expected = session.run(None, {name: tensors[name] for name in names})
    for under in {"dY", "X"}.intersection(names):
        inputs = {name: hosts.placed(tensors[name], 1) for name in names}
        outputs = dict(zip(results, [inputs[under], inputs.get("S")], strict=False))
        run_bound(session, inputs, outputs)
        assert [out.tobytes() for out in outputs.values()] == [out.tobytes() for out in expected]


def test_a_scale_stored_after_a_weight_of_odd_size(tmp_path):
    x, scale = np.resize(X, (3, 2048)), np.linspace(1, 2, 2048, dtype=np.float32)
    copy = helper.make_node("Identity", ["odd"], ["kept"])
    model = onnx.load_from_string(bare_model(spec.SCALED_FORWARD, after=[copy]))
    del model.graph.input[1]
    for name, weight in {"odd": np.ones(4097, np.int8), "S": scale}.items():
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    stored = onnx.load(tmp_path / "model.onnx", load_external_data=False).graph.initializer[1]
    assert onnx.external_data_helper.ExternalDataInfo(stored).offset % 2 == 1
    [y] = session_of(str(tmp_path / "model.onnx")).run(["Y"], {"X": x})
    assert reference.forward_error(y, x, spec.Attributes(), scale) <= 5


def cosine_model(type_name="float32", op=spec.COSINE, input_types=None, **attributes):
    node = helper.make_node(op, "AB", "C", "my/node", domain=spec.DOMAIN, **attributes)
    a, b, c = (
        helper.make_tensor_value_info(name, spec.COSINE_INPUT_TYPES[each], None)
        for name, each in zip("ABC", [*(input_types or [type_name] * 2), type_name], strict=True)
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(spec.DOMAIN, spec.VERSION)]
    graph = helper.make_graph([node], "bare", [a, b], [c])
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


@pytest.mark.parametrize("type_name", ["float32", "float64", "float16"])
def test_cosine_similarity(type_name):
    pairs = cosines.every_broadcast(type_name)[::11] + cosines.threaded(type_name)[::4]
    for index, pair in enumerate([*pairs, cosines.Pair(type_name, (5,), (5,))]):
        settings = {"min_product": float(np.float32(pair.min_product)), "keepdims": index % 2}
        model = cosine_model(type_name, **dataclasses.asdict(pair.attributes) | settings)
        a, b = pair.make("zero rows")
        [c] = session_of(model, threads=2).run(None, {"A": a, "B": b})
        assert c.shape == reference.cosine_similarity(a, b, pair.attributes, **settings).shape
        assert reference.cosine_error(c, a, b, pair.attributes, settings["min_product"]) <= 1


@pytest.mark.parametrize(
    ("attributes", "b", "cause"),
    [
        ({}, X[..., :1], r"equal extents.*A \[2, 3, 4\], B \[2, 3, 1\]"),
        ({}, X[:, :2], "do not broadcast"),
        ({"axes": [3]}, X, "out of range"),
        ({"min_product": -1.0}, X, "min_product must be finite"),
        ({"keepdims": 2}, X, "keepdims must be 0 or 1"),
        ({"keepdims": 1.0}, X, "keepdims must be an integer"),
    ],
)
def test_a_cosine_s_errors_name_the_node_and_the_cause(attributes, b, cause):
    with pytest.raises(Exception, match=f"CosineSimilarity node 'my/node': .*{cause}"):
        session_of(cosine_model(**attributes)).run(None, {"A": X, "B": b.copy()})


@pytest.mark.parametrize("case", [cosines.Pair, cosines.AllPairs])
@pytest.mark.parametrize(("wide", "narrow"), cosines.MIXTURES)
@pytest.mark.parametrize("side", ["a_type", "b_type"])
def test_either_input_of_a_cosine_may_be_narrower(case, wide, narrow, side):
    pair = case(wide, (2, 1, 40), (2, 7, 40), min_product=2.5, **{side: narrow})
    a, b = pair.make("zero rows")
    model = onnx.load_from_string(cosine_model(wide, pair.op, pair.input_types, min_product=2.5))
    # Python can neither feed nor fetch bfloat16, so the inputs are constants and C is cast.
    del model.graph.input[:]
    model.graph.initializer.extend(map(numpy_helper.from_array, (a, b), "AB"))
    model.graph.node.append(helper.make_node("Cast", ["C"], ["double"], to=TensorProto.DOUBLE))
    model.graph.value_info.append(model.graph.output.pop())
    model.graph.output.append(helper.make_empty_tensor_value_info("double"))
    [c] = session_of(model.SerializeToString()).run(None, {})
    assert c.shape == pair.result_shape
    assert pair.error(c.astype(pair.dtype), a, b) <= 1


@pytest.mark.parametrize(
    ("attributes", "b", "cause"),
    [
        ({}, X[..., :1], r"equal extents.*A \[2, 3, 4\], B \[2, 3, 1\]"),
        ({}, X[0, 0], "rank 2 or more"),
        ({}, X.reshape(3, 2, 4), "do not broadcast"),
        ({"axes": [1]}, X, "last axis alone"),
        ({"min_product": -1.0}, X, "min_product must be finite"),
    ],
)
def test_the_errors_of_all_pairs_name_the_node_and_the_cause(attributes, b, cause):
    with pytest.raises(Exception, match=f"{spec.PAIRWISE} node 'my/node': .*{cause}"):
        session_of(cosine_model(op=spec.PAIRWISE, **attributes)).run(None, {"A": X, "B": b.copy()})


def assert_has_the_kernel(options):
    session = onnxruntime.InferenceSession(bare_model(), options, ["CPUExecutionProvider"])
    assert reference.forward_error(session.run(None, {"X": X})[0], X, spec.Attributes()) <= 4
    return session


def test_registering_again_is_harmless_under_any_path(tmp_path):
    options = onnxruntime.SessionOptions()
    for library in (LIBRARY, LIBRARY, shutil.copy(LIBRARY, tmp_path)):
        options.register_custom_ops_library(library)
    assert_has_the_kernel(options)
    assert l2norm.ort.session(bare_model(), options).run(None, {"X": X})[0].shape == X.shape


def test_copied_options_can_be_registered_anew(capfd):
    """A copy loses the operators but keeps the record that they were registered."""
    options = onnxruntime.SessionOptions()
    for _ in range(20):
        options.register_custom_ops_library(LIBRARY)
        options.register_custom_ops_library(LIBRARY)
        options = assert_has_the_kernel(options).get_session_options()
    assert "l2norm" not in capfd.readouterr().err


def test_a_newer_operator_version_is_refused():
    with pytest.raises(Exception, match=r"'my/node': .*version 2: upgrade l2norm"):
        session_of(bare_model(version=2, plugin_version="2"))
    with pytest.raises(l2norm.L2NormError, match=r"version 2 .* upgrade l2norm"):
        l2norm.ort.session(bare_model(version=2))


def test_many_sessions_and_threads_at_once_give_the_same_bits():
    x, model = np.resize(X, (700, 301)), bare_model()
    expected = session_of(model).run(None, {"X": x})[0].tobytes()
    shared = session_of(model, threads=2)

    def work(index):
        session = shared if index % 2 else session_of(model, threads=1 + index % 3)
        return {session.run(None, {"X": x})[0].tobytes() for _ in range(5)}

    with ThreadPoolExecutor(8) as executor:
        assert set().union(*executor.map(work, range(32))) == {expected}


def test_the_libraries_export_only_their_entry_points():
    def exports(path):
        return builds.run(
            "nm", "--dynamic", "--defined-only", "--format=just-symbols", path
        ).split()

    assert exports(l2norm.ort.library_path()) == [
        "RegisterCustomOps",
        "l2norm_ort_register",
        "l2norm_ort_use_float16_kernels",
        "l2norm_ort_use_instruction_set",
    ]
    assert all(name.startswith("l2norm_") for name in exports(native.find_library("l2norm")))
