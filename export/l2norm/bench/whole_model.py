"""A user's model, fused beside unfused."""

import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from l2norm import ort, trt
from l2norm.bench.timing import Timing, time_interleaved
from l2norm.errors import needs_extra
from l2norm.graph import Report, fuse_model, load_model, our_nodes, unfuse_model
from l2norm.inputs import cannot_run, model_inputs
from l2norm.verify.measure import relative_error
from l2norm.verify.runnable import Runnable, numeric_arrays

with needs_extra("cpu"):
    import onnxruntime

    from l2norm.bench.peers.onnxruntime import session_options


class Route(NamedTuple):
    name: str
    timing: Timing
    # The largest relative difference of an output from the first route's.
    difference: float


def compare_model(
    path: Path,
    threads: int,
    seconds: float,
    inputs: Path | None = None,
    sizes: Sequence[str] = (),
) -> tuple[Report, list[Route]]:
    """The report, and each route on the CPU and, with a GPU, in TensorRT. The first is unfused."""
    fused, plain = load_model(path), load_model(path)
    feeds = model_inputs(plain, inputs, sizes)
    plain_name = "unfused" if our_nodes(plain) else "as given"
    unfuse_model(plain)
    report = fuse_model(fused)
    runs: dict[str, Callable[[], object]] = {}
    outputs = {}
    with tempfile.TemporaryDirectory() as scratch:
        plain_file, fused_file = (Runnable.write(model, Path(scratch)) for model in (plain, fused))
        feeds = plain_file.fit(feeds)
        for name, file, create in (
            (plain_name, plain_file, onnxruntime.InferenceSession),
            ("fused, without the library", fused_file, onnxruntime.InferenceSession),
            ("fused, with the kernel", fused_file, ort.session),
        ):
            try:
                options = session_options(threads)
                session = create(file.path, options, providers=["CPUExecutionProvider"])
                runs[name] = functools.partial(session.run, None, feeds)
                outputs[name] = numeric_arrays(runs[name]())
            except Exception as error:  # ONNX Runtime's errors share no other base class.
                raise cannot_run(path, error, inputs) from error
        if trt.why_unavailable() is None:
            for name, file in (("TensorRT, unfused", plain_file), ("TensorRT, plugin", fused_file)):
                runner = trt.runner_for(file.path, feeds)
                outputs[name] = numeric_arrays([*map(runner.run(feeds).get, file.output_names)])
                runs[name] = runner.bind(feeds)
        timings = time_interleaved(runs, seconds)
    difference = functools.partial(relative_error, floor=0)
    return report, [
        Route(name, timings[name], max(map(difference, arrays, outputs[plain_name]), default=0))
        for name, arrays in outputs.items()
    ]
