"""The static library, and a build that leaves kernels out. Both share one quick build."""

import ctypes
import json
import os
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from filelock import FileLock

import l2norm
from l2norm import native, spec
from runtime_tests import builds
from runtime_tests.native.cosine_abi import describe_cosine
from runtime_tests.packaging.test_installed_package import SERVED
from runtime_tests.phones import building
from runtime_tests.stored.test_stored_model import EXPECTED, FUSED, X


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    # Each worker of pytest-xdist has its base folder inside that of the run.
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "smallest"
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "apps").exists():
            builds.cmake_build(builds.ROOT, folder, CMAKE_INSTALL_LIBDIR="lib", **building.SMALLEST)
            building.install(folder)
            [runtime] = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
            building.build_apps(folder, runtime)
    return folder


def session_with(library, model, profile=None):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    options.register_custom_ops_library(str(library))
    return onnxruntime.InferenceSession(model, options)


def fused(text):
    header = '<ir_version: 8, opset_import: ["": 17]>'
    return l2norm.fuse(onnx.parser.parse_model(header + text))[0].SerializeToString()


def test_a_c_program_serves_a_fused_model_with_no_library_of_ours_to_load(build, converted):
    program = build / "apps/examples/run_fused_model_static"
    assert "l2norm" not in "".join(
        line for line in builds.run("readelf", "-d", program).splitlines() if "NEEDED" in line
    )
    assert builds.run(program, FUSED) == SERVED
    assert builds.run(program, converted) == SERVED


def test_an_app_registers_by_name_beside_another_library_and_closes_at_exit(build, converted):
    command = build / "apps/by_name", converted, "RegisterCustomOps"
    # Freed memory is overwritten, so that reading it crashes.
    printed = builds.run(*command, "l2norm_ort_register", env={"MALLOC_PERTURB_": "165"})
    assert printed == "the other library\nclosed\n"
    with pytest.raises(AssertionError, match="L2Normalization"):
        builds.run(*command)


def test_the_archive_defines_no_name_that_another_library_could(build):
    assert building.foreign_symbols(build / "prefix" / building.ARCHIVE) == []


def test_a_node_runs_in_its_own_type_whichever_operator_gets_it(build, converted):
    session = session_with(build / "apps/libminimal_runtime.so", converted)
    np.testing.assert_allclose(session.run(None, {"x": X}), EXPECTED, rtol=3e-7)


def test_what_is_left_out_is_not_compiled(build):
    names = builds.run("nm", "--demangle", build / "prefix" / building.ARCHIVE)
    assert "Pass<float, false" in names
    for left_out in ("Pass<float, true", "Pass<double", "float16_t", "CosineKernel", "DotTiles"):
        assert left_out not in names


def test_a_left_out_operator_runs_as_its_function(build, tmp_path):
    model = fused("""cosine (float[n, 2] a, float[n, 2] b) => (float[n] c) <int64[1] last = {-1}> {
        a_norm = ReduceL2<axes = [-1]>(a) b_norm = ReduceL2<axes = [-1]>(b)
        a_unit = Div(a, a_norm) b_unit = Div(b, b_norm) products = Mul(a_unit, b_unit)
        c = ReduceSum<keepdims = 0>(products, last) }""")
    assert [node.op_type for node in onnx.load_from_string(model).graph.node] == [spec.COSINE]
    session = session_with(build / "prefix/lib/libl2norm_ort.so", model, tmp_path / "profile")
    [c] = session.run(None, {"a": np.float32([[3, 4]]), "b": np.float32([[4, 3]])})
    np.testing.assert_allclose(c, [24 / 25], rtol=1e-6)
    events = json.loads(Path(session.end_profiling()).read_text())
    ran = {event["args"].get("op_name") for event in events}
    assert "Div" in ran
    assert spec.COSINE not in ran


def head(type_name):
    return fused(f"""head ({type_name}[n, 2] x) => ({type_name}[n, 2] y) {{
        norm = ReduceL2<axes = [-1]>(x) y = Div(x, norm) }}""")


def test_a_left_out_type_is_refused_when_the_session_opens(build):
    with pytest.raises(Exception, match=r"L2Normalization node .* built without .*L2NORM_TYPES"):
        session_with(build / "prefix/lib/libl2norm_ort.so", head("double"))


def test_the_float32_kernel_serves_a_float16_model(build):
    session = session_with(build / "prefix/lib/libl2norm_ort.so", head("float16"))
    [y] = session.run(None, {"x": np.float16([[3e4, 4e4]])})
    np.testing.assert_array_equal(y, np.float16([[0.6, 0.8]]))


def test_the_c_abi_names_the_option_that_left_a_kernel_out(build):
    library = ctypes.CDLL(str(build / "prefix/lib/libl2norm.so"))
    out = np.full(4, 7, np.float64)
    x, y = (ctypes.c_void_p(array.ctypes.data) for array in (X, out))

    def error(name, problem, *tensors):
        function = getattr(library, f"l2norm_cpu_{name}")
        function.restype = ctypes.c_char_p
        return function(ctypes.byref(problem), *tensors, None).decode()

    single, half = (native.describe(t, X.shape, spec.Attributes()) for t in ("float32", "float16"))
    cosine = describe_cosine("float32", X.shape, X.shape, spec.Attributes())
    assert "L2NORM_TYPES" in error("forward", half, x, None, y)
    assert "L2NORM_GRADIENT=OFF" in error("backward", single, x, x, None, y, None)
    assert "L2NORM_COSINE=OFF" in error("cosine_similarity", cosine, x, x, y)
    assert (out == 7).all()


@pytest.mark.parametrize("types", ["", "float", "float32,float16", "float32;int8"])
def test_a_wrong_list_of_types_is_refused(types, tmp_path):
    with pytest.raises(AssertionError, match="must list one or more of"):
        builds.run(*builds.configure_command(builds.ROOT, tmp_path, L2NORM_TYPES=types))
