"""All pairs of rows train with a matrix product, on both routes."""

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import l2norm
from l2norm import spec
from runtime_tests.training import models
from runtime_tests.training.test_twins import step_graph, training_api

WIDTH, CLASSES = 13, 7
ROUTES = [step_graph, pytest.param(training_api, marks=pytest.mark.training_api)]


def by_hand(x):
    return x / (x.pow(2).sum(-1, keepdim=True) + 1e-6).sqrt()


def expanded(z, prototypes):
    shape = (z.shape[0], *prototypes.shape)
    a, b = (F.normalize(x.expand(shape), dim=2) for x in (z.unsqueeze(1), prototypes))
    return torch.sum(a * b, dim=2)


FORMS = {
    "prototypes": lambda z, w: F.cosine_similarity(z[:, None], w[None], -1),
    "within the batch": lambda z, w: F.cosine_similarity(z[:, None], z[None], -1) @ (z @ w.T),
    "normalised first": lambda z, w: (F.normalize(z)[:, None] * F.normalize(w)).sum(-1),
    "by hand": lambda z, w: (by_hand(z)[:, None] * by_hand(w)[None]).sum(2, keepdim=True)[..., 0],
    "expanded": expanded,
    "repeated": lambda z, w: F.cosine_similarity(z[:, None].repeat(1, CLASSES, 1), w[None], dim=2),
}


class Head(nn.Module):
    def __init__(self, compare):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.compare = nn.Linear(4, WIDTH), compare
        self.prototypes = nn.Parameter(torch.randn(CLASSES, WIDTH))

    def forward(self, x):
        return self.compare(self.embed(x), self.prototypes)


def batch(size):
    return torch.randn(size, 4), torch.randint(CLASSES, (size,))


def trained(route, model, folder):
    """The training graph, once its gradients are PyTorch's at other batch sizes."""
    (folder := folder / "export").mkdir()
    open_trainer, graph = route(model, *batch(5), folder)
    for x, labels in map(batch, (9, 1)):
        model.zero_grad()
        loss = F.cross_entropy(model(x), labels)
        models.assert_pytorchs_gradients(open_trainer(), (x, labels), model, loss)
    return graph


def tensor_sizes(graph, size):
    """Of every tensor in the graph, on a batch of this size."""

    proto = onnx.load(graph)
    del proto.graph.output[:]
    names = [name for node in proto.graph.node for name in node.output if name]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = l2norm.ort.session(proto.SerializeToString(), options)
    types = {"tensor(float)": "f4", "tensor(double)": "f8", "tensor(int64)": "i8"}
    feeds = {
        value.name: torch.ones([n if isinstance(n, int) else size for n in value.shape])
        .numpy()
        .astype(types.get(value.type, bool))
        for value in session.get_inputs()
    }
    return [array.size for array in session.run(None, feeds)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("route", ROUTES)
def test_no_tensor_holds_every_pair_of_rows(route, form, tmp_path):
    graph = trained(route, Head(FORMS[form]), tmp_path)
    assert models.operators_in(graph)[spec.GRADIENT] >= 1
    assert max(tensor_sizes(graph, 20)) < 20 * CLASSES * WIDTH


def changed(z, w):
    product = F.normalize(z)[:, None] * F.normalize(w)
    return product.mul_(3).sum(-1)


def hooked(z, w):
    product = F.normalize(z)[:, None] * F.normalize(w)
    if product.requires_grad:
        product.register_hook(lambda gradient: -gradient)
    return product.sum(-1)


def frozen(z, w):
    a, b = F.normalize(z)[:, None], F.normalize(w)
    with torch.no_grad():
        product = a * b
    return product.sum(-1) + z @ w.T


def repeated_along_the_row(z, w):
    return F.cosine_similarity(z[:, None, :1].expand(-1, 1, WIDTH), w[None], -1) + z @ w.T


@pytest.mark.parametrize("compare", [changed, hooked, frozen, repeated_along_the_row])
def test_a_near_miss_keeps_pytorchs_gradients(compare, tmp_path):
    trained(step_graph, Head(compare), tmp_path)
