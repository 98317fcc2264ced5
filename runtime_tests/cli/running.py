"""Running the command, and small ONNX files for it."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from l2norm.cli import app


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def run_json(*arguments, status=0):
    return json.loads(run(*arguments, "--json", status=status).stdout, parse_constant=pytest.fail)


def error_of(*arguments):
    """The one line that a failing command prints."""
    result = run(*arguments, status=2)
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert not result.stdout
    return line


def run_process(*arguments, hidden=()):
    """In a process of its own, in which these packages cannot be imported."""
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import l2norm.__main__"
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def chain(x, y, epsilon=1e-12, guard="Max"):
    """`F.normalize` over the last axis, in ONNX's text format."""
    return f"""
        {y}_epsilon = Constant<value_float = {epsilon:e}>()
        {y}_guard = CastLike({y}_epsilon, {x})
        {y}_norm = ReduceL2<axes = [-1]>({x})
        {y}_divisor = {guard}({y}_norm, {y}_guard)
        {y} = Div({x}, {y}_divisor)
    """


def write(name, body=None, signature="(float[n, 8] x) => (float[n, 8] y)", **weight_shapes):
    text = f'<ir_version: 8, opset_import: ["": 17]> g {signature} {{ {body or chain("x", "y")} }}'
    model = onnx.parser.parse_model(text)
    generator = np.random.default_rng(0)
    for weight, shape in weight_shapes.items():
        values = generator.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, weight))
    onnx.save(model, name)
    return name


def write_fused(name, *arguments, **weight_shapes):
    run("fuse", write(name, *arguments, **weight_shapes), "-o", name)
    return name
