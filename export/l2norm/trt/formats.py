"""The memory formats that a layer takes for X. plugin/tensorrt/formats.cc has the same rules."""

from collections.abc import Sequence

from l2norm.trt.fields import Settings

# By rank: the unpadded format, and the one that pads the channels to a multiple of 8.
_CHANNELS_LAST = {4: ("HWC", "HWC8"), 5: ("DHWC", "DHWC8")}


def is_on_channels(axes: Sequence[int], rank: int | None) -> bool:
    """Whether the axes are the channels of an image or a volume. If the rank is None: may be."""
    ranks = (known for known in _CHANNELS_LAST if rank in (known, None))
    return any(tuple(axes) in ((1,), (1 - known,)) for known in ranks)


def formats_taken(settings: Settings, shape: Sequence[int]) -> list[str]:
    """Names of `TensorFormat`. A dynamic size in `shape` is -1."""
    if not is_on_channels(settings.attributes.axes, len(shape)):
        return ["LINEAR"]
    unpadded, padded = _CHANNELS_LAST[len(shape)]
    if settings.channels_last:
        return [unpadded]
    return ["LINEAR", unpadded, padded] if shape[1] % 8 == 0 else ["LINEAR", unpadded]


def is_channels_last(settings: Settings, shape: Sequence[int], format_name: str) -> bool:
    """Whether the normalised axis lies last in memory, although it is not last in the shape."""
    return format_name != "LINEAR" or "LINEAR" not in formats_taken(settings, shape)
