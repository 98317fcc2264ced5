"""Whole-model matters: bodies, functions, opsets, metadata, limits and files from other tools."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import l2norm
from l2norm import L2NormError, graph, spec
from l2norm.graph import checks
from runtime_tests.graph.support import (
    NORM,
    assert_same,
    fuse_checked,
    make_feeds,
    op_types,
    parse,
    run,
)

CHAIN = f"{NORM} d = Max(n, eps) y = Div(x, d)"
HEADER = '<domain: "local", opset_import: ["": 17, "local": 1]>'
NORMALISE = f"""{HEADER} Normalise <floor> (v) => (w) {{
    e = Constant<value_float: float = @floor>() m = ReduceL2<axes=[-1]>(v)
    c = Max(m, e) w = Div(v, c) }}"""
NEWEST_OPSET = 23  # that every supported ONNX Runtime release in the main test environment runs

BODIES = {
    "if": f"""t = ReduceSum<keepdims=0>(x) c = Greater(t, zero) {NORM} y = If(c) <
        then_branch = a () => (float[b, 3, 4] u) {{ d = Max(n, eps) u = Div(x, d) }},
        else_branch = b () => (float[b, 3, 4] v) {{ e = Add(n, eps) v = Div(x, e) }}>""",
    "loop": """k = Constant<value_int=3>() y = Loop(k, "", x) <
        body = a (int64 i, bool go, float[b, 3, 4] v) => (bool on, float[b, 3, 4] w) {
            on = Identity(go) m = ReduceL2<axes=[-1]>(v) d = Add(m, eps) u = Div(v, d)
            o = ReduceL2<axes=[1]>(u) e = Add(o, eps) w = Div(u, e) }>""",
    "scan": """y = Scan(x) <num_scan_inputs=1, body = a (float[3, 4] v) => (float[3, 4] w) {
            u = LpNormalization(v) m = ReduceL2<axes=[0]>(u) d = Add(m, eps) w = Div(u, d) }>""",
}


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("name", BODIES)
def test_control_flow(name, opset):
    fused, report = fuse_checked(parse(BODIES[name], opset=opset))
    assert len(report.sites) == 2
    left = [node.op_type for node in ir.from_proto(fused).graph.all_nodes()]
    assert "ReduceL2" not in left


def test_function_is_fused_in_place():
    calls = "u = local.Normalise<floor=0.25>(x) y = local.Normalise<floor=0.25>(u)"
    model = parse(calls, functions=NORMALISE)
    fused, report = fuse_checked(model)
    assert [site.attributes.min_norm for site in report.sites] == [0.25]
    assert op_types(fused.graph) == ["Normalise"] * 2
    feeds = make_feeds(model)
    assert_same(ReferenceEvaluator(fused).run(None, feeds), run(model, feeds))


def test_function_whose_calls_differ_is_inlined():
    calls = "u = local.Normalise<floor=0.25>(x) y = local.Normalise<floor=2.0>(u)"
    _, report = fuse_checked(parse(calls, functions=NORMALISE))
    assert [site.attributes.min_norm for site in report.sites] == [0.25, 2]
    assert "Normalise" in report.notes[0]


@pytest.mark.parametrize("floor", ["0.25", "2.0"])
def test_function_that_imports_an_older_opset(floor):
    calls = f"u = local.Normalise<floor=0.25>(x) y = local.Normalise<floor={floor}>(u)"
    model = parse(calls, functions=NORMALISE.replace('"": 17', '"": 14'))
    onnx.checker.check_model(model, full_check=True)
    assert fuse_checked(model)[1].sites


def test_function_that_takes_a_body_from_its_call():
    functions = f"""{HEADER} Pick <body> (c) => (w) {{
        w = If<then_branch: graph = @body, else_branch: graph = @body>(c) }}"""
    body = """c = Constant<value = bool {1}>()
        z = local.Pick<body = shift () => (float a) { a = Constant<value_float = 2.0>() }>(c)
        w = Add(x, z) y = LpNormalization(w)"""
    model = parse(body, functions=functions)
    fused, report = l2norm.fuse(model)
    assert len(report.sites) == 1
    feeds = make_feeds(model)
    assert_same(run(fused, feeds, kernel=True), run(model, feeds))


def test_fused_scale_is_not_reshaped_at_run_time():
    fused, _ = fuse_checked(parse(f"{NORM} u = Div(x, n) y = Mul(u, g4)"))
    assert "Shape" not in op_types(fused.functions[0])


def test_constant_scale_in_a_function_serves_calls_of_any_rank():
    functions = f"""{HEADER} Twice (v) => (w) {{
        c = Constant<value_float=2.0>() u = LpNormalization(v) w = Mul(u, c) }}"""
    calls = "f = Flatten(x) z = local.Twice(f) y = local.Twice(x)"
    model = parse(calls, y="float[b, 3, 4] y, float[b, 12] z", functions=functions)
    assert len(fuse_checked(model)[1].sites) == 1


def test_two_calls_do_not_give_the_same_tensor():
    functions = f"{HEADER} Noise (v) => (w) {{ w = RandomUniformLike(v) }}"
    body = "a = local.Noise(x) b = local.Noise(x) n = ReduceL2<axes=[-1]>(a) y = Div(b, n)"
    assert not l2norm.fuse(parse(body, functions=functions))[1].sites


def test_chain_that_is_spread_over_functions():
    functions = f"""{HEADER} Norm (v) => (w) {{ w = ReduceL2<axes=[-1]>(v) }}
        {HEADER} Over (a, b) => (c) {{ c = Div(a, b) }}"""
    calls = "n = local.Norm(x) d = Add(n, eps) u = local.Over(x, d) y = local.Over(u, d)"
    _, report = fuse_checked(parse(calls, functions=functions))
    assert [site.attributes.norm_epsilon for site in report.sites] == [0.25]


@pytest.mark.parametrize("opset", [9, *range(11, onnx.defs.onnx_opset_version() + 1)])
def test_opset_is_kept_or_raised_to_15(opset):
    norm = NORM if opset < 18 else "n = ReduceL2(x, last)"
    model = parse(f"{norm} d = Max(n, eps) u = Div(x, d) y = Softmax<axis=1>(u)", opset=opset)
    fused, report = fuse_checked(model) if opset <= NEWEST_OPSET else l2norm.fuse(model)
    onnx.checker.check_model(fused, full_check=True)
    assert len(report.sites) == 1
    assert fused.opset_import[0].version == fused.functions[0].opset_import[0].version
    assert fused.opset_import[0].version == max(opset, 15)
    assert bool(report.notes) == (opset < 15)


def test_ir_3_weights_do_not_become_overridable():
    model = parse(f"{NORM} d = Max(n, eps) u = Div(x, d) y = Add(u, g4)", opset=8, ir_version=3)
    feeds = make_feeds(model)
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )
    fused, _ = fuse_checked(model, feeds)
    assert [value.name for value in fused.graph.input] == ["x"]


@pytest.mark.parametrize("opset", [11, 17])
def test_names_and_metadata_are_kept(opset):
    model = parse(f"{NORM} u = Div(x, n) y = Relu(u)", opset=opset, ir_version=10)
    model.producer_name, model.doc_string, model.graph.doc_string = "maker", "about", "graph"
    for owner in (model, model.graph, model.graph.node[2], model.graph.input[0]):
        helper.set_metadata_props(owner, {"key": "value"})
    model.graph.node[1].name = "/head/pool/Div"
    fused, report = fuse_checked(model)
    for field in ("producer_name", "doc_string", "metadata_props"):
        assert getattr(fused, field) == getattr(model, field)
    for field in ("name", "input", "output", "doc_string", "metadata_props"):
        assert getattr(fused.graph, field) == getattr(model.graph, field)
    assert fused.graph.node[1].metadata_props == model.graph.node[2].metadata_props
    assert list(fused.graph.value_info) == [helper.make_tensor_value_info("u", 1, ["b", 3, 4])]
    assert (report.sites[0].name, report.sites[0].module) == ("/head/pool/Div", "head.pool")


def test_body_that_reuses_the_name_of_the_normalised_tensor():
    body = f"""{NORM} a = Mul(x, two) z = Exp(x) k = Constant<value_int=2>() y = Loop(k, "", z) <
        body = g (int64 i, bool go, float[b, 3, 4] x) => (bool on, float[b, 3, 4] w) {{
            on = Identity(go) u = Div(a, n) w = Add(u, x) }}>"""
    model = parse(body)
    assert fuse_checked(model, make_feeds(model, batch=2))[1].sites


def test_type_is_found_after_an_unknown_operator():
    model = parse(
        "u = com.microsoft.Gelu(x) n = ReduceL2<axes=[-1]>(u) d = Max(n, eps) "
        "v = Div(u, d) y = Relu(v)"
    )
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    fused, report = l2norm.fuse(model)
    assert report.sites[0].dtype == "float32"
    assert_same(run(fused, make_feeds(model), kernel=True), run(model, make_feeds(model)))


def test_unsorted_nodes():
    model = parse(CHAIN)
    model.graph.node.reverse()
    assert fuse_checked(model)[1].sites


@pytest.mark.parametrize("opset", [11, 17])
def test_existing_node_gains_its_function_and_scale(opset):
    model = parse(
        "u = ai.l2norm.L2Normalization(x) y = Mul(u, g4) z = ai.l2norm.L2Normalization(y)",
        y="float[b, 3, 4] y, float[b, 3, 4] z",
        opset=opset,
    )
    model.opset_import.append(helper.make_opsetid(spec.DOMAIN, 1))
    fused, report = l2norm.fuse(model)
    assert [site.op for site in report.sites + report.existing] == op_types(fused.graph)
    assert op_types(fused.graph) == [spec.SCALED_FORWARD, spec.FORWARD]
    feeds = make_feeds(model)
    for rewritten in (fused, l2norm.unfuse(model)):
        assert_same(run(rewritten, feeds), run(model, feeds, kernel=True))


def test_pass_and_report():
    model, fuse = ir.from_proto(parse(CHAIN)), graph.FusePass()
    model.graph[-1].name = "\x1b[31mred"
    assert fuse(model).modified
    assert json.loads(json.dumps(fuse.report.to_dict()))["sites"][0]["attributes"]["axes"] == [-1]
    assert "min_norm=0.25" in str(fuse.report)
    assert "\x1b" not in str(fuse.report)
    assert not fuse(model).modified


@pytest.mark.filterwarnings("ignore:invalid value")
def test_onnx_s_own_lp_normalization_cases():
    from onnx.backend.test.case import node
    from onnx.backend.test.case.node import lpnormalization  # noqa: F401 (registers the cases)

    cases = [c for c in node._NodeTestCases if op_types(c.model.graph) == ["LpNormalization"]]
    assert len(cases) >= 4
    for case in cases:
        fused, report = l2norm.fuse(case.model)
        assert bool(report.sites) == ("l1" not in case.name)
        for (x,), expected in case.data_sets:
            assert_same(run(fused, {"x": x}, kernel=True), expected)
            assert_same(run(fused, {"x": x}), expected)


def test_file_optimised_by_onnx_runtime(tmp_path):
    body = """t = Transpose<perm=[0, 2, 1]>(x) n = ReduceL2<axes=[-1]>(t) c = Clip(n, eps)
        h = Shape(t) d = Expand(c, h) y = Div(t, d)"""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    model = parse(body, "float[5, 3, 4] x", "float[5, 4, 3] y")
    l2norm.ort.session(model, options)  # with our library loaded, it imports our domain as 1000
    optimised = onnx.load(options.optimized_model_filepath)
    assert next(n for n in optimised.graph.node if n.op_type == "ReduceL2").input == ["x"]
    assert op_types(fuse_checked(optimised)[0].graph) == ["Transpose", spec.FORWARD]


def test_published_minilm(tmp_path):
    """The file ends before pooling, so it is also tried with the usual head added."""
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.array([[101, 7592, 2088, 102]])
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    (hidden,) = run(path, feeds)
    model = graph.load_model(path)
    assert not graph.fuse_model(model).sites
    (output,) = model.graph.outputs
    norm = ir.node("ReduceL2", [output], {"axes": [-1]})
    model.graph.extend([norm, head := ir.node("Div", [output, norm.outputs[0]])])
    model.graph.outputs.append(head.outputs[0])
    assert len(graph.fuse_model(model).sites) == 1
    graph.save_model(model, tmp_path / "fused.onnx")
    expected = [hidden, hidden / np.linalg.norm(hidden, axis=-1, keepdims=True)]
    for ours, theirs in zip(
        run(tmp_path / "fused.onnx", feeds, kernel=True), expected, strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def _doubling_functions(levels, calls):
    texts = [f"{HEADER} F0 (v) => (v{calls}) {{ v{calls} = ReduceL2(v) }}"]
    for level in range(1, levels + 1):
        body = " ".join(f"v{i + 1} = local.F{level - 1}(v{i or ''})" for i in range(calls))
        texts.append(f"{HEADER} F{level} (v) => (v{calls}) {{ {body} }}")
    return parse(f"y = local.F{levels}(x)", functions="\n".join(texts))


def _from_a_later_release():
    fused, _ = l2norm.fuse(parse(CHAIN))
    fused.opset_import[1].version = spec.VERSION + 1
    return fused


@pytest.mark.parametrize("rewrite", [l2norm.fuse, l2norm.unfuse])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: _doubling_functions(12, calls=8), "2,000,000 nodes"),
        (lambda: _doubling_functions(checks.MAX_NESTING, calls=1), "nest more than"),
        (
            lambda: parse(
                "y = local.F(x)", functions=f"{HEADER} F (v) => (w) {{ w = local.F(v) }}"
            ),
            "calls itself",
        ),
        (_from_a_later_release, "upgrade l2norm"),
        (lambda: parse("y = ai.l2norm.Future(x)"), "no operator 'Future'"),
        (lambda: parse("y = ai.l2norm.L2Normalization(x, x)"), "must have the inputs X"),
        (lambda: parse("y = ai.l2norm.L2Normalization<min_norm=-1.0>(x)"), "min_norm must be"),
        (lambda: parse(f"{NORM} y = Div(lost, n)"), "reads 'lost', which the model lacks"),
        (onnx.ModelProto, "no graph"),
        (lambda: "model.onnx", "expected an onnx.ModelProto"),
    ],
)
def test_refused_models(make, message, rewrite):
    with pytest.raises(L2NormError, match=message):
        rewrite(make())


@pytest.mark.parametrize(
    ("body", "message"),
    [("n = ReduceL2(y) y = Div(x, n)", "cycle"), (f"{NORM} y = Div(x)", "malformed")],
)
def test_invalid_graphs(body, message):
    with pytest.raises(L2NormError, match=message):
        l2norm.fuse(parse(body))


def test_our_own_fault_is_not_blamed_on_the_model(monkeypatch):
    monkeypatch.setattr(spec, "Attributes", lambda *_: {}["bug"])
    with pytest.raises(RuntimeError, match=r"node 'y'.*fault in l2norm") as raised:
        l2norm.fuse(parse(CHAIN))
    assert "malformed" not in str(raised.value)
