"""Puts our op in place of a model's normalisations while the model's own code runs.

A model that normalises is traced twice. The first trace gives every tensor as an output, so that
what the ONNX matcher finds in it can be tied to the model's calls of PyTorch. In the second, the
last call of each chain runs our op instead. Nothing reads the rest of the chain then, and autograd,
custom functions and hooks included, differentiates the model as it always would.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.exporter import weights
from l2norm.exporter.training.watching import Watcher, float_tensors
from l2norm.graph import Refusal, fuse_model, our_nodes, read_attributes
from l2norm.torch import internals, ops
from l2norm.torch.internals import tree_map_only, version
from l2norm.training.step import spelled_out
from l2norm.training.step.all_pairs import AllPairs

Operand = tuple[int, int]  # which call, and which of its floating-point tensors
Recipe = Callable[[dict[Operand, Tensor]], Tensor]


_ROOTS = re.compile(r"sqrt|pow|dist|(?<!batch_)(?<!layer_)(?<!group_)(?<!instance_)norm|cosine")
_GRAD_FN = Tensor.grad_fn.__get__  # type: ignore[union-attr]
_OURS = "_NormalizeBackward"
_DETACHING = {Tensor.detach, torch.detach, Tensor.data.__get__}  # type: ignore[attr-defined]


@dataclass
class Plan:
    functions: list[Any] = field(default_factory=list)  # what the first trace called
    recipes: dict[int, Recipe] = field(default_factory=dict)  # by the call that they replace
    operands: set[Operand] = field(default_factory=set)
    targets: dict[int, int] = field(default_factory=dict)  # the operand that a call overwrites
    refusals: list[Refusal] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class RootFinder(Watcher):
    """Watches a plain run. A model that takes no root needs no first trace."""

    found = False

    def see(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        is_whole_power = "pow" in name and isinstance(args[-1], int) if args else False
        if _ROOTS.search(name) and not is_whole_power:
            self.found = True


class _NumberedCalls(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.call = -1
        self._replacements = {**spelled_out.REPLACEMENTS, **AllPairs().replacements}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if get_proxy_mode() is None or func == _GRAD_FN:  # the tracer's or a hook's bookkeeping
            return func(*args, **kwargs or {})
        self.call += 1
        run = self._replacements.get(func, func)
        args, kwargs = tree_map_only(Tensor, self.seen_as, (args, kwargs or {}))
        return self.handle(func, lambda: run(*args, **kwargs), float_tensors((args, kwargs)))

    def seen_as(self, tensor: Tensor) -> Tensor:
        return tensor

    def handle(self, func: Any, run: Callable[[], Any], operands: list[Tensor]) -> Any:
        raise NotImplementedError


class Recorder(_NumberedCalls):
    """The first trace. Where a gradient is cut stands a `nan_to_num`, which ends any chain."""

    def __init__(self) -> None:
        super().__init__()
        self.copies: list[Tensor] = []
        self._functions: list[Any] = []
        self._copied: dict[tuple[Tensor, int], int] = {}
        self._operands: dict[int, Operand] = {}  # by copy: its first use
        self._results: dict[int, int] = {}  # by copy: the call that gave it
        self._targets: dict[int, int] = {}
        self._custom: dict[Tensor, Tensor] = {}  # a tensor with its own gradient -> its stand-in
        self._aliases: dict[Tensor, tuple[Tensor, int]] = {}  # stand-in -> (original, version)

    def seen_as(self, tensor: Tensor) -> Tensor:
        """A hook or an autograd function may keep a value and still change its gradient."""
        is_custom = isinstance(tensor.grad_fn, BackwardCFunction) and tensor.grad_fn.name() != _OURS
        if not (is_custom or internals.gradient_hooks(tensor)):
            return tensor
        if tensor not in self._custom:
            with torch.enable_grad():
                self._custom[tensor] = self._stand_in(tensor)
        return self._custom[tensor]

    def _stand_in(self, original: Tensor) -> Tensor:
        stand_in = original.nan_to_num()
        self._aliases[stand_in] = original, version(stand_in)
        return stand_in

    def _copy(self, tensor: Tensor) -> int:
        index = self._copied.setdefault((tensor, version(tensor)), len(self.copies))
        if index == len(self.copies):
            self.copies.append(tensor.clone())
        return index

    def handle(self, func: Any, run: Callable[[], Any], operands: list[Tensor]) -> Any:
        self._functions.append(func)
        copies = [self._copy(operand) for operand in operands]
        result = run()
        self._pass_on_changes()
        if not isinstance(result, Tensor) or not result.is_floating_point():
            return result
        for position, copy in enumerate(copies):
            self._operands.setdefault(copy, (self.call, position))
            if result is operands[position]:
                self._targets[self.call] = position
        if func in _DETACHING:
            return self._stand_in(result)
        loses_gradient = not torch.is_grad_enabled() or func is Tensor.detach_
        if loses_gradient and (func is Tensor.detach_ or any(t.requires_grad for t in operands)):
            return result.nan_to_num_() if self.call in self._targets else result.nan_to_num()
        if self._copy(result) not in copies:
            self._results[self._copy(result)] = self.call
        return result

    def _pass_on_changes(self) -> None:
        """`norm.data.clamp_(...)` changes the norm too."""
        for stand_in, (original, earlier) in self._aliases.items():
            if version(stand_in) != earlier:
                original.detach().nan_to_num_()
                self._aliases[stand_in] = original, version(stand_in)

    def plan(self, model: ir.Model) -> Plan:
        """Match in the export of a trace whose outputs are the loss, then `copies`."""
        values = list(model.graph.outputs[1:])
        while len(model.graph.outputs) > 1:
            model.graph.outputs.pop()
        RemoveUnusedNodesPass()(model)
        weights.hold(model, None)  # The weights are inputs already: what is left is constant.
        called = {node.name for node in our_nodes(model)}  # These have their gradient already.
        report = fuse_model(model, trainable=True)

        # Where calls share a value, the first one counts.
        results = {values[copy]: call for copy, call in reversed(self._results.items())}
        operands = {values[copy]: use for copy, use in reversed(self._operands.items())}
        plan, rewritten = (
            Plan(self._functions, targets=self._targets, refusals=report.refusals),
            {site.name for site in report.sites},
        )
        for node in (node for node in our_nodes(model) if node.name in rewritten):
            try:
                last = next(value for value in _and_products(node.outputs[0]) if value in results)
                earlier = {value: use for value, use in operands.items() if use[0] <= results[last]}
                plan.recipes[results[last]] = _recipe(last, earlier, plan.operands)
            except (StopIteration, LookupError):
                if node.name not in called:
                    plan.notes.append(f"{node.name!r} keeps PyTorch's chain of gradient nodes")
        return plan


def _and_products(value: ir.Value) -> Iterator[ir.Value]:
    """A factor that is no scale follows our node as a Mul."""
    yield value
    for node in value.consumers():
        if node.op_type == "Mul":
            yield from _and_products(node.outputs[0])


def _recipe(value: ir.Value, operands: dict[ir.Value, Operand], used: set[Operand]) -> Recipe:
    """How to compute a value of the fused graph from the operands of earlier calls."""
    if value in operands:
        used.add(operand := operands[value])
        return lambda kept: kept[operand]
    if (constant := ir.convenience.get_const_tensor(value)) is not None:
        return lambda kept: torch.tensor(constant.numpy())
    node = value.producer()
    if node is None:
        raise LookupError(value.name)
    operation = (
        _normalizer(node) if node.domain == spec.DOMAIN else {"Mul": torch.mul}[node.op_type]
    )
    parts = [_recipe(part, operands, used) for part in node.inputs if part is not None]
    return lambda kept: operation(*(part(kept) for part in parts))


def _normalizer(node: ir.Node) -> Callable[..., Tensor]:
    attributes = read_attributes(node)
    return lambda x, scale=None: ops.normalize(x, scale, (attributes.axes, *attributes.epsilons))


class Substituter(_NumberedCalls):
    """The second trace."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan
        self._kept: dict[Operand, Tensor] = {}

    def handle(self, func: Any, run: Callable[[], Any], operands: list[Tensor]) -> Any:
        if self._plan.recipes and self._plan.functions[self.call : self.call + 1] != [func]:
            raise L2NormError("the model runs other operators from one call to the next")
        for position, operand in enumerate(operands):
            if (self.call, position) in self._plan.operands:
                # A copy, since `x /= norm` overwrites x. The exporter drops it.
                self._kept[self.call, position] = operand.clone()
        if self.call not in self._plan.recipes:
            return run()
        result = self._plan.recipes[self.call](self._kept)
        if self.call in self._plan.targets:
            return operands[self._plan.targets[self.call]].copy_(result)
        return result
