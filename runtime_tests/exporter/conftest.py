import copy
import functools

import pytest
from torch.onnx._internal.exporter._registration import ONNXRegistry


@pytest.fixture(autouse=True, scope="package")
def translations_built_once():
    """PyTorch parses all its translations anew for each export, which is most of a small one."""
    build = functools.cache(ONNXRegistry.from_torchlib)

    def fresh(*arguments, **options):
        registry = copy.copy(build(*arguments, **options))
        registry.functions = {target: list(found) for target, found in registry.functions.items()}
        return registry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(fresh))
        yield


@pytest.fixture(params=[True, False], ids=["dynamo", "torchscript"])
def dynamo(request):
    return request.param


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"
