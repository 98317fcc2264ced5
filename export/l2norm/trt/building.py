"""From an ONNX file to a serialised engine."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.native import cuda
from l2norm.trt.installation import LIBRARY_REMEDY, library_fits, library_path, tensorrt
from l2norm.trt.log import checking, logger
from l2norm.trt.profiles import Example, Profile, Shapes, add_profile
from l2norm.trt.registration import register

# Gets a phase's name, its steps done and its steps in all. Returns whether to go on.
OnProgress = Callable[[str, int, int], bool]


class Built(NamedTuple):
    engine: bytes
    sites: int
    plugin_layers: int
    layers: int  # of the network, before TensorRT fuses any


def build_engine(
    path: str | os.PathLike[str],
    *,
    min_shapes: Shapes | None = None,
    opt_shapes: Shapes | None = None,
    max_shapes: Shapes | None = None,
    plugin: bool = True,
    embed_plugin: bool = False,
    configure: Callable[[Any], object] | None = None,
) -> bytes:
    """A strongly typed engine in which each of our nodes is one plugin layer.

    Dynamic inputs need `opt_shapes`, to which `min_shapes` and `max_shapes` default. Without
    `plugin`, they become TensorRT's own layers, and the engine needs nothing of ours. With
    `embed_plugin`, the engine carries the C++ plugin. `configure` gets the `IBuilderConfig`.
    """
    profile = Profile(min_shapes or {}, opt_shapes or {}, max_shapes or {})
    return build(path, profile, plugin, embed_plugin, configure).engine


def build(
    path: str | os.PathLike[str],
    profile: Profile | Example,
    plugin: bool = True,
    embed_plugin: bool = False,
    configure: Callable[[Any], object] | None = None,
    on_progress: OnProgress | None = None,
) -> Built:
    """As `build_engine`, with progress and the counts."""
    trt = tensorrt()
    if not hasattr(trt, "Builder"):
        raise L2NormError(f"{trt.__name__} cannot build engines: install tensorrt")
    if trt.__name__ != "tensorrt_rtx" and not cuda.devices():
        raise L2NormError(f"TensorRT builds on the GPU that will run the engine, and {cuda.NO_GPU}")
    if embed_plugin and not (plugin and library_fits()):
        raise L2NormError(f"embedding needs the C++ plugin for this TensorRT. {LIBRARY_REMEDY}")
    model, sites = _read(path, plugin)
    if plugin and sites:
        register()

    failure = f"TensorRT cannot build {os.fspath(path)!r}"
    with checking(failure) as checked:
        builder = trt.Builder(logger())
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, logger())  # It owns the weights until the build is over.
        if not parser.parse(model, str(Path(path).absolute())):
            raise L2NormError(f"{failure}: {_first_error(parser)}")
        config = builder.create_builder_config()
        add_profile(profile, builder, network, config)
        if embed_plugin:
            config.plugins_to_serialize = [library_path()]
        if on_progress:
            config.progress_monitor = _monitor(on_progress)
        if configure:
            configure(config)
        engine = builder.build_serialized_network(network, config)
        return Built(bytes(checked(engine)), sites, sum(map(_is_ours, network)), len(network))


def _read(path: str | os.PathLike[str], plugin: bool) -> tuple[bytes, int]:
    """The model without its external weights, and the number of our nodes."""
    import onnx_ir as ir

    from l2norm import graph

    graph.load_model(path)  # Refuses what is no model, and weights outside the model's folder.
    model = ir.load(path, format="protobuf")
    nodes = graph.our_nodes(model)
    for node in nodes:
        # The parser prefers the plugin to the function exactly when a node has this attribute.
        node.attributes.pop("plugin_namespace", None)
        if plugin:
            node.attributes.add(ir.AttrString("plugin_namespace", spec.DOMAIN))
    return ir.to_proto(model).SerializeToString(), len(nodes)


def _first_error(parser: Any) -> str:
    """The parser's log buries the cause under a dump of the node."""
    if not parser.num_errors:
        return "its parser gave no cause"
    error = parser.get_error(0)
    node = f"{error.node_operator()} node {error.node_name()!r}: " if error.node() >= 0 else ""
    return f"{node}{error.code().name} ({error.desc()})"


def _is_ours(layer: Any) -> bool:
    trt = tensorrt()
    if layer.type != trt.LayerType.PLUGIN_V3:
        return False
    layer.__class__ = trt.IPluginV3Layer
    core = layer.plugin.get_capability_interface(trt.PluginCapabilityType.CORE)
    return core.plugin_namespace == spec.DOMAIN


def _monitor(on_progress: OnProgress) -> Any:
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
