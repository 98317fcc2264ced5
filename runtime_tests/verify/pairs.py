"""Verifying a model in memory against its original."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx

from l2norm.graph import rewrite
from l2norm.verify import verify


def verified(model, original, feeds=None, **options):
    with TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(model, folder / "model.onnx")
        onnx.save(original, folder / "original.onnx")
        if feeds:
            np.savez(folder / "inputs.npz", **feeds)
            options["inputs"] = folder / "inputs.npz"
        return verify(folder / "model.onnx", folder / "original.onnx", **options)


def failures(result):
    return [check for check in result.checks if check.verdict != "agrees"]


def assert_proven(result):
    """Each node has met its counterpart, and nothing is left to the outputs alone."""
    assert not failures(result), failures(result)
    assert not [note for note in result.notes if "outputs" in note], result.notes


def assert_node_differs(result):
    assert any(c.case.startswith("node ") and c.verdict == "differs" for c in result.checks), result


def plant(monkeypatch, factor=1, **attributes):
    """From now on, each match is written with these attributes and this factor on its scale."""
    start = rewrite.Rewriter.__init__

    def wrong(found):
        known = {name: v for name, v in attributes.items() if hasattr(found.attributes, name)}
        return replace(found, attributes=replace(found.attributes, **known))

    def faulty(self, model, survey, *arguments, **options):
        for node, match in survey.matches.items():
            survey.matches[node] = wrong(replace(match, coefficient=match.coefficient * factor))
        for node, plan in survey.dots.items():
            survey.dots[node] = wrong(plan)
        start(self, model, survey, *arguments, **options)

    monkeypatch.setattr(rewrite.Rewriter, "__init__", faulty)
