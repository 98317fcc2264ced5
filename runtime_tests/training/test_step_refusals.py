"""What a graph cannot hold is found, and the model is left as it was."""

import io
import itertools
import random
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from l2norm import L2NormError
from l2norm.training import Trainer
from runtime_tests.training.models import assert_pytorchs_gradients, gradients_of
from runtime_tests.training.routes import export_summed

X = torch.linspace(-1, 2, 20).view(5, 4)
CALLS = 0


class Acting(nn.Linear):
    """A layer, then `act(self, y)`."""

    total = 0

    def __init__(self, act, **attributes):
        super().__init__(4, 3)
        self.act = act
        vars(self).update(attributes)

    def forward(self, x):
        return self.act(self, super().forward(x))


def from_the_fifth(count, y):
    return y * (2 if count >= 5 else 1)


def in_an_attribute(self, y):
    self.calls += 1
    return from_the_fifth(self.calls, y)


def in_a_record(self, y):
    self.options["schedule"].calls += 1
    return from_the_fifth(self.options["schedule"].calls, y)


def in_the_class(self, y):
    Acting.total += 1
    return from_the_fifth(Acting.total, y)


def in_a_global(self, y):
    global CALLS
    CALLS += 1
    return from_the_fifth(CALLS, y)


def in_a_closure():
    count = 0

    def act(self, y):
        nonlocal count
        count += 1
        return from_the_fifth(count, y)

    return act


def in_a_list(self, y):
    self.seen.append(None)
    return from_the_fifth(len(self.seen), y)


def in_an_array(self, y):
    self.calls += 1
    return y * (1 + (self.calls >= 5).sum())


def initialised_once(self, y):
    if self.offset is None:
        self.offset = y.detach().mean(0)
    return (y - self.offset).square()


def remembering(self, y):
    earlier, self.last = self.last, y.detach().mean()
    return y * (1 + (self.last - (self.last if earlier is None else earlier)).abs())


@pytest.mark.parametrize(
    ("act", "attributes", "culprit"),
    [
        (in_an_attribute, {"calls": 0}, "model.calls"),
        (in_a_record, {"options": {"schedule": SimpleNamespace(calls=0)}}, "['schedule'].calls"),
        (in_the_class, {}, "Acting.total"),
        (in_a_global, {}, "CALLS"),
        (in_a_closure(), {}, "'count'"),
        (in_a_list, {"seen": []}, "model.seen"),
        (in_an_array, {"calls": torch.zeros(1)}, "model.calls"),
        (in_an_array, {"calls": np.zeros(1)}, "model.calls"),
        (lambda self, y: from_the_fifth(next(self.n), y), {"n": itertools.count()}, "model.n"),
        (lambda self, y: y * (random.random() > 1e-9), {}, "`random`"),
        (
            lambda self, y: y * int(self.n.random() > 1e-9),
            {"n": np.random.default_rng()},
            "model.n",
        ),
        (initialised_once, {"offset": None}, "model.offset"),
        (remembering, {"last": None}, "model.last"),
    ],
)
def test_python_state_is_named_and_left_as_it_was(act, attributes, culprit, tmp_path):
    model = Acting(act, **attributes)

    def state():
        kept = [vars(model)[name] for name in attributes if name != "n"]
        return repr([kept, Acting.total, CALLS, random.getstate(), model.weight, model.weight.grad])

    before = state()
    with pytest.raises(L2NormError, match=f"{re.escape(culprit)}.* from one call to the next"):
        export_summed(model, X, tmp_path)
    assert state() == before


def test_caches_and_hooks_that_a_trace_can_follow_keep_working(tmp_path):
    def cached(self, y):
        if self.table is None:
            self.table = torch.arange(3.0) * self.frequency
        return y * self.table

    model, kept = Acting(cached, table=None), {}
    model.register_buffer("frequency", torch.tensor(2.0))
    model.register_forward_pre_hook(lambda _, x: x[0].sin())
    model.register_forward_hook(lambda _, x, y: kept.update(features=y))
    model.bias.register_hook(lambda gradient: gradient.clamp(max=1))

    def loss(y):
        return y.sum() + kept["features"].square().mean()

    with nn.modules.module.register_module_forward_hook(lambda _, x, y: 2 * y):
        export_summed(model, X, tmp_path, loss=loss)
        assert (model.table, kept) == (None, {})
        expected = gradients_of(model, loss(model(X)))
    for name, gradient in Trainer(tmp_path).gradients(X).items():
        np.testing.assert_allclose(gradient, expected[name], rtol=1e-5)


def test_hooks_that_the_graph_would_drop(tmp_path):
    model = nn.Linear(4, 3)
    accumulator = torch.autograd.graph.get_gradient_edge(model.bias).node
    optimizer = torch.optim.SGD(model.parameters())
    hooks = {
        "has step hooks": lambda: optimizer.register_step_pre_hook(print),
        "'bias' has a hook": lambda: model.bias.register_post_accumulate_grad_hook(print),
        "step hooks": lambda: register_optimizer_step_post_hook(print),
        "'gradient/bias' is not.* hook": lambda: accumulator.register_prehook(lambda g: (-g[0],)),
    }
    for message, register in hooks.items():
        with register(), pytest.raises(L2NormError, match=message):
            export_summed(model, X, tmp_path, optimizer=optimizer)


def test_parameters_may_share_a_tensor_but_not_its_memory(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = nn.Parameter(model[0].weight.t())
    with pytest.raises(L2NormError, match=r"'0\.weight' and '2\.weight' share their memory"):
        export_summed(model, X, tmp_path)

    model[2].weight = model[0].weight
    model[0].bias, model[2].bias = map(nn.Parameter, torch.randn(4, 2).unbind(1))
    export_summed(model, X, tmp_path, loss=torch.mean)
    assert_pytorchs_gradients(Trainer(tmp_path), (X,), model, model(X).mean())


def test_a_cumulative_average_is_refused_by_name(tmp_path):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3, momentum=None))
    with pytest.raises(L2NormError, match=r"'model\.1' has momentum=None"):
        export_summed(model, X, tmp_path)


def test_a_scheduler_is_named_and_its_rate_of_zero_refused(tmp_path):
    optimizer = torch.optim.SGD((model := nn.Linear(4, 3)).parameters(), 0.5)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    with pytest.raises(L2NormError, match="LambdaLR has set the learning rate of group 0 to 0,"):
        export_summed(model, X, tmp_path, optimizer=optimizer)
    optimizer.step(), scheduler.step()
    report = str(export_summed(model, X, tmp_path, optimizer=optimizer))
    assert "LambdaLR is not exported. The learning rates stay at 0.05" in report


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: y.sum() if y.sum() > 0 else y.mean(),
        lambda y: y.sum() * y.detach().numpy().max(),
        lambda y: y.view(7).sum(),
        lambda y: torch.linalg.svdvals(y).sum(),
        lambda y: F.grid_sample(y[None, None], X[None, None, :, :2], align_corners=False).sum(),
    ],
    ids=["branch on data", "NumPy", "wrong in PyTorch", "no ONNX form", "none for the gradient"],
)
def test_a_failure_gives_the_users_line(loss, tmp_path):
    place = f"at {__file__}:{loss.__code__.co_firstlineno}: "
    with pytest.raises(L2NormError, match=re.escape(place)):
        export_summed(nn.Linear(4, 3), X, tmp_path, loss=loss)


def test_only_a_terminal_sees_the_stages(tmp_path, monkeypatch, capfd):
    export_summed(nn.Linear(4, 3), X, tmp_path, loss=lambda y: F.multi_margin_loss(y, y.argmin(1)))
    assert capfd.readouterr() == ("", "")

    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    export_summed(nn.Linear(4, 3), X, tmp_path)
    assert re.search("Tracing the step.*Translating.*Comparing", terminal.getvalue(), re.DOTALL)


class Merging(nn.Linear):
    """Adds its adapter to its weight for evaluation, as LoRA layers may."""

    def __init__(self, start):
        super().__init__(4, 3)
        self.adapter = nn.Parameter(torch.full((3, 4), start))

    def train(self, mode=True):
        self.weight.data += (self.training - mode) * self.adapter.data
        return super().train(mode)

    def forward(self, x):
        return F.linear(x, self.weight + self.adapter if self.training else self.weight)


class Caching(nn.Linear):
    def train(self, mode=True):
        self.unit = None if mode else F.normalize(self.weight.detach())
        return super().train(mode)

    def forward(self, x):
        return F.linear(x, F.normalize(self.weight) if self.training else self.unit)


@pytest.mark.parametrize(
    "make", [lambda: Merging(0.0), lambda: Merging(1.0), lambda: Caching(4, 3)]
)
def test_an_eval_that_computes_from_the_weights(make, tmp_path):
    before = (model := make())(X)
    with pytest.raises(L2NormError, match="merges or caches"):
        export_summed(model, X, tmp_path)
    assert torch.equal(model(X), before)


def test_a_squeezed_batch_of_one_is_rejected_where_dropout_hides_pytorch(tmp_path):
    model = nn.Sequential(nn.Dropout(0.5), Acting(lambda _, y: y.squeeze().softmax(0).square()))
    export_summed(model, X, tmp_path)
    with pytest.raises(L2NormError, match="squeeze"):
        Trainer(tmp_path).gradients(X[:1])
