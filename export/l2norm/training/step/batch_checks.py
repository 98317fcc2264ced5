"""Nodes that make a graph fail on a batch that PyTorch would reject.

ONNX cannot raise an error, but a Gather past the end does, and the runtime's message quotes the
node's name. So each check looks up the number of wrong elements in a table that holds only a zero,
and is named for its cause. Whatever adds that zero to itself has to wait for the check.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from l2norm.torch import internals

op: Any = opset18  # Its annotations describe eager tensors, not a graph's values.
Arguments = dict[str, Any]


@torch.library.custom_op("l2norm::zero_unless", mutates_args=())
def _zero_unless(wrong: Tensor, cause: str) -> Tensor:
    if wrong.any():
        raise ValueError(cause)
    return torch.zeros((), dtype=torch.int64)


_zero_unless.register_fake(lambda wrong, cause: wrong.new_empty((), dtype=torch.int64))


def _lookup(wrong: Any, cause: str) -> Any:
    count = op.ReduceSum(op.Cast(wrong, to=ir.DataType.INT64), keepdims=False)
    zero = op.Gather(op.Constant(value_ints=[0]), count)
    zero.producer().doc_string = cause
    return zero


TRANSLATIONS: dict[Any, Callable[..., Any]] = {torch.ops.l2norm.zero_unless.default: _lookup}


def name_for_causes(model: ir.Model) -> None:
    checks = [node for node in model.graph if node.op_type == "Gather" and node.doc_string]
    named = sum(str(node.name).startswith("check ") for node in model.graph)
    for number, node in enumerate(checks, named + 1):
        node.name, node.doc_string = f"check {number}: {node.doc_string}", None


_BY_LABEL = {"nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"}
_BY_ID = {"embedding", "_embedding_bag", "_embedding_bag_forward_only"}
_ALONG_AN_AXIS = {
    *("gather", "scatter", "scatter_add", "scatter_reduce"),
    *("index_select", "index_add", "index_copy", "index_reduce", "index_fill"),
}
_DIVISIONS = {"div", "floor_divide", "remainder", "fmod"}
_CHECKED = {*_BY_LABEL, *_BY_ID, *_ALONG_AN_AXIS, *_DIVISIONS, "index", "index_put", "take"}
_CHECKED |= {"binary_cross_entropy", "_assert_async"}


def _divides_integers(dividend: Any, divisor: Any) -> bool:
    return (
        isinstance(divisor, Tensor) and not torch.result_type(dividend, divisor).is_floating_point
    )


class Checks:
    """The checks of one trace."""

    def __init__(self) -> None:
        self._zeros: list[Tensor] = []  # of the checks that no operand waits for
        self._awaited: list[Tensor] = []

    def refuse(self, wrong: Tensor, cause: str) -> None:
        self._zeros.append(_zero_unless(wrong, cause))

    def after_all(self, tensor: Tensor) -> Tensor:
        """The tensor, once every check has passed. Its gradient waits for them too."""
        zeros = self._zeros + self._awaited
        return tensor * (1 + torch.stack(zeros).sum()).to(tensor.dtype) if zeros else tensor

    def kept_by(self, outputs: list[Tensor]) -> list[Tensor]:
        """The outputs, which now need any check that would otherwise leave the graph."""
        return [self.after_all(outputs[0]), *outputs[1:]] if self._zeros and outputs else outputs

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Check the operands of a forward pass."""
        with _Layers(self), _Operands(self):
            yield

    def checked(self, operand: Tensor, wrong: Tensor, cause: str) -> Tensor:
        """A wrong operand never reaches its operator, which might crash on it."""
        self._awaited.append(zero := _zero_unless(wrong, cause))
        return operand + zero.to(operand.dtype)

    def in_range(
        self, index: Tensor, count: Any, what: str, first: Any = 0, ignored: int | None = None
    ) -> Tensor:
        wide = index.long()
        wrong = (wide < first) | (wide >= count)
        wrong = wrong if ignored is None else wrong & (wide != ignored)
        is_known = isinstance(count, int)
        problem = f"is not in the range {first} to {count - 1}" if is_known else "is out of range"
        return self.checked(index, wrong, f"{what} {problem}")


class _Layers(TorchFunctionMode):
    """What PyTorch checks before it reaches an operator, and so not in a trace."""

    def __init__(self, checks: Checks) -> None:
        super().__init__()
        self._checks = checks

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.one_hot and args:
            classes = args[1] if args[1:] else kwargs.get("num_classes", -1)
            if not isinstance(classes, int) or classes > 0:
                args = self._checks.in_range(args[0], classes, "a label of one_hot"), *args[1:]
        return func(*args, **kwargs)


class _Operands(internals.TorchDispatchMode):
    """ONNX counts any negative index from the end, and some runtimes crash on a division by 0."""

    def __init__(self, checks: Checks) -> None:
        super().__init__()
        self._checks = checks

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.split(".")[0].removesuffix("_"), kwargs or {}
        if func.namespace == "aten" and name in _CHECKED:
            names = (argument.name for argument in internals.schema(func).arguments)
            given = dict(zip(names, args, strict=False))
            self._check(name, given, kwargs)
            args = given.values()
        return func(*args, **kwargs)

    def _check(self, name: str, given: Arguments, options: Arguments) -> None:
        """Replaces the operands in `given` that have to wait."""
        checks, x = self._checks, given.get("self", given.get("weight"))
        assert x is not None
        if name in _BY_LABEL:
            classes, ignored = x.shape[min(1, x.dim() - 1)], given.get("ignore_index")
            given["target"] = checks.in_range(given["target"], classes, "a label", 0, ignored)
        elif name in _BY_ID:
            given["indices"] = checks.in_range(given["indices"], x.shape[0], "an embedding's id")
            if (offsets := given.get("offsets")) is not None:
                ends = offsets.new_full((1,), given["indices"].shape[0])
                wrong = (offsets > torch.cat([offsets, ends])[1:]) | (offsets[0] != 0)
                cause = "a bag's offsets do not rise from 0 to at most the number of ids"
                given["offsets"] = checks.checked(offsets, wrong, cause)
        elif name in _ALONG_AN_AXIS or name == "take":
            count = x.shape[given["dim"]] if "dim" in given and x.dim() else x.numel()
            first = -count if name in ("take", "index_fill") else 0
            given["index"] = checks.in_range(given["index"], count, f"an index of {name}", first)
        elif name in ("index", "index_put"):
            indices = given["indices"]
            if all(i is None or i.dtype not in (torch.bool, torch.uint8) for i in indices):
                given["indices"] = [
                    None if index is None else checks.in_range(index, count, "an index", -count)
                    for index, count in zip(indices, x.shape, strict=False)
                ]
        elif name == "binary_cross_entropy":
            for role, p in ("an input", x), ("a target", given["target"]):
                checks.refuse(~((p >= 0) & (p <= 1)), f"{role} of BCELoss is not between 0 and 1")
        elif name == "_assert_async":
            checks.refuse(x == 0, given.get("assert_msg", "an assertion failed"))
        elif (name != "div" or options.get("rounding_mode")) and _divides_integers(
            x, given["other"]
        ):
            divisor = given["other"]
            given["other"] = checks.checked(divisor, divisor == 0, "an integer is divided by 0")
