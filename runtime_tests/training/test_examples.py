import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*arguments, cwd=ROOT):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_normalised_features_train_far_better(tmp_path):
    printed = run(ROOT / "examples" / "feature_scales.py", cwd=tmp_path)
    normalised, raw = map(float, re.findall(r"final loss (\S+)", printed))
    assert normalised < raw / 5
    assert (tmp_path / "feature_scales.png").read_bytes().startswith(b"\x89PNG")


def test_personalisation_learns_without_pytorch(tmp_path):
    assert "L2NormalizationGrad" in run("-m", "examples.personalise", "prepare", tmp_path)
    code = (
        "import runpy, sys; sys.modules['torch'] = None;"
        "runpy.run_module('examples.personalise', run_name='__main__')"
    )
    unbroken = run("-c", code, "train", tmp_path)
    before, after = map(int, re.findall(r"(\d) of 6", unbroken))
    assert before < after >= 5
    assert "stopping early" in unbroken

    head = (tmp_path / "head.onnx").read_bytes()
    for name in "latest.npz", "best.npz", "head.onnx":
        (tmp_path / name).unlink()
    resumed = run("-c", code, "train", tmp_path, "--until", 3) + run("-c", code, "train", tmp_path)
    assert re.findall("epoch .*", resumed) == re.findall("epoch .*", unbroken)
    assert (tmp_path / "head.onnx").read_bytes() == head
