"""`export_step`: what gets our gradient node, what keeps its own, optimizers, and refusals."""

import copy
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from l2norm import L2NormError, spec
from l2norm.training import Trainer
from l2norm.training.step import decompositions
from runtime_tests.training.models import Branches, assert_pytorchs_gradients, gradients_of
from runtime_tests.training.routes import export_summed

CALLS = itertools.count()


def gradient_nodes_of_branches(functions, shape, folder, batch=3):
    """Exported for a batch of 3. Its size may vary only if `batch` differs, since that is slow."""
    model, x = Branches(shape, functions), torch.randn(batch, *shape)
    report = export_summed(model, x[:3], folder, dynamic_axes={} if batch == 3 else None)
    assert_pytorchs_gradients(Trainer(folder), (x,), model, model(x))
    return sum(site.op in (spec.GRADIENT, spec.SCALED_GRADIENT) for site in report.sites)


def norm(x):
    return x.norm(dim=-1, keepdim=True)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, dy):
        return -dy


def in_place(x):
    x /= norm(x.clone()) + 0.5
    return x


def without_gradient(x):
    with torch.no_grad():
        n = norm(x)
    return x / n


def clamped_behind_autograd(x):
    n = norm(x) * 1.5
    n.data.clamp_(min=4.0)
    return x / n


def hooked(x):
    y = x / norm(x)
    if y.requires_grad:
        y.register_hook(lambda dy: 3 * dy)
    return y


def hooked_norm(x):
    if (n := norm(x)).requires_grad:
        n.register_hook(lambda dn: 3 * dn)
    return x / n


def with_hooks():
    layer = nn.Linear(6, 2)
    layer.weight.register_hook(lambda gradient: 3 * gradient)
    layer.register_full_backward_hook(lambda _, dx, dy: (-dx[0],))
    return layer


class LastState(nn.LSTM):
    def forward(self, x):
        return super().forward(x[None, :, 0, 0])[0]


def test_any_spelling_gets_the_gradient_node(tmp_path):
    functions = {
        "rsqrt_of_max": lambda x: x * x.square().sum(-1, keepdim=True).clamp_min(6.0).rsqrt(),
        "scale_over_norm": lambda x: x * (3 / norm(x).clamp_min(2.0)),
        "factor_per_row": lambda x: x * (x[:, :1].exp() / norm(x)),
        "norm_is_shared": lambda x: x / (n := norm(x)) + n,
        "in_place": in_place,
        "after_a_custom_function": lambda x: (r := Reverse.apply(x)) / norm(r),
        "hooked": hooked,
        "cosine_similarity": lambda x: F.cosine_similarity(x, torch.arange(6.0), dim=-1),
        "weight_norm": nn.utils.parametrizations.weight_norm(nn.Linear(6, 2)),
    }
    assert gradient_nodes_of_branches(functions, (6,), tmp_path, batch=5) == len(functions)


def test_a_chain_with_another_gradient_keeps_it(tmp_path):
    functions = {
        "detach": lambda x: x / norm(x).detach(),
        "detach_in_place": lambda x: x / norm(x).detach_(),
        "data": lambda x: x / norm(x.data),
        "no_grad": without_gradient,
        "custom_function": lambda x: x / Reverse.apply(norm(x)),
        "norm_of_a_custom_function": lambda x: x / norm(Reverse.apply(x)),
        "clamped_behind_autograd": clamped_behind_autograd,
        "hooked_norm": hooked_norm,
        "hooked_module_and_parameter": with_hooks(),
        "learned_epsilon": lambda x: x / (norm(x) + x[0, 0].exp()),
    }
    assert gradient_nodes_of_branches(functions, (6,), tmp_path) == 0


def test_backward_operators_that_onnx_lacks(tmp_path):
    rows = torch.tensor([1, 0, 1, 2, 1])
    functions = {
        "convolution": nn.Conv2d(4, 6, (3, 2), (2, 3), (1, 0), (1, 2), groups=2),
        "transposed": nn.ConvTranspose2d(4, 2, 3, 2, 1, 1, groups=2),
        "max_pool": nn.MaxPool2d(3, 2, 1),
        "average_pool": nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        "adaptive_pool": nn.AdaptiveAvgPool2d((3, 4)),
        "adaptive_max_pool": lambda x: F.adaptive_max_pool2d(x, (1, 2)),
        "group_norm": nn.GroupNorm(2, 4),
        "ignored_label": lambda x: F.cross_entropy(x[0, 0, :2], torch.tensor([-100, 3])),
        "diagonal": lambda x: x[0, 0].clone().fill_diagonal_(2.0),
        "lstm": LastState(8, 2),
        "times_a_vector": lambda x: x[0, 0, :, :7] @ x[0, 1, :, 0],
        "embedding": lambda x: F.embedding(rows, x[0, 0], 0, scale_grad_by_freq=True),
    }
    gradient_nodes_of_branches(functions, (4, 7, 8), tmp_path, batch=5)


OPTIONS = {
    torch.optim.SGD: [
        {},
        {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1, "lr": 0.03},
        {"momentum": 0.8, "nesterov": True, "maximize": True},
    ],
    torch.optim.Adam: [
        {"weight_decay": 0.1, "betas": (0.5, 0.6), "amsgrad": True},
        {"weight_decay": 0.1, "decoupled_weight_decay": True, "lr": 0.03},
        {},
    ],
}


class Groups(nn.Module):
    def __init__(self):
        super().__init__()
        self.trained = nn.ParameterList(torch.randn(4) for _ in range(3))
        self.frozen = nn.Parameter(torch.randn(4), requires_grad=False)
        self.unused = nn.Parameter(torch.randn(4))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen = self.seen + x.detach().sum()
        # The last weight's gradient is exactly 0, which only Adam's 1e-8 keeps from 0 / 0.
        x = x * torch.tensor([1.0, 1.0, 1.0, 0.0])
        return sum((x * weight + self.frozen).sin() for weight in self.trained)


@pytest.mark.parametrize(("kind", "earlier_steps"), [(torch.optim.SGD, 0), (torch.optim.Adam, 3)])
def test_optimizers_follow_pytorchs_from_where_they_are(kind, earlier_steps, tmp_path):
    torch.manual_seed(0)
    model, data = Groups(), torch.randn(20, 1, 4)
    groups = [{"params": [p], **o} for p, o in zip(model.trained, OPTIONS[kind], strict=True)]
    groups[1]["params"] += [model.frozen, model.unused]
    optimizer = kind(groups, lr=0.01)

    def twin_step(x):
        gradients_of(model, model(x).sum())
        optimizer.step()

    for x in data[:earlier_steps]:
        twin_step(x)
    before = copy.deepcopy(model.state_dict())
    export_summed(model, data[0], tmp_path, optimizer=optimizer)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    trainer = Trainer(tmp_path)
    for x in data:
        trainer.step(x), twin_step(x)
        trainer.learning_rates *= 0.9
        for group in optimizer.param_groups:
            group["lr"] *= 0.9
    for name, weight in model.state_dict().items():
        np.testing.assert_allclose(trainer.state[name], weight, atol=2e-6, err_msg=name)


def test_dropout_is_fair_differs_by_step_and_resumes(tmp_path):
    class Dropped(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = (nn.Parameter(torch.ones(100, 100)) for _ in range(2))
            self.elements, self.rows = nn.Dropout(0.25), nn.Dropout1d(0.5)

        def forward(self, x):
            return x.sum() * (self.elements(self.first) + self.rows(self.second))

    export_summed(
        Dropped(), torch.ones(2, 3), tmp_path, dynamic_axes={"input_0": {0: "n", 1: "length"}}
    )
    trainer, x = Trainer(tmp_path), np.full((1, 4), 0.25)
    masks = trainer.gradients(x)
    np.testing.assert_allclose(np.unique(masks["first"]), [0, 4 / 3], rtol=1e-6)
    assert masks["first"].mean() == pytest.approx(1, abs=0.03)
    assert masks["second"].mean() == pytest.approx(1, abs=0.5)
    trainer.step(x)
    later = trainer.gradients(x)["first"]
    for other in later, np.roll(masks["first"], 1):
        assert abs(np.corrcoef(masks["first"].ravel(), other.ravel())[0, 1]) < 0.05
    trainer.save(tmp_path / "state.npz")
    assert (Trainer(tmp_path, tmp_path / "state.npz").gradients(x)["first"] == later).all()
    assert (trainer.predict(x)[0] == trainer.state["first"] + trainer.state["second"]).all()


def test_a_loss_may_have_parameters_and_a_model_may_set_its_own(tmp_path):
    class Renormalised(nn.Linear):
        def forward(self, x):
            self.weight.data = F.normalize(self.weight.data)
            return super().forward(x).view(2, 3)

    model, loss, x = (
        Renormalised(4, 3),
        nn.Sequential(nn.Flatten(0), nn.Linear(6, 1)),
        torch.ones(2, 4),
    )
    both = nn.ModuleList([model, loss])
    optimizer, weight = torch.optim.SGD(both.parameters(), 0.1), model.weight.detach().clone()
    report = export_summed(model, x, tmp_path, loss=loss, optimizer=optimizer)
    assert "fixes the size 'batch'" in str(report)
    assert torch.equal(model.weight, weight)
    trainer = Trainer(tmp_path)
    for _ in range(2):
        trainer.step(x), gradients_of(both, loss(model(x))), optimizer.step()
    np.testing.assert_allclose(trainer.state["weight"], model.weight.detach(), atol=1e-6)
    np.testing.assert_allclose(trainer.state["loss/1.weight"], loss[1].weight.detach(), atol=1e-6)


def test_a_model_that_changes_between_traces_is_refused(tmp_path):
    activations = itertools.cycle([torch.sin, torch.cos])
    with pytest.raises(L2NormError, match="from one call to the next"):
        export_summed(
            nn.Linear(4, 3),
            torch.ones(5, 4),
            tmp_path,
            loss=lambda y: next(activations)(y / norm(y)).sum(),
        )


def test_a_parameter_that_is_held_outside_its_module_is_refused(tmp_path):
    weight = (model := nn.Linear(4, 3)).weight
    with pytest.raises(L2NormError, match="'weight' is read through a reference"):
        export_summed(
            model, torch.ones(5, 4), tmp_path, loss=lambda y: y.sum() + weight.square().sum()
        )


def test_a_wrong_translation_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(decompositions, "_LABEL_LOSSES", [])
    with pytest.raises(L2NormError, match="'gradient/weight' is not PyTorch's"):
        export_summed(
            nn.Linear(4, 3),
            torch.randn(5, 4),
            tmp_path,
            loss=F.cross_entropy,
            targets=torch.ones(5).long(),
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": lambda y: torch.linalg.svdvals(y).sum()}, "aten._linalg_svd"),
        ({"loss": lambda y: y.sum() if y.sum() > 0 else y.mean()}, "data-dependent"),
        ({"loss": lambda y: checkpoint(torch.sum, y, use_reentrant=False)}, "checkpointing"),
        ({"loss": lambda y: y.sum() * next(CALLS)}, "keep counters and averages in buffers"),
        ({"loss": lambda y: y}, "one number"),
        ({"loss": lambda y: y.detach().sum()}, "none of the optimizer's parameters"),
        ({"optimizer": torch.optim.RMSprop([nn.Parameter(torch.ones(1))])}, "RMSprop"),
        ({"optimizer": torch.optim.SGD([nn.Parameter(torch.ones(1))])}, "not the model's"),
        ({"dynamic_axes": {"x": {0: "batch"}}}, "'x'"),
        ({"targets": [3]}, "must be a tensor"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(options, message, tmp_path):
    (tmp_path / "step_model.onnx").write_text("earlier")
    with pytest.raises(L2NormError, match=message):
        export_summed(nn.Linear(4, 3), torch.randn(5, 4), tmp_path, **options)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_the_training_api_says_that_it_needs_another_environment():
    with pytest.raises(L2NormError, match="'train' extra"):
        import l2norm.training.artifacts  # noqa: F401


def test_buffers_that_trade_places_are_not_written_over_each_other(tmp_path):
    class Swapping(nn.Linear):
        def forward(self, x):
            self.a, self.b = self.b, self.a
            return super().forward(x) * self.a

    model = Swapping(2, 2)
    model.register_buffer("a", torch.ones(2)), model.register_buffer("b", torch.zeros(2))
    export_summed(model, torch.ones(3, 2), tmp_path)
    trainer = Trainer(tmp_path)
    trainer.step(np.ones((3, 2)))
    assert (trainer.state["a"].tolist(), trainer.state["b"].tolist()) == ([0, 0], [1, 1])
