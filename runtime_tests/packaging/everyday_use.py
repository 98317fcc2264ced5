"""What a user without PyTorch does with an installed wheel. test_windows.py runs these in Wine."""

import json
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import l2norm
from l2norm import spec
from l2norm.native import cpu
from l2norm.training import Trainer
from runtime_tests import builds
from runtime_tests.native import cosines, hosts
from runtime_tests.parity import cases
from runtime_tests.parity.backends.onnx_file import OnnxRuntime
from runtime_tests.parity.measure import assert_promise_kept

MODEL = """<ir_version: 8, opset_import: ["": 17]>
    head (float[batch, 64] x) => (float[batch, 384] y) <float eps = {1e-12}> {
        h = MatMul(x, w) norm = ReduceL2<axes = [-1]>(h) d = Max(norm, eps) y = Div(h, d) }"""
every_type = pytest.mark.parametrize("type_name", spec.TYPES)


def command(*arguments):
    return json.loads(builds.run(sys.executable, "-m", "l2norm", *arguments, "--json"))


@every_type
@pytest.mark.parametrize("instruction_set", cpu.instruction_sets())
def test_the_contract_of_the_cosine(instruction_set, type_name):
    run = cosines.kernel(instruction_set, hosts.thread_pool(2))
    pairs = cosines.every_tail(type_name)[::3] + cosines.threaded(type_name)[::4]
    cosines.assert_contract(run, pairs, ["zero rows", "any magnitude"])


@every_type
@pytest.mark.parametrize("direction", OnnxRuntime.directions)
def test_the_contract_in_onnx_runtime(type_name, direction):
    backend = OnnxRuntime(is_kernel=True)
    assert_promise_kept(backend, cases.sample(type_name, 12, direction), direction)


def test_fuse_in_place_with_external_weights_and_verify(tmp_path):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((5, 64), np.float32), rng.standard_normal((64, 384), np.float32)
    original, path = tmp_path / "original.onnx", tmp_path / "model.onnx"
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.append(numpy_helper.from_array(w, "w"))
    onnx.save(model, original)
    onnx.save(model, path, save_as_external_data=True, location="model.onnx.data")

    command("fuse", path, "-o", path)
    fused = onnx.load(path, load_external_data=False)
    assert [node.op_type for node in fused.graph.node] == ["MatMul", "Size", spec.FORWARD]
    assert [tensor.name for tensor in fused.graph.initializer if tensor.external_data] == ["w"]
    # Only the kernel survives such values, whose squares overflow.
    [y] = l2norm.ort.session(path).run(None, {"x": x * np.float32(2**80)})
    np.testing.assert_allclose(y, x @ w / np.linalg.norm(x @ w, axis=1)[:, None], atol=1e-6)
    command("verify", path, "--against", original)


def test_doctor():
    statuses = {finding["part"]: finding["status"] for finding in command("doctor")["findings"]}
    assert statuses["CPU kernels"] == statuses["ONNX Runtime"] == "ok"
    assert "broken" not in statuses.values()


def test_trainer_reaches_the_stored_checkpoint_and_saves_over_its_own(tmp_path):
    folder = builds.ROOT / "runtime_tests" / "training" / "v1" / "step"
    x, target = np.float32([[3, 4], [0.1, 0.2], [0, 0]]), np.float32([[1, 0], [0, 1], [0.5, 0.5]])
    trainer = Trainer(folder)
    for _ in range(5):
        trainer.step(x, target)
        trainer.save(tmp_path / "state.npz")
        trainer = Trainer(folder, tmp_path / "state.npz")
    for name, expected in Trainer(folder, folder / "after_5_steps.npz").state.items():
        np.testing.assert_allclose(trainer.state[name], expected, rtol=1e-5)
