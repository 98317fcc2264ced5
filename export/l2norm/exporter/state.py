"""Keep a model and PyTorch as they were while the model runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def preserved(model: object) -> Iterator[None]:
    """Lend the model copies of its buffers, and restore its modes and the random generators.

    The TorchScript exporter would leave every module in the root's mode.
    """
    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    modes = [module.training for module in modules]
    buffers = [(module, *named) for module in modules for named in module.named_buffers("", False)]
    copies = {id(buffer): buffer.clone() for _, _, buffer in buffers}
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        for module, name, buffer in buffers:
            setattr(module, name, copies[id(buffer)])
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode
