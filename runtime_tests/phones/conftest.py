import sys

import pytest

import l2norm
from runtime_tests import builds
from runtime_tests.stored.test_stored_model import FUSED


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """The stored model as an .ort file that keeps our nodes, and has no function for them."""
    folder = tmp_path_factory.mktemp("converted")
    options = ["--optimization_style", "Fixed", "--target_platform", "arm", "--output_dir", folder]
    options += ["--custom_op_library", l2norm.ort.library_path()]
    builds.run(
        sys.executable, "-m", "onnxruntime.tools.convert_onnx_models_to_ort", FUSED, *options
    )
    return folder / "fused.ort"
