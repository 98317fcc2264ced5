"""The plugin's fields. Engines hold them, and plugin/tensorrt/fields.cc has the same layout."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.trt.installation import tensorrt

# A plugin that knows only format 1 would read a channels-last tensor as a linear one.
FORMAT_VERSION = 2
# Its creators set `channels_last`. Were that a declared field, the parser would warn of each node
# that lacks it.
CHANNELS_LAST_NAMESPACE = f"{spec.DOMAIN}.channels_last"

# Either width will do: the parser narrows ONNX's integers, whatever type a field declares.
_INTEGERS, _FLOATS = ("INT64", "INT32"), ("FLOAT64", "FLOAT32")
_EXPECTED = {
    "format_version": (_INTEGERS, 1, "one integer"),
    "axes": (_INTEGERS, 8, "1 to 8 integers"),
    **dict.fromkeys(spec.EPSILONS, (_FLOATS, 1, "one float")),
    "channels_last": (_INTEGERS, 1, "one integer"),
}


class Settings(NamedTuple):
    attributes: spec.Attributes = spec.Attributes()
    # Not 0 to refuse the linear format where a channels-last one fits.
    channels_last: int = 0


def read_fields(fields: Iterable[Any]) -> Settings:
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
        if not 1 <= values.pop("format_version", 1) <= FORMAT_VERSION:
            raise L2NormError("format_version is not 1 or 2: this engine needs a newer l2norm")
    channels_last = values.pop("channels_last", 0)
    return Settings(spec.Attributes(**values), channels_last)


def fields_to_store(settings: Settings) -> list[Any]:
    """The format's version, the fields that the ONNX parser fills, and `channels_last`."""
    trt, (attributes, channels_last) = tensorrt(), settings
    values = FORMAT_VERSION, attributes.axes, *attributes.epsilons, channels_last
    return [
        trt.PluginField(
            name, np.array(value, wide.lower(), ndmin=1), getattr(trt.PluginFieldType, wide)
        )
        for (name, ((wide, _), _, _)), value in zip(_EXPECTED.items(), values, strict=True)
    ]
