"""PyTorch has deprecated its TorchScript exporter. Only `dynamo=False` may depend on it."""

import sys

from runtime_tests import builds

PROGRAM = """
import sys, torch, torch.onnx

for name in ("symbolic_helper", "utils", "register_custom_op_symbolic"):
    delattr(torch.onnx, name)
    sys.modules[f"torch.onnx.{name}"] = None
sys.modules["torch.onnx._internal.torchscript_exporter"] = None

import l2norm
import l2norm.training.step

model = torch.nn.Sequential(torch.nn.Linear(2, 2), l2norm.torch.L2Normalization()).eval()
print(len(l2norm.export(model, (torch.ones(2, 2),), sys.argv[1], trainable=True).sites))
try:
    l2norm.export(model, (torch.ones(2, 2),), sys.argv[1], dynamo=False)
except ImportError:
    print("unavailable")
"""


def test_the_default_exporter_works_without_it(path):
    assert builds.run(sys.executable, "-c", PROGRAM, path).split()[-2:] == ["1", "unavailable"]
