"""onnxruntime-training's generator, kept to its folder, kept quiet and taught our operators.

It has no hooks, so a few of its names are replaced while it runs. They cannot change under us:
1.19.2 is its last release.
"""

import importlib.util
import io
import logging
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from l2norm import ort
from l2norm.errors import L2NormError, MissingExtraError

if not importlib.util.find_spec("onnxruntime.training"):
    raise MissingExtraError(
        "generate_artifacts needs onnxruntime-training-cpu, which shares its import name with the "
        "installed onnxruntime: install l2norm with its 'train' extra in an environment of its "
        "own. l2norm.training.export_step works with this one"
    )

from onnxruntime import SessionOptions
from onnxruntime.tools import convert_onnx_models_to_ort as converter
from onnxruntime.training import artifacts
from onnxruntime.training.onnxblock import Block
from onnxruntime.training.onnxblock import _training_graph_utils as graphs

from l2norm.training.artifacts import gradients, preparation

generate_artifacts = artifacts.generate_artifacts

_ONE_AT_A_TIME = threading.Lock()  # Upstream keeps the model that it builds in a global.
_STDERR = 2
_CAUSES = {
    r"gradient builder has not been registered: ?(\w+) for node (.*)": (
        "ONNX Runtime training has no gradient for {0}, the operator of node {1!r}. "
        "l2norm.training.export_step uses PyTorch's gradients instead"
    ),
    r"^'(.*)_grad'$|partial derivative for '(.*)' as it's unreachable": (
        "the loss does not depend on {0!r}: take it out of requires_grad"
    ),
    r"not implemented for CUDA Pow's input exponent": (
        "ONNX Runtime training has no gradient for the exponent of Pow: freeze it, or use "
        "l2norm.training.export_step"
    ),
    r"failed to find NodeArg by name: (.*)_grad": (
        "no gradient reaches {0!r}, which the model reads only as a setting, such as an "
        "epsilon: take it out of requires_grad"
    ),
}


def check_kernels(path: Path, library: Path | None) -> None:
    """Some gradient nodes have no CPU kernel, which would otherwise show only on the device."""
    options = SessionOptions()
    if library:
        options.register_custom_ops_library(str(library))
    ort.session(path, options)


def convert_to_ort_format(path: Path, library: Path | None) -> None:
    converter.convert_onnx_models_to_ort(
        path, path.parent, [converter.OptimizationStyle.Fixed], custom_op_library_path=library
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """The native code logs straight to the descriptor. A failure comes as an exception anyway."""
    sys.stderr.flush()
    with ExitStack() as undo:
        undo.callback(os.close, saved := os.dup(_STDERR))
        undo.callback(os.dup2, saved, _STDERR)
        os.dup2(undo.enter_context(Path(os.devnull).open("wb")).fileno(), _STDERR)
        undo.enter_context(redirect_stdout(io.StringIO()))
        undo.enter_context(redirect_stderr(io.StringIO()))
        # With no handler there, logging.info() would configure the application's root logger.
        logging.root.addHandler(handler := logging.NullHandler())
        undo.callback(logging.root.removeHandler, handler)
        yield


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (L2NormError, OSError):
        raise
    except Exception as error:  # Its errors share no narrower base.
        for pattern, message in _CAUSES.items():
            if found := re.search(pattern, str(error)):
                raise L2NormError(message.format(*filter(None, found.groups()))) from error
        raise L2NormError(f"ONNX Runtime training cannot use the model: {error}") from error


def _replacements(scratch: Path) -> list[tuple[Any, str, Callable[..., Any]]]:
    """Owner, name, and a function that takes the original and then its arguments."""

    def redirect(block: Block) -> None:
        """It writes, and when it is collected deletes, a temp.onnx in the current folder."""
        block.temp_onnx_file_path = str(scratch / "temp.onnx")
        # ONNX refuses a name that exists in the current folder, wherever it is to be written.
        block.temp_external_data_file_name = f"{scratch.name}.data"

    def create_block(create: Callable[..., None], block: Block, *args: Any, **kwargs: Any) -> None:
        create(block, *args, **kwargs)
        redirect(block)

    def call_block(call: Callable[..., Any], block: Block, *args: Any, **kwargs: Any) -> Any:
        redirect(block)  # The caller's loss was created before we came.
        return call(block, *args, **kwargs)

    def with_kernels(create: Callable[..., Any], *args: Any) -> Any:
        return ort.register(create(*args))

    def with_gradients(build: Callable[..., Any], model: Any, *args: Any) -> Any:
        return gradients.differentiate(model, lambda prepared: build(prepared, *args))

    def with_mended_values(move: Callable[..., None], model: Any, *args: Any) -> None:
        move(model, *args)  # The loss is in the model by now, and this takes the weights out.
        preparation.mend_values(model)

    def with_mends(optimise: Callable[..., Any], model: bytes, trained: Any, *args: Any) -> Any:
        return optimise(preparation.with_sound_gradients(model, trained), trained, *args)

    return [
        (Block, "__init__", create_block),
        (Block, "__call__", call_block),
        (graphs, "SessionOptions", with_kernels),
        (converter, "_create_session_options", with_kernels),
        (graphs, "_move_initializers_to_inputs", with_mended_values),
        (graphs, "get_optimized_model", with_mends),
        (graphs, "_gradient_model_for", with_gradients),
    ]


def _around(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: wrapper(original, *args, **kwargs)


@contextmanager
def contained(folder: Path) -> Iterator[Path]:
    """Call upstream inside this. It yields a scratch folder within `folder`."""
    with _ONE_AT_A_TIME, ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder))).resolve()
        for owner, name, wrapper in _replacements(scratch):
            stack.callback(setattr, owner, name, original := getattr(owner, name))
            setattr(owner, name, _around(original, wrapper))
        with _explained(), _quiet():
            yield scratch
