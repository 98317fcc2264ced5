"""The runtimes that can run a model on this machine."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from l2norm import ort, trt
from l2norm.errors import L2NormError, needs_extra
from l2norm.graph import load_model
from l2norm.inputs import Feeds
from l2norm.native import cuda
from l2norm.ort.providers import CPU, CUDA

with needs_extra("cpu"):
    import onnxruntime
    from onnxruntime.capi import onnxruntime_pybind11_state as bindings

# What a back end raises when it cannot load or run a model. ONNX Runtime has a class for each of
# its status codes, with no base of their own, and its bindings raise RuntimeError.
RUN_ERRORS: tuple[type[Exception], ...] = (
    L2NormError,
    RuntimeError,
    *(c for c in vars(bindings).values() if isinstance(c, type) and issubclass(c, Exception)),
)

# Loads a file, for inputs like these, and returns a function from inputs to its outputs in order.
Run = Callable[[Feeds], Any]
Backend = Callable[[Path, Feeds], Run]

STOCK = "ONNX Runtime, fallback"
_FATAL_ONLY = 4  # Errors come back as exceptions, and need not be logged as well.


def _onnx_runtime(open_session: Callable[..., Any], provider: str, path: Path, _: Feeds) -> Run:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Sessions that are open side by side then hold no memory between runs. This order is that of
    # the file, so a tensor is freed as soon as the nodes that we put behind it have read it.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    # TF32 would put the matrix products of a GPU beyond float32's tolerance.
    providers = [(CUDA, {"use_tf32": 0}), CPU] if provider == CUDA else [CPU]
    return partial(open_session(str(path), options, providers=providers).run, None)


stock: Backend = partial(_onnx_runtime, onnxruntime.InferenceSession, CPU)
cpu_kernel: Backend = partial(_onnx_runtime, ort.session, CPU)


def _tensorrt(plugin: bool, path: Path, example: Feeds) -> Run:
    def shapes(feeds: Feeds) -> tuple[tuple[int, ...], ...]:
        return tuple(array.shape for array in feeds.values())

    runners = {shapes(example): trt.runner_for(path, example, plugin=plugin)}
    names = [str(output.name) for output in load_model(path).graph.outputs]

    def run(feeds: Feeds) -> list[Any]:
        if shapes(feeds) not in runners:
            runners[shapes(feeds)] = trt.runner_for(path, feeds, plugin=plugin)
        return list(map(runners[shapes(feeds)].run(feeds).get, names))

    return run


def at_hand() -> tuple[dict[str, Backend], dict[str, str]]:
    """The back ends that can run, and why each of the others cannot."""
    candidates: dict[str, tuple[Backend, str | None]] = {
        "ONNX Runtime, CPU kernel": (cpu_kernel, None),
        STOCK: (stock, None),
        "ONNX Runtime, CUDA kernel": (partial(_onnx_runtime, ort.session, CUDA), _why_no_cuda()),
        "TensorRT": (partial(_tensorrt, True), trt.why_unavailable()),
        "TensorRT, standard layers": (partial(_tensorrt, False), trt.why_unavailable(plugin=False)),
    }
    return (
        {name: backend for name, (backend, obstacle) in candidates.items() if not obstacle},
        {name: obstacle for name, (_, obstacle) in candidates.items() if obstacle},
    )


def _why_no_cuda() -> str | None:
    if CUDA not in onnxruntime.get_available_providers():
        return "this ONNX Runtime has no CUDA provider"
    return cuda.why_unavailable()
