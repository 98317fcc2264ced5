"""Find Python code in the backward pass, or after it, that a graph would leave out.

A step traces the backward pass with its hooks. For the training API, ONNX Runtime builds its own.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import RemovableHandle

from l2norm.errors import L2NormError
from l2norm.exporter.places import here
from l2norm.exporter.training.watching import Watcher, autograd_nodes, cannot_keep
from l2norm.torch import internals

_REASON = (
    "ONNX Runtime derives the backward pass from the forward graph, and would leave it out. "
    "Remove it, or use l2norm.training.export_step"
)


class HookWatcher(Watcher):
    def see(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        if name in ("register_hook", "register_post_accumulate_grad_hook"):
            raise cannot_keep(f"the gradient hook{here()}", _REASON)


def refuse_hooks_after_backward(
    parameters: Mapping[str, torch.Tensor], optimizer: torch.optim.Optimizer | None = None
) -> None:
    """Neither way of training can run these."""
    for name, parameter in parameters.items():
        if internals.has_accumulation_hooks(parameter):
            raise L2NormError(
                f"{name!r} has a hook from register_post_accumulate_grad_hook, which a graph "
                f"cannot run: remove that hook on {name!r}. export_step follows register_hook"
            )
    if optimizer is None:
        return
    step = vars(optimizer).get("step")
    if internals.has_step_hooks(optimizer) or (step and not hasattr(step, "_wrapped_by_lr_sched")):
        raise L2NormError(
            "the optimizer has step hooks, or its step was replaced, and the export would follow "
            "PyTorch's own: export with a plain optimizer"
        )


def refuse_custom_backward(model: torch.nn.Module, outputs: list[torch.Tensor]) -> None:
    refuse_hooks_after_backward(parameters := dict(model.named_parameters()))
    for name, parameter in parameters.items():
        if parameter.requires_grad and internals.gradient_hooks(parameter):
            raise cannot_keep(f"the gradient hook on {name!r}", _REASON)
    # A module's backward hooks of every kind end up on these nodes.
    for node in autograd_nodes(output.grad_fn for output in outputs):
        kind = type(node).__name__
        if _has_hooks(node.register_hook) or _has_hooks(node.register_prehook):
            raise cannot_keep(f"a backward hook on a module, or on the node {kind}", _REASON)
        if isinstance(node, BackwardCFunction) and not _is_ours(node):
            function = kind.removesuffix("Backward")
            raise cannot_keep(f"the backward() of the autograd function {function}", _REASON)


def _has_hooks(register: Callable[..., RemovableHandle]) -> bool:
    """PyTorch does not list hooks, but the handle of a new one leads to the others."""
    with register(lambda *_: None) as handle:
        return len(handle.hooks_dict_ref() or ()) > 1


def _is_ours(node: Any) -> bool:
    return "l2norm" in type(node).__name__ or node._forward_cls.__module__.startswith("l2norm.")
