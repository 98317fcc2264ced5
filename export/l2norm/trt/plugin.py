"""The plugin in Python, over the CUDA C ABI, for those who have TensorRT but not its headers."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from l2norm import native, spec
from l2norm.errors import L2NormError
from l2norm.native import cuda
from l2norm.trt.fields import CHANNELS_LAST_NAMESPACE, Settings, fields_to_store, read_fields
from l2norm.trt.formats import formats_taken, is_channels_last
from l2norm.trt.installation import tensorrt
from l2norm.trt.log import logger

trt = tensorrt()

_TYPES = {trt.float32: "float32", trt.float16: "float16", trt.bfloat16: "bfloat16"}
_INTERFACES = trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime


@contextmanager
def _logged(op: str, layer: str) -> Iterator[None]:
    """TensorRT's bindings turn the exception itself into a failed call."""
    try:
        yield
    except L2NormError as error:
        message = f"{op} layer {layer!r}: {error}"
        logger().log(trt.ILogger.ERROR, message)
        raise L2NormError(message) from None


class Plugin(*_INTERFACES):  # type: ignore[misc]
    """One layer of a network. It keeps no state between calls but its settings."""

    def __init__(self, op: str, layer: str, settings: Settings) -> None:
        for interface in _INTERFACES:
            interface.__init__(self)
        self.op, self.layer, self.settings = op, layer, settings
        self.input_names, self.output_names, self.output_shapes, *_ = spec.OPERATORS[op]
        self.plugin_name, self.plugin_namespace = op, spec.DOMAIN
        self.plugin_version = str(spec.VERSION)
        self.num_outputs = len(self.output_names)
        # TensorRT keeps pointers into the collection, and into the arrays of its fields.
        self.fields = fields_to_store(settings)
        self.collection = trt.PluginFieldCollection(self.fields)

    def get_capability_interface(self, capability: Any) -> "Plugin":
        return self

    def clone(self) -> "Plugin":
        return Plugin(self.op, self.layer, self.settings)

    def attach_to_context(self, context: Any) -> "Plugin":
        return self.clone()

    def get_fields_to_serialize(self) -> Any:
        return self.collection

    def get_output_data_types(self, types: Sequence[Any]) -> list[Any]:
        with _logged(self.op, self.layer):
            if set(self._named(types).values()) != {types[0]} or types[0] not in _TYPES:
                raise L2NormError("the inputs must all be float32, all float16 or all bfloat16")
        return [types[0]] * len(self.output_names)

    def get_output_shapes(
        self, shapes: Sequence[Any], shape_inputs: Any, builder: Any
    ) -> list[Any]:
        with _logged(self.op, self.layer):
            self._named(shapes)
        return list(map(trt.DimsExprs, self.output_shapes(shapes, self.settings.attributes)))

    def supports_format_combination(self, position: int, tensors: Any, input_count: int) -> bool:
        tensor, first = tensors[position].desc, tensors[0].desc
        if tensor.type != first.type or tensor.type not in _TYPES:
            return False
        if position == 0:
            return tensor.format.name in formats_taken(self.settings, tuple(tensor.dims))
        is_like_scale = (self.input_names + self.output_names)[position] in ("S", "dS")
        return tensor.format == (trt.TensorFormat.LINEAR if is_like_scale else first.format)

    def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Refuses bad shapes now. A profile's largest shapes must fit together like any others."""
        self._describe_largest(inputs)

    def get_workspace_size(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
        largest, with_dscale = self._describe_largest(inputs), "dS" in self.output_names
        return cuda.library().l2norm_cuda_workspace_bound(largest, with_dscale)

    def set_tactic(self, tactic: int) -> None:
        """There is one."""

    def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """`enqueue` reads the shapes of each call."""

    def enqueue(
        self,
        tensors: Sequence[Any],
        output_tensors: Sequence[Any],
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        with _logged(self.op, self.layer):
            problem = self._describe(tensors[0], [tensor.dims for tensor in tensors])
            kernels = cuda.library()
            at = dict(zip(self.input_names + self.output_names, [*inputs, *outputs], strict=True))
            if "dY" in at:
                launch, names = kernels.l2norm_cuda_backward, ["dY", "X", "S", "dX", "dS"]
            else:
                launch, names = kernels.l2norm_cuda_forward, ["X", "S", "Y"]
            native.check(launch(problem, *map(at.get, names), workspace, stream))

    def _named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        if len(inputs) != len(self.input_names):
            raise L2NormError("it has the wrong number of inputs")
        return dict(zip(self.input_names, inputs, strict=True))

    def _describe_largest(self, inputs: Sequence[Any]) -> native.Problem:
        with _logged(self.op, self.layer):
            return self._describe(inputs[0].desc, [tensor.max for tensor in inputs])

    def _describe(self, first: Any, input_shapes: Sequence[Any]) -> native.Problem:
        shapes = self._named([tuple(shape) for shape in input_shapes])
        if shapes.get("dY", shapes["X"]) != shapes["X"]:
            raise L2NormError("dY and X must have the same shape")
        problem = native.describe(_TYPES[first.type], shapes["X"], self.settings.attributes)
        if is_channels_last(self.settings, shapes["X"], first.format.name):
            problem.outer, problem.inner = problem.outer * problem.inner, 1
        if "S" in shapes:
            problem.scale_count = math.prod(shapes["S"])
            if problem.scale_count not in (1, problem.length):
                raise L2NormError(
                    "the scale must hold one value, or one per position along the normalised axes"
                )
        return problem


class Creator(trt.IPluginCreatorV3One):  # type: ignore[name-defined]
    def __init__(self, op: str, namespace: str = spec.DOMAIN) -> None:
        trt.IPluginCreatorV3One.__init__(self)
        self.name, self.plugin_namespace, self.plugin_version = op, namespace, str(spec.VERSION)
        _, *self.declared, _ = fields_to_store(Settings())
        self.field_names = self.collection = trt.PluginFieldCollection(self.declared)

    def create_plugin(self, name: str, fields: Any, phase: Any) -> Plugin | None:
        with suppress(L2NormError), _logged(self.name, name):
            settings = read_fields(fields or ())
            if self.plugin_namespace == CHANNELS_LAST_NAMESPACE:
                settings = settings._replace(channels_last=1)
            return Plugin(self.name, name, settings)
        return None


# The registry does not keep its creators alive.
CREATORS = [
    Creator(op, namespace)
    for namespace in (spec.DOMAIN, CHANNELS_LAST_NAMESPACE)
    for op in spec.CUDA_OPERATORS
]
