"""From an ONNX file to a serialised engine. ONNX is imported only when a function is called."""

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.native import cuda
from l2norm.trt.installation import LIBRARY_REMEDY, is_rtx, library_fits, library_path, tensorrt
from l2norm.trt.log import each_warning_once
from l2norm.trt.network import Engine, OnProgress, compile_model, progress_monitor
from l2norm.trt.profiles import Example, Profile, Shapes
from l2norm.trt.registration import register
from l2norm.trt.running import Feeds, Runner, load_engine

if TYPE_CHECKING:
    import onnx


class Attempt(NamedTuple):
    """One of the engines that were built."""

    routes: dict[str, int]  # how many nodes took each
    kernels: int | None
    seconds: float | None


class Built(NamedTuple):
    engine: Engine
    # From the plan, since the bindings of 10.3 cannot tell whose a C++ plugin is.
    plugin_layers: int
    reason: str
    attempts: list[Attempt]  # the chosen one first


def build_engine(
    path: str | os.PathLike[str],
    *,
    min_shapes: Shapes | None = None,
    opt_shapes: Shapes | None = None,
    max_shapes: Shapes | None = None,
    plugin: bool | None = None,
    embed_plugin: bool = False,
    configure: Callable[[Any], object] | None = None,
) -> bytes:
    """A strongly typed engine, in which our nodes are plugin layers if that is better.

    Dynamic inputs need `opt_shapes`, to which `min_shapes` and `max_shapes` default. `plugin=True`
    makes every node that has a plugin use it. With `plugin=False` none does, and the engine needs
    nothing of ours. `embed_plugin` implies `plugin=True`, and puts the C++ plugin in the engine.
    `configure` gets the `IBuilderConfig` of each engine that is tried.
    """
    profile = Profile(min_shapes or {}, opt_shapes or {}, max_shapes or {})
    return build(path, profile, plugin, embed_plugin, configure).engine.data


def runner_for(path: str | os.PathLike[str], feeds: Feeds, *, plugin: bool | None = True) -> Runner:
    """Build the file for inputs shaped as `feeds`. TF32 is off, so that results compare."""
    built = build(
        path,
        Example(feeds),
        plugin,
        configure=lambda config: config.clear_flag(tensorrt().BuilderFlag.TF32),
    )
    return Runner(load_engine(built.engine.data))


def with_standard_layers(model: "onnx.ModelProto") -> "onnx.ModelProto":
    """A copy in which our nodes are written as for an engine without the plugin, for `trtexec`."""
    from l2norm import graph
    from l2norm.trt.routes import to_standard_layers

    to_standard_layers(working := graph.from_proto(model))
    return graph.to_proto(working)


def build(
    path: str | os.PathLike[str],
    profile: Profile | Example,
    plugin: bool | None = None,
    embed_plugin: bool = False,
    configure: Callable[[Any], object] | None = None,
    on_progress: OnProgress | None = None,
) -> Built:
    """As `build_engine`, with progress and an account of the choice."""
    from l2norm import graph
    from l2norm.trt.choice import Choice
    from l2norm.trt.routes import Plan, model_for, plans

    _check_request(plugin, embed_plugin)
    path, plugin = Path(path), embed_plugin or plugin
    # Loading refuses what is no model, and weights outside the model's folder.
    operators = {node.op_type for node in graph.our_nodes(graph.load_model(path))}
    if embed_plugin and not library_fits():
        raise L2NormError(f"embedding needs the C++ plugin for this TensorRT. {LIBRARY_REMEDY}")
    timing_cache = None

    def configure_all(config: Any) -> None:
        nonlocal timing_cache
        if not is_rtx():  # Later builds then time only the layers that differ.
            timing_cache = timing_cache or config.create_timing_cache(b"")
            config.set_timing_cache(timing_cache, False)
        if embed_plugin and operators.intersection(spec.CUDA_OPERATORS):
            config.plugins_to_serialize = [library_path()]
        if on_progress:
            config.progress_monitor = progress_monitor(on_progress)
        if configure:
            configure(config)

    def build_plan(plan: Plan) -> Engine:
        if on_progress and not on_progress("Reading the model", 0, 0):
            raise L2NormError("the build was stopped")
        if any(route.is_plugin for route in plan):
            # With kernels that are too new for the driver, the engine would build but not run.
            if not plugin and cuda.devices() and (obstacle := cuda.why_unavailable()):
                raise L2NormError(obstacle)
            register()
        return compile_model(model_for(path, plan), path, profile, configure_all)

    with each_warning_once():
        choice = Choice(plans(path, plugin), build_plan)
    attempts = [
        Attempt(dict(Counter(route.value for route in plan).most_common()), *figures)
        for plan, figures in sorted(choice.trials.items(), key=lambda item: item[0] != choice.plan)
    ]
    reason = choice.reason()
    if plugin is not False and (without := sorted(operators.difference(spec.CUDA_OPERATORS))):
        reason += f" {' and '.join(without)} has no plugin."
    if plugin is not None:
        reason = f"The plugin was {'asked for' if plugin else 'ruled out'}. {reason.strip()}"
    plugin_layers = sum(route.is_plugin for route in choice.plan)
    return Built(choice.engine, plugin_layers, reason.strip(), attempts)


def _check_request(plugin: bool | None, embed_plugin: bool) -> None:
    if not hasattr(tensorrt(), "Builder"):
        raise L2NormError(f"{tensorrt().__name__} cannot build engines: install tensorrt")
    if not is_rtx() and not cuda.devices():
        raise L2NormError(f"TensorRT builds on the GPU that will run the engine, and {cuda.NO_GPU}")
    if embed_plugin and plugin is False:
        raise L2NormError("the plugin cannot be both embedded and left out")
