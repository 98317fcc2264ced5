"""Keep a model and PyTorch as they were while the model runs."""

from collections.abc import Iterator, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from l2norm.torch.internals import buffer_table


@contextmanager
def restored(mapping: MutableMapping[str, Any]) -> Iterator[None]:
    """Undo at the end whatever was added, changed or removed."""
    before = dict(mapping)
    try:
        yield
    finally:
        for key in mapping.keys() - before.keys():
            del mapping[key]
        mapping.update(before)


def same_random_numbers() -> AbstractContextManager[None]:
    """Restore PyTorch's random generators at the end."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    return torch.random.fork_rng(gpus, device_type="cuda")


@contextmanager
def preserved(model: object) -> Iterator[None]:
    """Lend the model copies of its buffers, and restore its attributes and the random generators.

    A forward pass may fill a cache, and the TorchScript exporter leaves every module in the root's
    mode. Parameters are too large to copy.
    """
    with same_random_numbers(), ExitStack() as undo:
        copies: dict[int, torch.Tensor] = {}
        for module in list(model.modules()) if isinstance(model, torch.nn.Module) else ():
            undo.callback(setattr, module, "training", module.training)
            undo.enter_context(restored(vars(module)))
            if isinstance(buffers := buffer_table(module), dict):  # A scripted one cannot gain any.
                undo.enter_context(restored(buffers))
            for name, buffer in list(module.named_buffers("", False, remove_duplicate=False)):
                undo.callback(setattr, module, name, buffer)
                setattr(module, name, copies.setdefault(id(buffer), buffer.clone()))
        yield
