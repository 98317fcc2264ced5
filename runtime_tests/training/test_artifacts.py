"""`generate_artifacts`: upstream's arguments, and each of upstream's traps."""

import gc
import inspect
import logging
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import l2norm
from l2norm import L2NormError, spec
from runtime_tests.training import models
from runtime_tests.training.routes import ApiTrainer, export_trainable
from runtime_tests.training.stored import RATE, TARGET, V1, Twin, X, twin_losses

pytestmark = pytest.mark.training_api

MODEL = V1 / "trainable.onnx"
NAMES = ["weight", "scale"]


def generate(*arguments, **options):
    from onnxruntime.training.artifacts import LossType, OptimType

    options = {"loss": LossType.MSELoss, "optimizer": OptimType.SGD, **options}
    l2norm.training.generate_artifacts(*arguments, **options)


def assert_follows_the_twin(trainer):
    losses = [trainer.step(X, TARGET) for _ in range(10)]
    np.testing.assert_allclose(losses, twin_losses(10), rtol=1e-5)


@pytest.mark.parametrize("suffix", [".onnx", ".ort"])
def test_version_1_artifacts_train(suffix):
    assert_follows_the_twin(ApiTrainer(V1 / "api", suffix=suffix, learning_rate=RATE))


def test_the_signature_is_upstreams():
    from onnxruntime.training import artifacts

    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(m.generate_artifacts).parameters.values()]
        for m in (l2norm.training, artifacts)
    )
    assert ours == theirs


@pytest.mark.parametrize("is_large", [False, True])
def test_nothing_else_is_touched_and_nothing_is_printed(is_large, tmp_path, monkeypatch, capfd):
    from onnxruntime.training import onnxblock

    from l2norm.training.artifacts import preparation

    if is_large:
        monkeypatch.setattr(preparation, "_LARGEST_IN_MEMORY", 0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.root, "handlers", [])
    for name in "temp.onnx", "temp.onnx.data":
        (tmp_path / name).write_text("mine")
    model, folder = onnx.load(MODEL), tmp_path / "new" / "artifacts"
    options = {"artifact_directory": folder, "ort_format": True}
    generate(model, NAMES, loss=onnxblock.loss.MSELoss(), **options)
    gc.collect()

    assert capfd.readouterr() == ("", "")
    assert not logging.root.handlers
    assert model == onnx.load(MODEL)
    assert [file.read_text() for file in tmp_path.iterdir() if file.is_file()] == ["mine"] * 2
    assert len(list(folder.iterdir())) == 1 + 3 * 3  # the checkpoint; .onnx, .ort and .config
    assert_follows_the_twin(ApiTrainer(folder, learning_rate=RATE))


def test_frozen_parameters_a_custom_loss_and_more_outputs(tmp_path):
    from onnxruntime.training import onnxblock

    class Total(onnxblock.Block):
        def build(self, output):
            return onnxblock.blocks.ReduceSum(keepdims=False)(onnxblock.blocks.Pow(2.0)(output))

    options = {"additional_output_names": ["output"], "loss_input_names": ["output"]}
    generate(
        str(MODEL),
        ["weight"],
        ["scale"],
        loss=Total(),
        artifact_directory=tmp_path,
        prefix="my_",
        **options,
    )
    trainer, twin = ApiTrainer(tmp_path, prefix="my_"), Twin()
    twin.scale.requires_grad_(False)
    models.assert_pytorchs_gradients(trainer, (X,), twin, twin(X).square().sum())
    loss, output = trainer.evaluate(X)
    np.testing.assert_allclose(output, twin(X).detach(), rtol=1e-6)
    assert loss == pytest.approx(np.square(output).sum())
    assert "scale" in trainer.state.parameters


def test_nominal_checkpoint(tmp_path):
    generate(MODEL, NAMES, artifact_directory=tmp_path, nominal_checkpoint=True)
    nominal = ApiTrainer(tmp_path, tmp_path / "nominal_checkpoint", learning_rate=RATE)
    weights = ApiTrainer(tmp_path).module.get_contiguous_parameters()
    nominal.module.copy_buffer_to_parameters(weights, trainable_only=False)
    assert_follows_the_twin(nominal)


def test_custom_op_library_is_loaded_unless_it_is_ours(tmp_path):
    (library := tmp_path / "libmine.so").write_text("not a library")
    with pytest.raises(L2NormError, match=r"libmine\.so"):
        generate(MODEL, NAMES, artifact_directory=tmp_path, custom_op_library=library)
    options = {"custom_op_library": l2norm.ort.library_path(), "ort_format": True}
    generate(MODEL, NAMES, artifact_directory=tmp_path, **options)
    assert_follows_the_twin(ApiTrainer(tmp_path, suffix=".ort", learning_rate=RATE))


def test_a_stock_file_is_fused_and_mended(tmp_path):
    """LpNormalization and CastLike have no gradient, and the nodes have no names."""
    model = onnx.parser.parse_model("""
        <ir_version: 12, opset_import: ["": 18]>
        stock (float[batch, 2] x) => (float[batch, 2] output)
        <float[2] weight = {1, -2}, float[2] scale = {2, 3}, float one = {1}, float floor = {2},
         int64[1] axes = {1}> {
            weighted = Mul(x, weight)
            norm = ReduceL2(weighted, axes)
            clamped = Clip(norm, floor)
            unit = Div(weighted, clamped)
            shifted = Add(unit, one)
            typed = CastLike(shifted, x)
            again = LpNormalization(typed)
            output = Mul(again, scale)
        }""")
    generate(model, NAMES, artifact_directory=tmp_path)
    operators = models.operators_in(tmp_path / "training_model.onnx")
    assert operators[spec.GRADIENT] == operators[spec.SCALED_GRADIENT] == 1
    assert_follows_the_twin(ApiTrainer(tmp_path, learning_rate=RATE))


def test_standard_operators_whose_gradient_upstream_gets_wrong(tmp_path):
    functions = {
        "average_pool": nn.AvgPool2d(3, 2, 1),
        "tanh_gelu": lambda x: 5 * F.gelu(x, approximate="tanh"),
        "frozen_batch_norm": nn.BatchNorm2d(4).eval(),
        "group_norm": nn.GroupNorm(2, 4),
        "times_a_vector": lambda x: x[:, 0, 0] @ x[0, 1, 1],
        "cross_entropy": lambda x: F.cross_entropy(x.flatten(1), x[:, 0, 0, 0].gt(0).long()),
    }
    model, x = models.Branches((4, 5, 6), functions), torch.randn(5, 4, 5, 6)
    exported = export_trainable(model, x[:3], tmp_path / "model.onnx", opset_version=20)
    generate(*exported, loss=None, artifact_directory=tmp_path)
    models.assert_pytorchs_gradients(ApiTrainer(tmp_path), (x,), model, model(x))


def test_dropout_acts_in_training_only(tmp_path):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.5)), X.repeat(50, 1)
    generate(*export_trainable(model, x, tmp_path / "model.onnx"), artifact_directory=tmp_path)
    trainer, target = ApiTrainer(tmp_path), model.eval()(x).detach()
    assert trainer.evaluate(x, target) < 1e-10
    assert trainer.step(x, target) > 0.3 * target.square().mean()


def _with_opset(model, version):
    next(opset for opset in model.opset_import if not opset.domain).version = version


def _ending_in(model, op_type):
    model.graph.node[-1].output[0] = "before"
    model.graph.node.append(onnx.helper.make_node(op_type, ["before"], ["output"], "last"))


def _with_spare(model):
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(2, "float32"), "spare"))


def _with_dead_end(model):
    _with_spare(model)
    model.graph.node.append(onnx.helper.make_node("Neg", ["spare"], ["aside"]))


def _with_floor(model):
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1e-12), "spare"))
    _ending_in(model, "Clip")
    model.graph.node[-1].input.append("spare")


def test_an_unused_parameter_stays_as_it_is(tmp_path):
    _with_spare(model := onnx.load(MODEL))
    generate(model, [*NAMES, "spare"], artifact_directory=tmp_path)
    assert_follows_the_twin(trainer := ApiTrainer(tmp_path, learning_rate=RATE))
    assert trainer.state.parameters["spare"].data.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("change", "trained", "message"),
    [
        (lambda model: _with_opset(model, 22), NAMES, "opset 22"),
        (lambda model: _ending_in(model, "Acos"), NAMES, "no gradient for Acos.*'last'"),
        (_with_dead_end, [*NAMES, "spare"], "does not depend on 'spare'"),
        (lambda model: None, ["bias"], "no initializer named 'bias'"),
        (lambda model: None, None, "requires_grad"),
        (_with_floor, [*NAMES, "spare"], "'spare' is an epsilon.*out of requires_grad"),
        (lambda model: None, [*NAMES, "eps"], "'eps'.*an epsilon an attribute"),
    ],
)
def test_a_refusal_names_its_cause_and_keeps_earlier_artifacts(change, trained, message, tmp_path):
    folder = shutil.copytree(V1 / "api", tmp_path / "api")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    change(model := onnx.load(MODEL))
    with pytest.raises(L2NormError, match=message):
        generate(model, trained, artifact_directory=folder)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_gradient_that_was_registered_first_is_not_trusted(tmp_path):
    code = """
import sys, l2norm
from onnxruntime.capi import _pybind_state
from onnxruntime.training.artifacts import LossType
wrong = _pybind_state.GradientNodeDefinition()
wrong.op_type, wrong.inputs, wrong.outputs = "Identity", ["GO(0)"], ["GI(0)"]
_pybind_state.register_gradient_definition("ai.l2norm::L2Normalization", [wrong])
l2norm.training.generate_artifacts(sys.argv[1], ["weight"], loss=LossType.MSELoss)
"""
    command = [sys.executable, "-c", code, MODEL]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "another gradient is registered" in result.stderr
