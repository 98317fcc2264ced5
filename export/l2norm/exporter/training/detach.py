"""Find where a model stops its gradient, which ONNX cannot express."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from l2norm.errors import L2NormError
from l2norm.exporter.places import here
from l2norm.exporter.training.watching import autograd_nodes, cannot_keep, float_tensors

_DETACHES = {"detach", "detach_", "detach.default", "detach_.default", "detach_copy.default"}
_SCRIPTED_DETACHES = ("aten::detach", "prim::data", "aten::set_grad_enabled")


def refuse_scripted(graph: Any) -> None:
    if any(graph.findAllNodes(kind) for kind in _SCRIPTED_DETACHES):
        raise _refusal(" in the scripted model")


def _refusal(where: str) -> L2NormError:
    return cannot_keep(
        f"the detach (or .data, or no_grad){where}",
        "ONNX has no way to stop a gradient, so training would compute another one than PyTorch. "
        "Remove it; to freeze parameters, set their requires_grad to False",
    )


class CutWatcher(TorchFunctionMode):
    """Maps each tensor to the stopped gradients behind it: autograd node -> where it was cut."""

    def __init__(self) -> None:
        super().__init__()
        self.cuts = WeakIdKeyDictionary()

    def refuse_any_before(self, outputs: list[torch.Tensor], model: torch.nn.Module) -> None:
        """Raise if an output depends on a value whose gradient was stopped."""
        # Stopping all of an input's gradient, as a frozen backbone does, changes no parameter's.
        differentiated = _sources(output.grad_fn for output in outputs) | set(model.parameters())
        for output in outputs:
            for origin, where in self.cuts.get(output, {}).items():
                if _sources([origin]) & differentiated:
                    raise _refusal(where)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        operands = float_tensors((args, kwargs))
        if name.endswith("_as") or name == "to":
            operands = operands[:1]  # The others lend only their shape or type.
        elif name.startswith("new_") or name.split(".")[0].endswith("_like"):
            operands = []
        cuts = {key: at for operand in operands for key, at in self.cuts.get(operand, {}).items()}
        if _stops_gradient(func, name, args):
            cuts.update({_origin(tensor): here() for tensor in operands if tensor.requires_grad})
        if name == "soft_margin_loss":  # It rejects a target that is tracked, as inputs are here.
            args = args[0], args[1].detach(), *args[2:]
        result = func(*args, **(kwargs or {}))
        for tensor in float_tensors(args[0] if name == "__setitem__" else result) if cuts else ():
            self.cuts[tensor] = cuts
        return result


def _stops_gradient(func: Callable[..., Any], name: str, args: Any) -> bool:
    return (
        name in _DETACHES
        or getattr(func, "__self__", None) is torch.Tensor.data
        or (name == "wrap_with_set_grad_enabled" and not args[0])
        # Our own operator's forward pass runs without autograd, and its gradient is exported.
        or (not torch.is_grad_enabled() and getattr(func, "namespace", "") != "l2norm")
    )


def _origin(tensor: torch.Tensor) -> Any:
    with torch.enable_grad():
        return tensor.grad_fn or tensor.view_as(tensor).grad_fn


def _sources(nodes: Iterable[Any]) -> set[torch.Tensor]:
    """The leaf tensors that these autograd nodes pass a gradient to."""
    return {node.variable for node in autograd_nodes(nodes) if hasattr(node, "variable")}
