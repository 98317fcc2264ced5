"""What the watchers of a trial run have in common."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from l2norm.errors import L2NormError
from l2norm.torch.internals import tree_leaves


class Watcher(TorchFunctionMode):
    """Sees each call of a PyTorch function before it runs."""

    def see(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        raise NotImplementedError

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        sets_data = func == torch.Tensor.data.__set__  # type: ignore[attr-defined]
        name = "set_" if sets_data else getattr(func, "__name__", "").split(".")[0]
        self.see(name, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def cannot_keep(what: str, reason: str) -> L2NormError:
    return L2NormError(f"trainable=True cannot keep {what}: {reason}")


def float_tensors(tree: Any) -> list[torch.Tensor]:
    """Those that can carry a gradient."""
    return [t for t in tree_leaves(tree) if isinstance(t, torch.Tensor) and t.is_floating_point()]


def autograd_nodes(starts: Iterable[Any]) -> set[Any]:
    """These nodes, and all that they pass a gradient to."""
    pending, seen = list(starts), set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
    return seen
