import os
import re
import shutil

import numpy as np
import pytest

from l2norm import native, spec
from l2norm.native import cuda
from runtime_tests import builds

needs_the_kernels = pytest.mark.skipif(not cuda.is_built(), reason="built without nvcc")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on PATH")
def test_an_installation_with_nvcc_has_the_kernels():
    """Otherwise the tests that need them would skip."""
    assert cuda.is_built()


@needs_the_kernels
def test_the_library_exports_only_its_abi():
    library = native.require_library("l2norm_cuda")
    exported = builds.run(
        "nm", "--dynamic", "--defined-only", "--format=just-symbols", library
    ).split()
    assert len(exported) == 6
    assert all(name.startswith("l2norm_cuda_") for name in exported)
    assert "libcuda" not in builds.run("ldd", library)


@needs_the_kernels
def test_a_launch_without_a_gpu_is_an_error_and_no_crash():
    if cuda.devices():
        pytest.skip("this machine has a GPU")
    library = cuda.load(native.require_library("l2norm_cuda"))
    x = np.ones((2, 4), np.float32)
    problem = native.describe("float32", x.shape, spec.Attributes())
    error = library.l2norm_cuda_forward(problem, x.ctypes.data, None, x.ctypes.data, None, None)
    assert b"CUDA" in error
    assert library.l2norm_cuda_check_device() == error
    assert "no NVIDIA GPU" in cuda.why_unavailable()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on PATH")
def test_the_default_build_has_machine_code_for_blackwell_if_nvcc_knows_it(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDAARCHS", raising=False)
    builds.run(*builds.configure_command(builds.ROOT, tmp_path, L2NORM_CPU="OFF", L2NORM_CUDA="ON"))
    known = set(builds.run("nvcc", "--list-gpu-code").split())
    wanted = known & {"sm_75", "sm_80", "sm_87", "sm_90", "sm_100", "sm_120"}
    assert set(re.findall(r"sm_\d+", (tmp_path / "build.ninja").read_text())) == wanted


def configure_with_broken_nvcc(folder, choice):
    options = {"L2NORM_CUDA": choice, "L2NORM_ONNXRUNTIME": "OFF", "TENSORRT_INCLUDE_DIR": ""}
    command = builds.configure_command(builds.ROOT, folder, **options)
    return builds.run(*command, env=os.environ | {"CUDACXX": shutil.which("false")})


def test_a_broken_nvcc_leaves_the_kernels_out(tmp_path):
    assert "Leaving out the CUDA kernels" in configure_with_broken_nvcc(tmp_path, "AUTO")


def test_a_broken_nvcc_is_an_error_if_the_kernels_were_asked_for(tmp_path):
    with pytest.raises(AssertionError, match="cannot build its CUDA kernels"):
        configure_with_broken_nvcc(tmp_path, "ON")
