"""Keep a model and PyTorch as they were while the model runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch


@contextmanager
def preserved(model: object) -> Iterator[None]:
    """Lend the model copies of its buffers, and restore its attributes and the random generators.

    A forward pass may fill a cache, and the TorchScript exporter leaves every module in the root's
    mode. Parameters are too large to copy.
    """
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(gpus, device_type="cuda"), ExitStack() as undo:
        copies: dict[int, torch.Tensor] = {}
        for module in list(model.modules()) if isinstance(model, torch.nn.Module) else ():
            undo.callback(setattr, module, "training", module.training)
            undo.enter_context(mock.patch.dict(vars(module)))
            if isinstance(module._buffers, dict):  # A scripted module cannot gain buffers.
                undo.enter_context(mock.patch.dict(module._buffers))
            for name, buffer in list(module.named_buffers("", False, remove_duplicate=False)):
                undo.callback(setattr, module, name, buffer)
                setattr(module, name, copies.setdefault(id(buffer), buffer.clone()))
        yield
