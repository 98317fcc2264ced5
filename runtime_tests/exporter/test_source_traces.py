"""An exported file names modules, and nothing else of the user's source."""

from pathlib import Path

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import l2norm


class Head(nn.Module):
    def forward(self, x):
        return F.normalize(x)  # a trade secret


class Branching(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x.exp(), lambda x: x.sin(), (x,))  # trade secret


def network():
    return nn.Sequential(nn.Linear(4, 4), Head()).eval()


def assert_no_traces(folder):
    files = list(folder.iterdir())
    assert files
    for file in files:
        for trace in ("trade secret", ".py", "F.normalize", Path(torch.__file__).parent, folder):
            assert str(trace).encode() not in file.read_bytes(), (file.name, trace)


@pytest.mark.parametrize("options", [{"verbose": True, "optimize": False}, {"trainable": True}])
def test_module_paths_stay(path, dynamo, options):
    report = l2norm.export(network(), (torch.ones(2, 4),), path, dynamo=dynamo, **options)
    assert_no_traces(path.parent)
    assert [site.module for site in report.sites] == ["1"]
    assert [site.module for site in l2norm.fuse(onnx.load(path))[1].existing] == ["1"]


def test_bodies(path):
    l2norm.export(Branching().eval(), (torch.ones(2, 4),), path)
    assert_no_traces(path.parent)


def test_functions(path):
    options = {"dynamo": False, "verbose": True, "export_modules_as_functions": {nn.Linear}}
    l2norm.export(network(), (torch.ones(2, 4),), path, **options)
    assert "Linear" in [function.name for function in onnx.load(path).functions]
    assert_no_traces(path.parent)


def test_step_graphs_and_their_checkpoints(tmp_path):
    model, x = network(), torch.ones(2, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    l2norm.training.export_step(model, x, tmp_path, loss=torch.sum, optimizer=optimizer)
    assert_no_traces(tmp_path)
