"""A model and its inputs, from a .pt2 file or from a function that builds them."""

import importlib.util
import json
import os
import pickle
import re
import sys
import zipfile
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

import torch
from torch.export.pt2_archive import PT2ArchiveReader, constants

from l2norm.errors import L2NormError, failing_to
from l2norm.exporter.state import restored
from l2norm.file_kinds import HEAD_BYTES, refuse_other_kinds

_FILE_MODULE = "l2norm_source"
_PICKLED = (
    "it holds pickled objects or compiled code, which would run as it loads. "
    "If you trust the file, pass --allow-pickle"
)
_ADVICE = "save the model with torch.export.save, or name a module:function that builds it"


def load_source(source: str, *, allow_pickle: bool = False) -> tuple[Any, Any, dict[str, Any]]:
    """The model, its example arguments and any options for `export`."""
    # A colon with a folder after it belongs to a path, as in C:\model.pt2.
    if re.search(r":[^\\/]*$", source) and not Path(source).exists():
        return _call_builder(source)
    return _load_program(Path(source), allow_pickle), (), {}


def _call_builder(source: str) -> tuple[Any, Any, dict[str, Any]]:
    where, _, name = source.rpartition(":")
    try:
        built = attrgetter(name)(_import(where))()
    except (Exception, SystemExit) as error:
        raise L2NormError(f"calling {source} failed: {type(error).__name__}: {error}") from error
    match built:
        case torch.export.ExportedProgram():
            return built, (), {}
        case (torch.nn.Module() | torch.export.ExportedProgram() as model, args):
            return model, args, {}
        case (torch.nn.Module() | torch.export.ExportedProgram() as model, args, dict(options)):
            return model, args, options
    raise L2NormError(
        f"{source} must return (model, inputs) or (model, inputs, export options), "
        f"not {type(built).__name__}"
    )


def _import(where: str) -> ModuleType:
    if not where.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(where)
    # Import by path, since the file's name may be taken or may not be a valid module name.
    sys.path.insert(0, str(Path(where).resolve().parent))
    specification = importlib.util.spec_from_file_location(_FILE_MODULE, where)
    assert specification is not None
    assert specification.loader is not None
    module = sys.modules[_FILE_MODULE] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def _load_program(path: Path, allow_pickle: bool) -> torch.export.ExportedProgram:
    with failing_to("read", path, Exception), path.open("rb") as file, restored(os.environ):
        _refuse_other_formats(file)
        if not allow_pickle:
            _refuse_pickled_payloads(file)
            # torch.export.load tries again with the full unpickler when the safe one refuses.
            os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
        file.seek(0)
        try:
            return torch.export.load(file)
        except pickle.UnpicklingError as error:
            raise L2NormError(_PICKLED) from error


def _refuse_other_formats(file: BinaryIO) -> None:
    head = file.read(HEAD_BYTES)
    if not head.startswith(b"PK"):
        refuse_other_kinds(head, _ADVICE)
        raise L2NormError("it is not a .pt2 file")
    if not zipfile.is_zipfile(file):
        raise L2NormError("it is truncated")
    with zipfile.ZipFile(file) as archive:
        if not any(name.endswith("/archive_format") for name in archive.namelist()):
            raise L2NormError(f"it is a checkpoint or another archive, not a .pt2 file: {_ADVICE}")


def _refuse_pickled_payloads(file: BinaryIO) -> None:
    """Refuse the pickles that PyTorch would open without going through torch.load."""
    file.seek(0)
    with PT2ArchiveReader(file) as archive:
        for name in archive.get_file_names():
            if name.startswith(constants.AOTINDUCTOR_DIR):
                raise L2NormError(_PICKLED)
            if name.lower().endswith("_constants_config.json"):
                payloads = json.loads(archive.read_string(name))["config"].values()
                prefix = constants.TENSOR_CONSTANT_FILENAME_PREFIX
                if not all(payload["path_name"].startswith(prefix) for payload in payloads):
                    raise L2NormError(_PICKLED)
