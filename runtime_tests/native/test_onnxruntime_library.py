"""The custom-op library's own behaviour. The parity table checks its numbers."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

import l2norm
from l2norm import native, reference, spec
from runtime_tests import builds

pytestmark = pytest.mark.every_onnxruntime

LIBRARY = os.environ.get("L2NORM_TESTED_ORT_LIBRARY") or l2norm.ort.library_path()
X = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)


def bare_model(op=spec.FORWARD, outputs=None, version=spec.VERSION, after=(), **attributes):
    """One node on tensors of unknown rank, with no fallback function to hide behind."""
    inputs, outputs = spec.SIGNATURES[op][0], outputs or spec.SIGNATURES[op][1]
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
    with pytest.raises(Exception, match=r"'my/node': dY has shape \[3, 4\], but X .*\[2, 3, 4\]"):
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


@pytest.mark.parametrize("outputs", [["dX"], ["dX", ""]])
def test_the_scale_gradient_may_be_left_out(outputs):
    feeds = {"dY": X[::-1].copy(), "X": X, "S": X[0, 0]}
    [dx] = session_of(bare_model(spec.SCALED_GRADIENT, outputs)).run(None, feeds)
    assert reference.gradient_error(dx, feeds["dY"], X, spec.Attributes(), feeds["S"]) <= 1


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

    assert exports(l2norm.ort.library_path()) == ["RegisterCustomOps"]
    assert all(name.startswith("l2norm_") for name in exports(native.find_library("l2norm")))
