"""What the two models' inputs accept, which no run on one set of inputs can show."""

from collections.abc import Iterator

import onnx_ir as ir

from l2norm.errors import L2NormError
from l2norm.inputs import in_order_of, is_fixed, required_inputs


def input_differences(model: ir.Model, original: ir.Model) -> Iterator[str]:
    """A note for each input that is declared with another type, or takes other shapes."""
    ours, theirs = required_inputs(model), required_inputs(original)
    if len(ours) != len(theirs):
        raise L2NormError(f"the models take different inputs: {list(ours)} and {list(theirs)}")
    for (name, value), twin in zip(ours.items(), in_order_of(list(ours), theirs), strict=True):
        if value.dtype != twin.dtype:
            yield f"the input {name!r} takes {value.dtype}, and the original's takes {twin.dtype}"
        if _sizes(value) != _sizes(twin):
            is_wider = _takes_all_of(_sizes(value), _sizes(twin))
            effect = (
                "its other shapes were not compared"
                if is_wider
                else "it rejects inputs that the original takes"
            )
            yield (
                f"the input {name!r} takes {_describe(value)}, and the original's takes "
                f"{_describe(twin)}: {effect}"
            )


def _sizes(value: ir.Value) -> list[object] | None:
    return None if value.shape is None else [n if is_fixed(n) else None for n in value.shape]


def _takes_all_of(ours: list[object] | None, theirs: list[object] | None) -> bool:
    if ours is None or theirs is None or len(ours) != len(theirs):
        return ours is None
    return all(size in (None, other) for size, other in zip(ours, theirs, strict=True))


def _describe(value: ir.Value) -> str:
    if value.shape is None:
        return "any shape"
    sizes = (f"{n}" if is_fixed(n) else "any" for n in value.shape)
    return f"the shape [{', '.join(sizes)}]"
