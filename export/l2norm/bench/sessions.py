"""The ONNX Runtime sessions that are measured."""

from pathlib import Path

import onnxruntime

from l2norm import ort


def session_options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    return options


def cpu_session(
    model: Path | str | bytes, threads: int, with_library: bool, profile: Path | None = None
) -> onnxruntime.InferenceSession:
    """`profile` is the start of the name of a file for the time of each node."""
    options = session_options(threads)
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    create = ort.session if with_library else onnxruntime.InferenceSession
    return create(model, options, providers=["CPUExecutionProvider"])
