"""Writing a step's graphs and tensors under the names of `step_format`."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import onnx_ir as ir

from l2norm.graph import tensors, to_proto
from l2norm.training import step_format
from l2norm.training.constants import make_constant
from l2norm.training.state_files import Arrays, StateFile, fingerprint_of, write_state


def write_files(
    folder: Path, models: Mapping[str, ir.Model], state: Arrays, frozen: Arrays
) -> None:
    """The frozen weights become constants of the graphs, whose bytes lie in one file."""
    fingerprint = fingerprint_of(frozen)
    write_state(StateFile(state, fingerprint), folder / step_format.INITIAL_STATE)
    constants = {name: ir.tensor(array, name=name) for name, array in frozen.items()}
    if frozen:
        file = step_format.frozen_file(fingerprint)
        for name, offset in write_state(StateFile(frozen, fingerprint), folder / file).items():
            if tensors.is_weight(constants[name]):
                constants[name] = tensors.external_like(constants[name], file, offset, folder)
    for name, model in models.items():
        make_constant(model, constants)
        model.metadata_props[step_format.FINGERPRINT] = step_format.hexadecimal(fingerprint)
        (folder / name).write_bytes(to_proto(model).SerializeToString())


def remove_earlier_files(folder: Path, written: Collection[str]) -> None:
    """Those of an earlier export, which would pass for part of this one."""
    graphs = folder / step_format.STEP_MODEL_1, folder / step_format.LOSS_MODEL
    for file in (*graphs, *folder.glob(step_format.FROZEN_FILES)):
        if file.name not in written:
            with suppress(OSError):  # It is absent, or on Windows a trainer still maps it.
                file.unlink()
