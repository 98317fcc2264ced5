"""Reaching a model's tensors without loading them."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx_ir as ir

from l2norm.errors import L2NormError
from l2norm.graph.nodes import all_graphs

Slot = tuple[ir.TensorProtocol, Callable[[ir.TensorProtocol], object]]

_SMALL_BYTES = 1024  # runtimes read shapes and axes from the model file only
_CHUNK_BYTES = 2**23


def stored_bytes(tensor: ir.TensorProtocol) -> int:
    """The size that a tensor would have as external data; strings cannot be external."""
    return 0 if tensor.dtype == ir.DataType.STRING else tensor.nbytes


def is_weight(tensor: ir.TensorProtocol) -> bool:
    """Whether a tensor is large enough to keep outside the model file."""
    return stored_bytes(tensor) > _SMALL_BYTES


def is_weight_in(folder: Path, tensor: ir.TensorProtocol) -> bool:
    """Whether a model in this folder can point at the tensor where it lies."""
    if not (isinstance(tensor, ir.ExternalTensor) and is_weight(tensor)):
        return False
    _refuse_outside(tensor)
    return folder.samefile(Path(tensor.base_dir))


def _refuse_outside(tensor: ir.ExternalTensor) -> None:
    if not Path(tensor.path).resolve().is_relative_to(Path(tensor.base_dir).resolve()):
        raise L2NormError(f"the external data {tensor.location!r} is outside the model's folder")


def tensor_slots(model: ir.Model) -> Iterator[Slot]:
    """Each initializer and tensor attribute, with a function that puts another in its place."""

    def set_attribute(node: ir.Node, name: str, tensor: ir.TensorProtocol) -> None:
        node.attributes[name] = ir.AttrTensor(name, tensor)

    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield value.const_value, partial(setattr, value, "const_value")
        for node in graph:
            for name, attribute in node.attributes.items():
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    yield attribute.value, partial(set_attribute, node, name)


def external_like(
    tensor: ir.TensorProtocol, location: str, offset: int | None, base_dir: Path | str = ""
) -> ir.ExternalTensor:
    """A tensor with the same description, whose bytes are in this file."""
    return ir.ExternalTensor(
        location,
        offset,
        tensor.nbytes,
        tensor.dtype,
        shape=ir.Shape(tensor.shape.numpy()),
        name=tensor.name or "",
        doc_string=tensor.doc_string,
        metadata_props=dict(tensor.metadata_props),
        base_dir=base_dir,
    )


def copy_bytes(tensor: ir.TensorProtocol, target: BinaryIO) -> None:
    """Write a tensor's bytes, holding at most a chunk of an external one in memory."""
    if not isinstance(tensor, ir.ExternalTensor):
        target.write(tensor.tobytes())
        return
    _refuse_outside(tensor)
    # ExternalTensor.tofile refuses hard links, which caches and data version control make.
    with Path(tensor.path).open("rb") as source:
        source.seek(tensor.offset or 0)
        for start in range(0, tensor.nbytes, _CHUNK_BYTES):
            wanted = min(_CHUNK_BYTES, tensor.nbytes - start)
            if target.write(source.read(wanted)) != wanted:
                raise L2NormError(f"the external data {tensor.path!r} is truncated")


def clone_bytes(tensor: ir.TensorProtocol, target: BinaryIO) -> bool:
    """True if Linux copied the external tensor for us, which on Btrfs or XFS takes no space."""
    if not (isinstance(tensor, ir.ExternalTensor) and hasattr(os, "copy_file_range")):
        return False
    _refuse_outside(tensor)
    done = 0
    with Path(tensor.path).open("rb") as source, suppress(OSError):  # as between two disks
        starts = (tensor.offset or 0, target.tell())
        while done < tensor.nbytes and (
            copied := os.copy_file_range(
                source.fileno(), target.fileno(), tensor.nbytes - done, *(s + done for s in starts)
            )
        ):
            done += copied
    return done == tensor.nbytes


def read_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The tensor in memory."""
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    copy_bytes(tensor, data := BytesIO())
    proto = ir.serde.serialize_tensor(tensor)
    proto.ClearField("external_data")
    proto.ClearField("data_location")
    proto.raw_data = data.getvalue()
    return ir.serde.deserialize_tensor(proto)


def read_array(tensor: ir.TensorProtocol) -> np.ndarray:
    """ExternalTensor.numpy would keep its file mapped, which on Windows locks the file."""
    if not isinstance(tensor, ir.ExternalTensor) or tensor.dtype.bitwidth < 8:
        return read_tensor(tensor).numpy()
    copy_bytes(tensor, data := BytesIO())
    return np.frombuffer(data.getvalue(), tensor.dtype.numpy()).reshape(tensor.shape.numpy())
