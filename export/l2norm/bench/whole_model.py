"""A user's model, fused beside its original."""

import functools
import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from l2norm import trt
from l2norm.bench.timing import Timing, time_against_first
from l2norm.bench.verdict import RelativeTime
from l2norm.errors import L2NormError, needs_extra
from l2norm.graph import Report, fuse_model, load_model, our_nodes, unfuse_model
from l2norm.graph.functions import our_functions
from l2norm.inputs import cannot_run, in_order_of, model_inputs, required_inputs
from l2norm.verify.backends import RUN_ERRORS
from l2norm.verify.measure import relative_error
from l2norm.verify.runnable import Runnable, numeric_arrays

with needs_extra("cpu"):
    from l2norm.bench import memory, share
    from l2norm.bench.sessions import cpu_session

UNFUSED = "unfused by l2norm (not the original)"


class Route(NamedTuple):
    name: str
    timing: Timing
    relative: RelativeTime  # to the first route
    # The largest relative difference of an output from the first route's.
    difference: float
    # These two are NaN where they are not measured.
    share: float = math.nan
    peak_megabytes: float = math.nan


def _plain(path: Path) -> ir.Model:
    model = load_model(path)
    unfuse_model(model)
    return model


def _fused(path: Path) -> ir.Model:
    """A file that is fused already is timed as it is."""
    model = load_model(path)
    if not our_functions(model):
        fuse_model(model)
    return model


def _write(load: Callable[[], ir.Model], scratch: Path) -> Runnable:
    share.mark_normalisations(model := load(), load())
    return Runnable.write(model, scratch)


def _check_original(original: ir.Model, model: ir.Model, path: Path) -> None:
    if our_nodes(original):
        raise L2NormError(f"{str(path)!r} is no original: it holds nodes of l2norm")
    theirs, ours = ((len(required_inputs(m)), len(m.graph.outputs)) for m in (original, model))
    if theirs != ours:
        raise L2NormError(
            f"{str(path)!r} is another model: it has {theirs[0]} inputs and {theirs[1]} outputs, "
            f"not {ours[0]} and {ours[1]}"
        )


def compare_model(
    path: Path,
    threads: int,
    seconds: float,
    inputs: Path | None = None,
    sizes: Sequence[str] = (),
    against: Path | None = None,
) -> tuple[Report, list[Route], dict[str, str]]:
    """The report, each route that ran, and why each of the others failed. The first is unfused."""
    model, original = load_model(path), against or path
    source = load_model(against) if against else model
    if against:
        _check_original(source, model, against)
    first = "original" if against else UNFUSED if our_nodes(model) else "as given"
    feeds = model_inputs(model, inputs, sizes, original=source)
    report = fuse_model(model)

    def measure(scratch: Path) -> tuple[list[Route], dict[str, str]]:
        runs: dict[str, Callable[[], object]] = {}
        outputs, shares, sessions, failures = {}, {}, {}, {}
        plain = _write(functools.partial(_plain, original), scratch)
        fused = _write(functools.partial(_fused, path), scratch)
        for name, origin, file, with_library in (
            (first, original, plain, False),
            ("fused, without the library", path, fused, False),
            ("fused, with the kernel", path, fused, True),
        ):
            fitted = file.fit(feeds)
            try:
                shares[name] = share.marked_share(file.path, fitted, threads, with_library)
                session = cpu_session(file.path, threads, with_library)
                runs[name] = functools.partial(session.run, None, fitted)
                results = dict(zip(file.output_names, session.run(None, fitted), strict=True))
            except RUN_ERRORS as error:
                raise cannot_run(origin, error, inputs) from error
            outputs[name] = numeric_arrays(in_order_of(plain.output_names, results))
            arrays = (x.astype(str) if x.dtype == object else x for x in fitted.values())
            np.savez(saved := file.path.with_suffix(".npz"), *arrays)
            sessions[name] = memory.Session(str(file.path), str(saved), threads, with_library)
        peaks = dict(zip(sessions, memory.peak_megabytes([*sessions.values()]), strict=True))
        engines = (
            ("TensorRT, unfused", plain, False),
            ("TensorRT, standard layers", fused, False),
            ("TensorRT, plugin", fused, True),
        )
        for name, file, plugin in () if trt.why_unavailable(plugin=False) else engines:
            try:
                runner = trt.runner_for(file.path, fitted := file.fit(feeds), plugin=plugin)
                results, runs[name] = runner.run(fitted), runner.bind(fitted)
            except L2NormError as error:
                failures[name] = str(error)
                continue
            in_order = {output: results[output] for output in file.output_names}
            outputs[name] = numeric_arrays(in_order_of(plain.output_names, in_order))
        timings = time_against_first(runs, seconds)
        return [
            Route(
                name,
                *timings[name],
                max(map(relative_error, arrays, outputs[first]), default=0),
                shares.get(name, math.nan),
                peaks.get(name, math.nan),
            )
            for name, arrays in outputs.items()
        ], failures

    # The sessions end before the folder does: Windows cannot delete weights that are mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return report, *measure(Path(folder))
