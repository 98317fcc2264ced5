"""Each page's code blocks run as written and in order, and its links lead somewhere.

A page starts in a folder that holds model.onnx, from x[batch, 384] to y, and its fused.onnx.
"""

import os
import re
import shlex
import sys
from pathlib import Path

import onnx.parser
import pytest

import l2norm
from runtime_tests import builds

ROOT = builds.ROOT
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# The text before a block may name the file to save it in.
BLOCK = re.compile(r"(?:`(\w+\.py)`:\n\n)?```(python|sh)\n(.*?)```", re.DOTALL)
# These install, build or test the project, which the packaging, CUDA and C example tests do.
NOT_RUN = re.compile(r"^(pip|cmake|nox|pytest|build/|python -m runtime_tests)", re.MULTILINE)
NEEDS_A_GPU = "trt.Runner("
NEEDS_THE_TRAINING_API = "onnxruntime.training"
MODEL = """<ir_version: 8, opset_import: ["": 17]>
    head (float[batch, 384] x) => (float[batch, 384] y) <float eps = {1e-12}> {
        norm = ReduceL2<axes = [-1]>(x) clamped = Max(norm, eps) y = Div(x, clamped) }"""

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def run_blocks(blocks):
    model = onnx.parser.parse_model(MODEL)
    onnx.save(model, "model.onnx")
    onnx.save(l2norm.fuse(model)[0], "fused.onnx")
    names = {"__name__": "manual"}
    for file, language, code in blocks:
        if file:
            Path(file).write_text(code)
        elif language == "python":
            exec(code, names)
        else:
            path = f"PATH={shlex.quote(str(Path(sys.executable).parent))}{os.pathsep}$PATH"
            builds.run("bash", "-ec", f"{path}\n{code}")


@every_page
def test_code_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_blocks(
        (file, language, code)
        for file, language, code in BLOCK.findall(page.read_text())
        if not (NOT_RUN.search(code) or NEEDS_A_GPU in code or NEEDS_THE_TRAINING_API in code)
    )


@pytest.mark.training_api
def test_code_blocks_of_the_training_api(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = [block for page in PAGES for block in BLOCK.findall(page.read_text())]
    run_blocks(block for block in blocks if NEEDS_THE_TRAINING_API in block[2])
    assert Path("trained.onnx").exists()


@every_page
def test_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w\- ]", "", h).lower().replace(" ", "-") for h in headings
            ]
