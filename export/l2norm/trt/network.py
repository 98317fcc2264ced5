"""One run of TensorRT's parser and builder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from l2norm.errors import L2NormError
from l2norm.trt.installation import is_rtx, tensorrt
from l2norm.trt.log import checking, listing_kernels, logger
from l2norm.trt.profiles import Example, Profile, Shapes, add_profile
from l2norm.trt.registration import register_standard_plugins

# Gets a phase's name, its steps done and its steps in all. Returns whether to go on.
OnProgress = Callable[[str, int, int], bool]


class Engine(NamedTuple):
    data: bytes
    kernels: list[str]  # empty if TensorRT did not list them
    usual_shapes: Shapes


def compile_model(
    model: bytes, path: Path, profile: Profile | Example, configure: Callable[[Any], object]
) -> Engine:
    """A strongly typed engine. The model's external weights lie beside `path`."""
    trt, failure = tensorrt(), f"TensorRT cannot build {str(path)!r}"
    register_standard_plugins()
    with checking(failure) as checked, listing_kernels() as kernels:
        builder = trt.Builder(logger())
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, logger())  # It owns the weights until the build is over.
        if not parser.parse(model, str(path.absolute())):
            raise L2NormError(f"{failure}: {_first_error(parser)}")
        config = builder.create_builder_config()
        usual_shapes = add_profile(profile, builder, network, config)
        if is_rtx():  # It then lists its kernels.
            config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        configure(config)
        data = bytes(checked(builder.build_serialized_network(network, config)))
        return Engine(data, kernels, usual_shapes)


def _first_error(parser: Any) -> str:
    """The parser's log buries the cause under a dump of the node."""
    if not parser.num_errors:
        return "its parser gave no cause"
    error = parser.get_error(0)
    node = f"{error.node_operator()} node {error.node_name()!r}: " if error.node() >= 0 else ""
    return f"{node}{error.code().name} ({error.desc()})"


def progress_monitor(on_progress: OnProgress) -> Any:
    """An `IProgressMonitor`."""
    steps: dict[str, int] = {}

    class Monitor(tensorrt().IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, phase: str, parent: str | None, count: int) -> None:
            steps[phase] = count
            on_progress(phase, 0, count)

        def step_complete(self, phase: str, step: int) -> bool:
            return on_progress(phase, step + 1, steps[phase])

        def phase_finish(self, phase: str) -> None:
            on_progress(phase, steps[phase], steps[phase])

    return Monitor()
