"""Where in the user's code something happened."""

import os
import re
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

import torch

import l2norm
from l2norm.errors import L2NormError

_OURS = str(Path(l2norm.__file__).parent) + os.sep
_PYTORCHS = str(Path(torch.__file__).parent) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_TRACERS_PACKAGES = {"torch", "sympy", "onnxscript", "onnx_ir"}
_CALLED_FROM = ", called from "
_CALLERS_OF_MODELS = {
    str(Path(_OURS, file)) for file in ("exporter/training/trial.py", "training/step/objective.py")
}


def is_installed(file: str) -> bool:
    """Whether it belongs to Python or to a package, and not to the user's own program."""
    return file.startswith((_OURS, _PYTORCHS, _STANDARD, "<frozen")) or "-packages" + os.sep in file


def is_model_code(frame: FrameType) -> bool:
    """Whether it may run a model: any code but Python's, the tracer's and our own."""
    file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
    if module.split(".")[0] in _TRACERS_PACKAGES or (file == "<string>" and module != "__main__"):
        return False
    is_pythons = file.startswith((_STANDARD, "<frozen")) and "-packages" + os.sep not in file
    return not (is_pythons or file.startswith((_OURS, _PYTORCHS, "<eval_with_key")))


def _innermost(frames: Iterable[tuple[FrameType, int]]) -> str:
    """A model that only joins PyTorch's layers has no line, so the layer stands for it."""
    places: list[str] = []
    layer = ""
    for frame, line in frames:
        file = frame.f_code.co_filename
        if file in _CALLERS_OF_MODELS:
            break
        if not layer and frame.f_code.co_name == "forward" and "self" in frame.f_locals:
            layer = f" in {type(frame.f_locals['self']).__name__}"
        if is_model_code(frame) and not (places and is_installed(file)):
            places.append(f"{file}:{line}")
            if not is_installed(file):
                break
    return " at " + _CALLED_FROM.join(places) if places else layer


def here() -> str:
    """The model's line that is running now, as " at file:line", or else nothing."""
    frames = list(traceback.walk_stack(None))
    is_in_model = any(frame.f_code.co_filename in _CALLERS_OF_MODELS for frame, _ in frames)
    return _innermost(frames) if is_in_model else ""


def without_folders(text: str) -> str:
    """For what goes into a graph, which must not tell of the user's machine."""
    return re.sub(r"(?:(?<= at )|(?<=, called from ))(?:(?!:\d).)*[/\\](?=[^/\\]*:\d)", "", text)


@contextmanager
def blamed(failure: str, latest: Callable[[], str] = str, advice: str = "") -> Iterator[None]:
    """Turn whatever the model's code raises into an error that gives its line.

    `latest` gives the line where the traceback has none, as in a backward pass.
    """
    try:
        yield
    except L2NormError:
        raise
    except Exception as error:
        place = _innermost(reversed(list(traceback.walk_tb(error.__traceback__)))) or latest()
        summary = str(error).strip().split("\n\n")[0] or type(error).__name__
        raise L2NormError(f"{failure}{place}: {summary.rstrip('.')}{advice}") from error
