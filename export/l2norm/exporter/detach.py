"""Find where a model stops its gradient, which ONNX cannot express."""

import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from l2norm.errors import L2NormError
from l2norm.exporter.state import preserved

_DETACHES = {"detach", "detach_", "detach.default", "detach_.default", "detach_copy.default"}
_SCRIPTED_DETACHES = ("aten::detach", "prim::data", "aten::set_grad_enabled")


def refuse_cut_gradients(model: Any, args: Any, kwargs: dict[str, Any] | None) -> None:
    """Run the model once, and raise if an output depends on a value whose gradient was stopped."""
    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        graph: Any = model.inlined_graph
        if any(graph.findAllNodes(kind) for kind in _SCRIPTED_DETACHES):
            raise _refusal("in the scripted model")
        return
    if isinstance(model, torch.export.ExportedProgram):
        (args, kwargs), model = model.example_inputs or (args, kwargs), model.module()
    else:  # As torch.onnx.export reads them.
        args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
        if args and isinstance(args[-1], dict) and not kwargs:
            args, kwargs = args[:-1], args[-1]

    with preserved(model), torch.enable_grad():
        args, kwargs = tree_map_only(torch.Tensor, _tracked_copy, (args, kwargs or {}))
        with _CutWatcher() as watcher:
            outputs = _tensors(model(*args, **kwargs))

    # Stopping all of an input's gradient, as a frozen backbone does, changes no parameter's.
    differentiated = _sources(output.grad_fn for output in outputs) | set(model.parameters())
    for output in outputs:
        for origin, place in watcher.cuts.get(output, {}).items():
            if _sources([origin]) & differentiated:
                raise _refusal(place)


def _refusal(place: str) -> L2NormError:
    return L2NormError(
        f"trainable=True cannot keep the detach (or .data, or no_grad) {place}: ONNX has no way "
        "to stop a gradient, so training would compute another one than PyTorch. Remove it; to "
        "freeze parameters, set their requires_grad to False"
    )


class _CutWatcher(TorchFunctionMode):
    """Maps each tensor to the stopped gradients behind it: autograd node -> where it was cut."""

    def __init__(self) -> None:
        super().__init__()
        self.cuts = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        operands = _tensors((args, kwargs))
        if name.endswith("_as") or name == "to":
            operands = operands[:1]  # The others lend only their shape or type.
        elif name.startswith("new_") or name.split(".")[0].endswith("_like"):
            operands = []
        cuts = {key: at for operand in operands for key, at in self.cuts.get(operand, {}).items()}
        if _stops_gradient(func, name, args):
            cuts.update({_origin(tensor): _place() for tensor in operands if tensor.requires_grad})
        result = func(*args, **(kwargs or {}))
        for tensor in _tensors(args[0] if name == "__setitem__" else result) if cuts else ():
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


def _tensors(tree: Any) -> list[torch.Tensor]:
    """Those that can carry a gradient."""
    return [t for t in tree_leaves(tree) if isinstance(t, torch.Tensor) and t.is_floating_point()]


def _tracked_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.is_floating_point()).clone()


def _origin(tensor: torch.Tensor) -> Any:
    with torch.enable_grad():
        return tensor.grad_fn or tensor.view_as(tensor).grad_fn


def _sources(nodes: Iterable[Any]) -> set[torch.Tensor]:
    """The leaf tensors that these autograd nodes pass a gradient to."""
    pending, seen = list(nodes), set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
    return {node.variable for node in seen if hasattr(node, "variable")}


def _place() -> str:
    """The innermost line of the user's code."""
    libraries = (str(Path(torch.__file__).parent), __file__)
    for frame, line in traceback.walk_stack(None):
        if not frame.f_code.co_filename.startswith(libraries):
            return f"at {frame.f_code.co_filename}:{line}"
    return "in the model"
