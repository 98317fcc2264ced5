"""Rows that say the same thing are one row, except in JSON."""

import onnx

import l2norm
from l2norm.graph import Report
from runtime_tests.cli.running import chain, run, run_json, write, write_fused


def layer_norms(count):
    """As an old opset spells them, which is what a quantised MiniLM holds."""
    layers = (
        f"m{n} = ReduceMean<axes = [-1]>(x{n}) c{n} = Sub(x{n}, m{n}) s{n} = Mul(c{n}, c{n}) "
        f"v{n} = ReduceMean<axes = [-1]>(s{n}) d{n} = Sqrt(v{n}) x{n + 1} = Div(c{n}, d{n})"
        for n in range(count)
    )
    return f"x0 = Identity(x) {' '.join(layers)}"


def normalisations(epsilons):
    layers = (
        f"{chain(f'h{n}', f'u{n}', epsilon)} h{n + 1} = Exp(u{n})"
        for n, epsilon in enumerate(epsilons)
    )
    return f"h0 = Cos(x) {' '.join(layers)} y = Identity(h{len(epsilons)})"


def lines_with(part, text):
    return [line for line in text.splitlines() if part in line]


def test_thirteen_layer_norms_are_one_line():
    write("model.onnx", layer_norms(13) + chain("x13", "y"))
    shown = run("inspect", "model.onnx").stdout
    (line,) = lines_with("LayerNorm", shown)
    assert "x1 and 12 more" in line
    assert "13 sites left alone" in shown
    assert len(run_json("inspect", "model.onnx")["refusals"]) == 13
    assert len(lines_with("LayerNorm", str(l2norm.fuse(onnx.load("model.onnx"))[1]))) == 1


def test_sites_share_a_line_only_if_they_are_alike():
    write("model.onnx", normalisations([1e-6, 1e-3, 1e-6]))
    first, second = lines_with("min_norm", run("inspect", "model.onnx").stdout)
    assert first.split()[:2] == ["u0,", "u2"]
    assert second.split()[0] == "u1"


def test_notes_that_differ_only_in_a_name_are_one():
    notes = ["'a' is wide.", "The model's opset is 9.", "'b' is wide.", "'c' is long."]
    shown = str(Report(notes=notes)).splitlines()[1:]
    assert shown == ["'a' is wide. (also 'b')", "The model's opset is 9.", "'c' is long."]


def test_verify_gives_one_line_to_the_nodes_that_differ_in_one_way():
    write_fused("fused.onnx", normalisations([1e-6] * 4))
    files = "fused.onnx", "--against", write("original.onnx", normalisations([1e-3] * 4))
    shown = run("verify", *files, status=1).stdout
    (line,) = lines_with("differs ", shown)
    assert "node u0, and 3 more" in line
    assert len(lines_with("CPU kernel", shown)) == 2
    checks = run_json("verify", *files, status=1)["checks"]
    assert [check["verdict"] for check in checks].count("differs") == 4
