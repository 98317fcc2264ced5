"""A file with a node for all pairs comes through other tools as well as the stock file does."""

import numpy as np
import pytest
from onnx import numpy_helper

import l2norm
from runtime_tests.graph.support import parse, run
from runtime_tests.graph.test_tools import output
from runtime_tests.graph.tools import PIPELINES, through

NORMS = "n = ReduceL2<axes=[-1]>(x) m = ReduceL2<axes=[-1]>(z)"
UNITS = f"{NORMS} u = Div(x, n) v = Div(z, m)"
FORMS = {
    "product": f"z = Sin(x) {UNITS} r = Transpose(v) y = MatMul(u, r)",
    "einsum": f'z = Sin(x) {UNITS} y = Einsum<equation="nd,md->nm">(u, v)',
    "quotient": f"z = Sin(x) {NORMS} r = Transpose(z) o = MatMul(x, r) t = Transpose(m) "
    "d = Mul(n, t) y = Div(o, d)",
    "int8 table": f"z = Cast<to=1>(table) {UNITS} c = Unsqueeze(u, second) p = Mul(c, v) "
    "y = ReduceSum<keepdims=0>(p, last)",
}
DROP_THE_FUNCTION = ("optimised with the library", "version converter", "ort with the library")


# onnxconverter-common breaks a stock file that has a Cast.
@pytest.mark.parametrize(
    ("pipeline", "form"),
    [(p, form) for p in PIPELINES for form in FORMS if not ("common" in p and "table" in form)],
)
def test_pipeline(pipeline, form, tmp_path):
    rng, stock = np.random.default_rng(0), parse(FORMS[form], "float[b, 16] x", "float[b, m] y")
    if "table" in form:
        table = rng.integers(-30, 30, (400, 16), np.int8)
        stock.graph.initializer.append(numpy_helper.from_array(table, "table"))
    for node in stock.graph.node:
        node.name = f"{node.op_type}_{node.output[0]}"
    feeds = {"x": rng.standard_normal((64, 16), np.float32)}
    (exact,) = run(stock, feeds)

    def error(path, kernel=False):
        return np.sqrt(np.mean((output(path, feeds, kernel) - exact) ** 2))

    limit = max(1.5 * error(through(pipeline, stock, feeds, tmp_path / "stock")), 2**-23)
    path = through(pipeline, l2norm.fuse(stock)[0], feeds, tmp_path / "fused")
    assert error(path, kernel=True) <= limit
    if pipeline == "float16, float32 ends":
        # The file's rows and scores are float16. The runtime rounds them only for a function.
        limit = 2**-11 * np.sqrt(np.mean(exact**2))
    assert pipeline in DROP_THE_FUNCTION or error(path) <= limit
