"""Engines on hardware."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from l2norm import reference, spec, trt
from l2norm.trt import building
from l2norm.trt.profiles import Profile

REASON = trt.why_unavailable()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(bool(REASON), reason=str(REASON))]


def _load_and_run(engine, inputs):
    runner = trt.Runner(trt.load_engine(engine))
    return [runner.run({"X": x})["Y"] for x in inputs]


def test_a_fresh_process_loads_the_engine_and_runs_it_at_several_shapes(tmp_path):
    import onnx

    from l2norm.bench.models import operator_model

    attributes = spec.Attributes(min_norm=0.5)
    model = operator_model(spec.FORWARD, "float32", ("rows", "length"), attributes)
    onnx.save(model, path := tmp_path / "site.onnx")
    shapes = (1, 1), (33, 384), (40, 100_000)
    bounds = zip(("min_shapes", "opt_shapes", "max_shapes"), shapes, strict=True)
    engine = trt.build_engine(path, plugin=True, **{name: {"X": shape} for name, shape in bounds})
    inputs = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        outputs = process.submit(_load_and_run, engine, inputs).result()
    for y, x in zip(outputs, inputs, strict=True):
        assert reference.forward_error(y, x, attributes) <= reference.FORWARD_ULP["float32"]


def test_the_default_is_chosen_by_time(tmp_path):
    import onnx

    from l2norm.bench.models import operator_model

    model = operator_model(spec.FORWARD, "float32", (2, 32, 16, 16), spec.Attributes((1,)))
    onnx.save(model, path := tmp_path / "node.onnx")
    built = building.build(path, Profile({}, {}, {}))
    assert len(built.attempts) > 1
    assert all(attempt.seconds for attempt in built.attempts), built.reason
