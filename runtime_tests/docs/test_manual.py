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
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# Stated, so that a block cannot stop running unnoticed. The other pages have none to run.
BLOCKS_TO_RUN = {
    "README.md": 2,
    "docs/commands.md": 6,
    "docs/deploy.md": 5,
    "docs/export.md": 2,
    "docs/fuse.md": 2,
    "docs/gpu.md": 4,
    "docs/install.md": 1,
    "docs/train.md": 3,
}
# The text before a block may name the file to save it in.
BLOCK = re.compile(r"(?:`(\w+\.py)`:\n\n)?^```(\w+)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
RUN_LANGUAGES = {"python", "sh"}
SHOWN_LANGUAGES = {"c", "csharp"}
# These install, build or test the project, which the packaging, CUDA and C example tests do.
BUILDS = re.compile(r"pip |cmake |xcodebuild |python -m runtime_tests")
NEEDS_A_GPU = "trt.Runner("
NEEDS_THE_TRAINING_API = "onnxruntime.training"
MODEL = """<ir_version: 8, opset_import: ["": 17]>
    head (float[batch, 384] x) => (float[batch, 384] y) <float eps = {1e-12}> {
        norm = ReduceL2<axes = [-1]>(x) clamped = Max(norm, eps) y = Div(x, clamped) }"""

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def runnable_blocks(page):
    return [
        (file, language, code)
        for file, language, code in BLOCK.findall(page.read_text())
        if language in RUN_LANGUAGES
        and not (BUILDS.match(code) or NEEDS_A_GPU in code or NEEDS_THE_TRAINING_API in code)
    ]


def run_blocks(blocks):
    assert blocks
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


@pytest.mark.parametrize("name", BLOCKS_TO_RUN)
def test_code_blocks(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_blocks(runnable_blocks(ROOT / name))


@every_page
def test_no_block_is_overlooked(page):
    text = page.read_text()
    languages = [language for _, language, _ in BLOCK.findall(text)]
    assert text.count("```") == 2 * len(languages), "a block is indented or names no language"
    assert set(languages) <= RUN_LANGUAGES | SHOWN_LANGUAGES
    assert len(runnable_blocks(page)) == BLOCKS_TO_RUN.get(page.relative_to(ROOT).as_posix(), 0)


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
