"""The spellings and models of the tests as stock ONNX files, with tensors of a realistic size."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper

from benchmarks.files import EXPORTERS, Example, exported
from runtime_tests.exporter import spellings, test_models
from runtime_tests.exporter.modules import Function
from runtime_tests.graph import test_cosines, test_spellings
from runtime_tests.graph.support import NORM, parse

_SHAPES = {
    spellings.ROWS: (1024, 384),
    spellings.TOKENS: (8, 128, 384),
    spellings.HEADS: (4, 12, 128, 64),
    spellings.MAPS: (2, 64, 56, 56),
    (3, 8, 2, 4, 5): (1, 64, 4, 40, 40),
}
_WEIGHT_SIZES = {16: 384, 8: 64}
# Long rows, and the tests' own rows of four.
_GRAPH_SHAPES = [(64, 48, 128), (16384, 3, 4)]


def _channels_last(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.normalize(x.permute(0, 2, 3, 1), dim=-1).permute(0, 3, 1, 2)


def _enlarged(form: Sequence[Any], dtype: torch.dtype) -> Example:
    model, shape, *_ = form
    if isinstance(model, Function):
        weights = ([_WEIGHT_SIZES.get(size, size) for size in w.shape] for w in model.weights)
        model, shape = Function(model.function, *weights), _SHAPES[shape]
    return model.to(dtype), (torch.randn(shape, dtype=dtype),)


def pytorch_spellings(folder: Path) -> Iterator[Path]:
    forms = {
        **spellings.SPELLINGS,
        **spellings.TRAPS,
        "permuted": (Function(_channels_last), spellings.MAPS),
    }
    builds: dict[str, Callable[[], Example]] = {
        name: partial(_enlarged, form, torch.float32) for name, form in forms.items()
    }
    for name in ("normalize_last", "normalize_channels", "cosine_similarity", "rsqrt"):
        builds[f"{name} float16"] = partial(_enlarged, forms[name], torch.float16)
    for exporter, dynamo in EXPORTERS.items():
        for name, build in builds.items():
            if dynamo or name != "in_a_branch":  # TorchScript cannot trace torch.cond
                yield exported(folder / f"{name}, {exporter}.onnx", build, dynamo)


def models(folder: Path) -> Iterator[Path]:
    """As small as they are in the tests, where the cost of each call shows most."""
    for build, dynamo in test_models.EXPORTS:
        name = f"{build.__name__}, {'dynamo' if dynamo else 'TorchScript'}.onnx"
        yield exported(folder / name, build, dynamo)


def _saved(path: Path, body: str, inputs: str, rows: int = 3, length: int = 4) -> Path:
    """The tests' graphs are written for 3 rows of 4."""
    body = body.replace("[-1, 3, 1]", f"[-1, {rows}, 1]").replace("[1, 1, 4]", f"[1, 1, {length}]")
    model = parse(body, inputs, "float[] y")
    resized = {
        "four": np.float32(length),
        "g3": np.linspace(1, 2, rows, dtype=np.float32)[:, None],
        "g4": np.linspace(1, 2, length, dtype=np.float32),
    }
    for tensor in model.graph.initializer:
        if tensor.name in resized:
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(resized[tensor.name]), tensor.name))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.shape_inference.infer_shapes(model, data_prop=True), path)
    return path


def graph_spellings(folder: Path) -> Iterator[Path]:
    bodies = {name: body for name, (body, _) in test_spellings.SPELLINGS.items()}
    bodies["lp_normalization, last axis"] = "y = LpNormalization(x)"
    for name, (body, _) in test_spellings.SCALES.items():
        bodies[f"scale {name}"] = f"{NORM} {body}" if "(n" in body or "n)" in body else body
    for shape in _GRAPH_SHAPES:
        for name, body in bodies.items():
            path = folder / f"{name}, rows of {shape[-1]}.onnx"
            yield _saved(path, body, f"float{list(shape)} x", *shape[1:])


def cosines(folder: Path) -> Iterator[Path]:
    bodies = {name: body for name, (body, _) in test_cosines.SPELLINGS.items()}
    for shape in map(list, _GRAPH_SHAPES):
        rows = f"rows of {shape[-1]}"
        both, table = f"float{shape} x, float{shape} z", f"float{shape} x, float[{shape[-1]}] z"
        for name, body in {**bodies, **test_cosines.NEAR_MISSES}.items():
            yield _saved(folder / f"{name}, {rows}.onnx", body, both)
        for name in ("normalise first", "quotient", "paddle"):
            yield _saved(folder / f"{name}, one query, {rows}.onnx", bodies[name], table)
        product = f"{test_cosines.UNITS} y = MatMul(u, v)"
        yield _saved(folder / f"MatMul, one query, {rows}.onnx", product, table)
    for name in ("normalise first", "keras", "torchscript"):
        body = f"x = Unsqueeze(w, second) z = Unsqueeze(k, first) {bodies[name]}"
        yield _saved(folder / f"{name}, all pairs.onnx", body, "float[32,128] w, float[96,128] k")


GROUPS = {forms.__name__: forms for forms in (graph_spellings, cosines, pytorch_spellings, models)}
