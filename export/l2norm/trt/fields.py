"""The plugin's fields. Engines hold them, and plugin/tensorrt/fields.cc has the same layout."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.trt.installation import tensorrt

FORMAT_VERSION = 1

# Either width will do: the parser narrows ONNX's integers, whatever type a field declares.
_INTEGERS, _FLOATS = ("INT64", "INT32"), ("FLOAT64", "FLOAT32")
_EXPECTED = {
    "format_version": (_INTEGERS, 1, "one integer"),
    "axes": (_INTEGERS, 8, "1 to 8 integers"),
    **dict.fromkeys(spec.EPSILONS, (_FLOATS, 1, "one float")),
}


def read_fields(fields: Iterable[Any]) -> spec.Attributes:
    """Absent fields take their defaults."""
    values: dict[str, Any] = {}
    for field in fields:
        if field.name not in _EXPECTED:
            raise L2NormError(f"there is no field named {field.name!r}")
        types, most, expected = _EXPECTED[field.name]
        if field.type.name not in types or not 1 <= field.size <= most:
            raise L2NormError(f"{field.name} must be {expected}")
        items = field.data.tolist()
        values[field.name] = tuple(items) if field.name == "axes" else items[0]
        if values.pop("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise L2NormError("format_version is not 1: this engine needs a newer l2norm")
    return spec.Attributes(**values)


def fields_to_store(attributes: spec.Attributes) -> list[Any]:
    """The format's version, then the fields that the ONNX parser fills from a node."""
    trt = tensorrt()
    values = FORMAT_VERSION, attributes.axes, *attributes.epsilons
    return [
        trt.PluginField(
            name, np.array(value, wide.lower(), ndmin=1), getattr(trt.PluginFieldType, wide)
        )
        for (name, ((wide, _), _, _)), value in zip(_EXPECTED.items(), values, strict=True)
    ]
