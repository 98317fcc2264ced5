"""The graph of `trainable=True`. runtime_tests/training trains such graphs."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, linear, normalize

import l2norm
from runtime_tests.exporter.modules import (
    Function,
    assert_matches,
    fused_nodes,
    needs_jit,
    nodes,
    norm,
    randn,
)

X = randn(2, 3, 8)


class Encoder(nn.Module):
    """Equal, tied, transposed, normalised and unused parameters: all that optimisers remove."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.first, self.second, self.unused = (nn.Linear(8, 8) for _ in range(3))
        self.second.weight = self.first.weight
        self.classes = nn.Parameter(randn(5, 8))

    def forward(self, x):
        features = self.second(self.first(self.layer(x))).mean(1)
        return linear(normalize(features), normalize(self.classes))


def test_every_parameter_keeps_its_name_and_value(path, dynamo):
    model = Encoder().eval()
    report = l2norm.export(model, (X,), path, trainable=True, dynamo=dynamo)
    graph = onnx.load(path).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    used = {name for node in graph.node for name in node.input}
    for name, parameter in model.named_parameters():
        np.testing.assert_array_equal(stored[name], parameter.detach())
        assert (name in used) != name.startswith("unused")
    assert "second.weight" not in stored
    assert len(graph.input) == 1
    assert len(report.sites) == 2
    assert "classes" in {node.input[0] for node in fused_nodes(path)}
    assert "CastLike" not in {node.op_type for node in graph.node}
    assert {len(n.output) for n in graph.node if n.op_type == "LayerNormalization"} == {3}
    onnx.checker.check_model(path, full_check=True)
    assert_matches(path, model, X)


@pytest.mark.parametrize(
    "function",
    [lambda x, epsilon: x / (norm(x) + epsilon), lambda x, floor: x / norm(x).clamp(min=floor)],
    ids=["added", "clamped"],
)
def test_a_learned_epsilon_stays_in_the_graph(function, path, dynamo):
    model = Function(function, ())
    report = l2norm.export(model, (X,), path, trainable=True, dynamo=dynamo)
    assert (len(report.sites), len(report.refusals)) == (0, 1)
    assert {node.op_type for node in nodes(path) if "weights.0" in node.input} <= {"Add", "Max"}
    assert any("weights.0" in node.input for node in nodes(path))
    assert_matches(path, model, X / 4)


def test_constant_epsilons_are_still_fused(path, dynamo):
    model = Function(
        lambda x: x / torch.maximum(norm(x), torch.tensor(1e-8)) + x / (norm(x) + model.epsilon)
    )
    model.register_buffer("epsilon", torch.tensor(1e-3))
    assert len(l2norm.export(model, (X,), path, trainable=True, dynamo=dynamo).sites) == 2


def vision_head():
    """With a frozen BatchNorm and a GroupNorm."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4), nn.GroupNorm(2, 4), Function(normalize)
    )
    model(X * 3 + 1)  # Moves the running statistics.
    return model.eval()


def test_operators_that_do_not_train_are_spelled_out(path, dynamo):
    l2norm.export(vision_head(), (X,), path, trainable=True, dynamo=dynamo)
    assert not {node.op_type for node in nodes(path)} & {
        "BatchNormalization",
        "InstanceNormalization",
    }
    onnx.checker.check_model(path, full_check=True)
    assert_matches(path, vision_head(), X)


@pytest.mark.parametrize("keeps_statistics", [True, False])
def test_a_batch_norm_in_training_mode_uses_the_batch(keeps_statistics, path, dynamo):
    layer = nn.BatchNorm1d(3, momentum=0.25, track_running_stats=keeps_statistics)
    model = nn.Sequential(layer, Function(normalize))
    # ONNX Runtime would merge new statistics with the equal weights, and then update them in place.
    model(X + 1)
    mode = {} if dynamo else {"training": torch.onnx.TrainingMode.TRAINING}
    l2norm.export(model, (X,), path, trainable=True, dynamo=dynamo, **mode)
    if keeps_statistics:
        (node,) = (node for node in nodes(path) if node.op_type == "BatchNormalization")
        assert onnx.helper.get_node_attr_value(node, "momentum") == 0.75
        assert node.input[3:] == ["0.running_mean", "0.running_var"]
        (stored,) = (t for t in onnx.load(path).graph.initializer if t.name == "0.running_mean")
        np.testing.assert_array_equal(onnx.numpy_helper.to_array(stored), layer.running_mean)
    assert_matches(path, model, X * 3 + 1)


def _norm_without_gradient(x):
    with torch.no_grad():
        length = norm(x)
    return x / length


CUTS = {
    "detach": lambda x: x / norm(x).detach(),
    "data": lambda x: x / norm(x.data),
    "no_grad": _norm_without_gradient,
    "straight_through": lambda x: x + (x.round() - x).detach(),
}


@pytest.mark.parametrize("name", CUTS)
@pytest.mark.parametrize("behind_a_layer", [True, False])
def test_a_stopped_gradient_is_refused(name, behind_a_layer, path):
    model = nn.Sequential(
        nn.Linear(8, 8) if behind_a_layer else nn.Identity(), Function(CUTS[name])
    )
    with pytest.raises(l2norm.L2NormError, match=r"detach.*\.py:\d+"):
        l2norm.export(model, (X,), path, trainable=True)
    assert not path.exists()


@pytest.mark.parametrize("name", ["detach", "no_grad"])
def test_a_stopped_gradient_is_refused_in_an_exported_program(name, path):
    program = torch.export.export(nn.Sequential(nn.Linear(8, 8), Function(CUTS[name])), (X,))
    with pytest.raises(l2norm.L2NormError, match="detach"):
        l2norm.export(program, (), path, trainable=True)


def test_an_exported_program_with_a_dict_as_its_last_input(path):
    program = torch.export.export(Function(lambda batch: normalize(batch["a"])), ({"a": X},))
    assert len(l2norm.export(program, (), path, trainable=True).sites) == 1


@needs_jit
def test_a_stopped_gradient_is_refused_in_a_traced_model(path):
    model = torch.jit.trace(Function(CUTS["detach"]), X)
    with pytest.raises(l2norm.L2NormError, match="detach"):
        l2norm.export(model, (X,), path, trainable=True, dynamo=False)


def test_a_frozen_backbone_and_detached_indices_are_accepted(path):
    def head(x, backbone, classes):
        with torch.no_grad():
            features = x @ backbone
        scores = linear(normalize(features, dim=-1), classes)
        return scores, scores.detach().argmax(-1)

    model = Function(head, (8, 8), (5, 8))
    model.weights[0].requires_grad = False
    assert len(l2norm.export(model, (X,), path, trainable=True).sites) == 1


def test_an_opset_that_cannot_be_trained_is_refused(path):
    with pytest.raises(l2norm.L2NormError, match="opset_version <= 21"):
        l2norm.export(Function(normalize), (X,), path, trainable=True, opset_version=22)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x)
    backward = staticmethod(lambda context, gradient: -gradient)


class Acting(nn.Linear):
    """Does something to itself or to its output in each call."""

    def __init__(self, action=lambda self, y: None):
        super().__init__(8, 8)
        self.register_buffer("average", torch.zeros(8))
        self.action, self.calls = action, 0

    def forward(self, x):
        self.action(self, y := super().forward(x))
        return y + self.average


def _after(change):
    change(model := Acting())
    return model


def _embedded(*tables):
    model = Function(lambda x: sum(table(x.gt(0).long()) for table in tables))
    model.tables = nn.ModuleList(tables)
    return model


def _padded_in_two_ways():
    model = _embedded(nn.Embedding(2, 4, padding_idx=0), nn.Embedding(2, 4))
    model.tables[1].weight = model.tables[0].weight
    return model


def _only_at_first(model, y):
    y += model.calls
    model.calls = 1


def _offset_by_the_first_batch(model, y):
    y -= vars(model).setdefault("offset", y.mean().item())


def _nothing(*_):
    return None


UNKEPT = {
    "hook on 'weight'": lambda: _after(lambda m: m.weight.register_hook(torch.neg)),
    "hook on 'bias'": lambda: _after(lambda m: m.bias.register_post_accumulate_grad_hook(_nothing)),
    r"hook at \S+py:\d+": lambda: Acting(lambda _, y: y.register_hook(torch.neg)),
    "hook on a module": lambda: _after(lambda m: m.register_full_backward_hook(_nothing)),
    "backward hook": lambda: _after(lambda m: m.register_full_backward_pre_hook(_nothing)),
    "hook .* on the node": lambda: Acting(lambda _, y: y.grad_fn.register_prehook(_nothing)),
    "function Reversal": lambda: nn.Sequential(Acting(), Function(Reversal.apply)),
    "scale_grad_by_freq": lambda: _embedded(nn.Embedding(2, 4, scale_grad_by_freq=True)),
    "max_norm": lambda: _embedded(nn.Embedding(2, 4, max_norm=0.1)),
    "label_smoothing": lambda: Function(
        lambda x: cross_entropy(x[0], torch.arange(3), label_smoothing=0.1)
    ),
    "padding_idx of": _padded_in_two_ways,
    "change of 'weight'": lambda: Acting(lambda m, _: m.weight.data.clamp_(0, 0.1)),
    "change of 'bias'": lambda: Acting(lambda m, _: setattr(m.bias, "data", m.bias.data / 2)),
    "buffer 'average'": lambda: Acting(lambda m, _: m.average.add_(1)),
    "'average' in each": lambda: Acting(lambda m, _: setattr(m, "average", m.average + 1)),
    "'model.calls' in each": lambda: Acting(lambda m, _: setattr(m, "calls", m.calls + 1)),
    "second call": lambda: Acting(_only_at_first),
    "'model.offset' that makes": lambda: Acting(_offset_by_the_first_batch),
    "'weight' and 'tied' share": lambda: _after(
        lambda m: setattr(m, "tied", nn.Parameter(m.weight.t()))
    ),
    "num_batches_tracked": lambda: nn.BatchNorm1d(3, momentum=None),
    "running_mean": lambda: nn.InstanceNorm1d(3, track_running_stats=True),
}


@pytest.mark.parametrize("cause", UNKEPT)
def test_what_the_graph_cannot_hold_is_refused_and_the_model_is_unchanged(cause, path):
    model = UNKEPT[cause]()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(l2norm.L2NormError, match=cause):
        l2norm.export(model, (X,), path, trainable=True)
    assert not path.exists()
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


def test_forward_hooks_a_cache_and_our_own_function_are_kept(path, dynamo):
    model = nn.Sequential(Acting(), l2norm.torch.L2Normalization())
    model[0].register_forward_hook(lambda _, inputs, output: output + 1)
    model[1].register_forward_hook(lambda layer, _, output: setattr(layer, "kept", output))
    model[0].register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
    model[0].action = lambda layer, _: setattr(layer, "average", torch.arange(8.0))
    l2norm.export(model, (X,), path, trainable=True, dynamo=dynamo)
    assert_matches(path, model, X)


def test_dropout_is_no_change_and_a_tied_program_is_accepted(path):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8), nn.BatchNorm1d(3))
    model[2].weight = model[0].weight
    for source, args in (model, (X,)), (torch.export.export(model, (X,)), ()):
        l2norm.export(source, args, path, trainable=True)
        assert {"BatchNormalization", "Dropout"} <= {node.op_type for node in nodes(path)}


def test_padding_is_noted_in_an_exported_program(path):
    model = _embedded(nn.Embedding(3, 4, padding_idx=1), nn.Embedding(3, 4))
    l2norm.export(torch.export.export(model, (X,)), (), path, trainable=True)
    notes = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    assert notes["l2norm.padding_rows"] == '{"tables.0.weight": 1}'


@needs_jit
def test_padding_is_refused_in_a_traced_model(path):
    model = torch.jit.trace(_embedded(nn.Embedding(3, 4, padding_idx=1)), X)
    with pytest.raises(l2norm.L2NormError, match="padding_idx"):
        l2norm.export(model, (X,), path, trainable=True, dynamo=False)


@pytest.mark.parametrize("distance", [torch.cdist, torch.pairwise_distance, nn.TripletMarginLoss()])
def test_a_distance_whose_gradient_would_be_nan_at_zero_is_refused(distance, path):
    count = 3 if isinstance(distance, nn.Module) else 2
    model = nn.Sequential(Acting(), Function(lambda y: distance(*[y] * count)))
    with pytest.raises(l2norm.L2NormError, match=r"test_trainable\.py:\d+: .* NaN where two rows"):
        l2norm.export(model, (X,), path, trainable=True, dynamo=False)
