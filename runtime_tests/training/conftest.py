from pathlib import Path

import onnxruntime
import pytest

from runtime_tests import builds
from runtime_tests.training.c_program import Program, build_example


@pytest.fixture(scope="session")
def headers(tmp_path_factory):
    return builds.onnx_runtime_headers(tmp_path_factory.mktemp("headers"))


@pytest.fixture(scope="session")
def program(headers, tmp_path_factory):
    [library] = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    flags = "-g -fsanitize=address,undefined -fno-sanitize-recover=all"
    return Program(build_example(tmp_path_factory.mktemp("c"), headers, library, flags))
