"""Where in the user's code something happened."""

import os
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

import torch

import l2norm
from l2norm.errors import L2NormError

_OURS = str(Path(l2norm.__file__).parent) + os.sep
_PYTORCHS = str(Path(torch.__file__).parent) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_CALLERS_OF_MODELS = {
    str(Path(_OURS, file)) for file in ("exporter/training/trial.py", "training/step/objective.py")
}


def is_installed(file: str) -> bool:
    """Whether it belongs to Python or to a package, and not to the user's own program."""
    return file.startswith((_OURS, _PYTORCHS, _STANDARD, "<frozen")) or "-packages" + os.sep in file


def is_model_code(file: str) -> bool:
    """Whether the file may hold a model: any but Python's, PyTorch's and our own."""
    is_pythons = file.startswith((_STANDARD, "<frozen")) and "-packages" + os.sep not in file
    return not (is_pythons or file.startswith((_OURS, _PYTORCHS, "<eval_with_key")))


def _innermost(frames: Iterable[tuple[FrameType, int]]) -> str:
    places: list[str] = []
    for frame, line in frames:
        file = frame.f_code.co_filename
        if file in _CALLERS_OF_MODELS:
            break
        if is_model_code(file) and not (places and is_installed(file)):
            places.append(f"{file}:{line}")
            if not is_installed(file):
                break
    return " at " + ", called from ".join(places) if places else ""


def here() -> str:
    """The model's line that is running now, as " at file:line", or else nothing."""
    frames = list(traceback.walk_stack(None))
    is_in_model = any(frame.f_code.co_filename in _CALLERS_OF_MODELS for frame, _ in frames)
    return _innermost(frames) if is_in_model else ""


def of_branch() -> str:
    """Like `here`, if the tracer is deciding a comparison of sizes for the model's own code."""
    is_asked = False
    for frame, line in traceback.walk_stack(None):
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        if function == "__bool__":
            is_asked = True
        elif is_asked or is_model_code(file):
            # The name goes into the graph, and the folders of the user's machine must not.
            return f" at {Path(file).name}:{line}" if is_asked and is_model_code(file) else ""
    return ""


@contextmanager
def blamed(failure: str) -> Iterator[None]:
    """Turn whatever the model's code raises into an error that gives its line."""
    try:
        yield
    except L2NormError:
        raise
    except Exception as error:
        place = _innermost(reversed(list(traceback.walk_tb(error.__traceback__))))
        summary = str(error).strip().split("\n\n")[0] or type(error).__name__
        raise L2NormError(f"{failure}{place}: {summary}") from error
