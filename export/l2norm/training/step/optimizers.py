"""The state and the update rules of `torch.optim`'s SGD, Adam and AdamW, the rules in ONNX."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from l2norm.errors import L2NormError
from l2norm.graph.nodes import Builder

Values = dict[str, ir.Value]


@dataclass(frozen=True)
class Scalars:
    """Float64 values of the graph."""

    rate: ir.Value
    count: ir.Value  # of steps, this one included
    factor: ir.Value  # for the gradients, from averaging and clipping


class Rule:
    """One step of the weights that share options, a step count and a type.

    Each operation on a weight is a pass over its memory, so the scalars are combined here, once.
    """

    def __init__(
        self, op: Builder, options: Mapping[str, Any], scalars: Scalars, dtype: ir.DataType
    ) -> None:
        self._op, self._options, self._dtype = op, options, dtype
        self._decay = float(options["weight_decay"])
        self._factor = op("Neg", scalars.factor) if options["maximize"] else scalars.factor
        self._shrinkage = op("Sub", 1.0, op("Mul", scalars.rate, self._decay))
        self._rate = scalars.rate
        self._prepare(scalars)

    def _with_scalar(self, op_type: str, tensor: ir.Value, scalar: ir.Value | float) -> ir.Value:
        return self._op(op_type, tensor, self._op("Cast", scalar, to=self._dtype))

    def _times(self, tensor: ir.Value, scalar: ir.Value | float) -> ir.Value:
        return self._with_scalar("Mul", tensor, scalar)

    def apply(self, weight: ir.Value, gradient: ir.Value, slots: Values) -> ir.Value:
        """The new weight. `slots` takes up the new slots."""
        factor: ir.Value | float = self._factor
        if self._decay and self._options.get("decoupled_weight_decay"):
            weight = self._times(weight, self._shrinkage)
        elif self._decay:
            decay = self._times(weight, self._decay)
            gradient, factor = self._op("Add", self._times(gradient, factor), decay), 1.0

        def scaled(share: ir.Value | float) -> ir.Value:
            return self._times(gradient, self._op("Mul", factor, share))

        return self._op("Sub", weight, self._change(scaled, slots))

    def _prepare(self, scalars: Scalars) -> None:
        raise NotImplementedError

    def _change(self, gradient_times: Callable[[Any], ir.Value], slots: Values) -> ir.Value:
        raise NotImplementedError

    def _average(self, slots: Values, slot: str, kept: float, added: ir.Value) -> ir.Value:
        slots[slot] = self._op("Add", self._times(slots[slot], kept), added)
        return slots[slot]


class _Sgd(Rule):
    def _prepare(self, scalars: Scalars) -> None:
        op = self._op
        is_after_the_first = op("Min", op("Sub", scalars.count, 1.0), 1.0)
        dampening = op("Mul", is_after_the_first, float(self._options["dampening"]))
        self._share = op("Sub", 1.0, dampening)

    def _change(self, gradient_times: Callable[[Any], ir.Value], slots: Values) -> ir.Value:
        if not (momentum := float(self._options["momentum"])):
            return gradient_times(self._rate)
        added = gradient_times(self._share)
        velocity = self._average(slots, "momentum_buffer", momentum, added)
        if self._options["nesterov"]:  # PyTorch allows no dampening with it.
            velocity = self._op("Add", added, self._times(velocity, momentum))
        return self._times(velocity, self._rate)


class _Adam(Rule):
    def _prepare(self, scalars: Scalars) -> None:
        op, self._betas = self._op, [float(beta) for beta in self._options["betas"]]
        mean_bias, square_bias = (op("Sub", 1.0, op("Pow", b, scalars.count)) for b in self._betas)
        self._rate = op("Div", op("Mul", scalars.rate, op("Sqrt", square_bias)), mean_bias)
        self._epsilon = op("Mul", op("Sqrt", square_bias), float(self._options["eps"]))

    def _change(self, gradient_times: Callable[[Any], ir.Value], slots: Values) -> ir.Value:
        op, (first, second) = self._op, self._betas
        mean = self._average(slots, "exp_avg", first, gradient_times(1 - first))
        root = gradient_times(math.sqrt(1 - second))
        square = self._average(slots, "exp_avg_sq", second, op("Mul", root, root))
        if self._options["amsgrad"]:
            square = slots["max_exp_avg_sq"] = op("Max", slots["max_exp_avg_sq"], square)
        spread = self._with_scalar("Add", op("Sqrt", square), self._epsilon)
        return self._times(op("Div", mean, spread), self._rate)


_RULES = {torch.optim.SGD: _Sgd, torch.optim.Adam: _Adam, torch.optim.AdamW: _Adam}


def _slot_names(options: Mapping[str, Any]) -> list[str]:
    if "betas" in options:
        return ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(options["amsgrad"])]
    return ["momentum_buffer"] if options["momentum"] else []


@dataclass(frozen=True)
class Member:
    """A parameter that the optimizer trains."""

    name: str
    parameter: Tensor
    rule: type[Rule]
    group: int
    options: Mapping[str, Any]
    earlier: Mapping[str, Any]  # the optimizer's state for it

    @property
    def earlier_steps(self) -> int:
        """SGD keeps no count, and needs only to know whether it has begun."""
        return int(self.earlier.get("step", len(self.earlier)))

    @property
    def slots(self) -> dict[str, str]:
        """The name in our state for each of PyTorch's."""
        return {slot: f"optimizer/{slot}/{self.name}" for slot in _slot_names(self.options)}

    def state(self) -> dict[str, Tensor]:
        zeros = torch.zeros_like(self.parameter)
        return {key: self.earlier.get(slot, zeros) for slot, key in self.slots.items()}


def members_of(optimizer: torch.optim.Optimizer, parameters: Mapping[str, Tensor]) -> list[Member]:
    if type(optimizer) not in _RULES:
        raise L2NormError(
            f"the optimizer must be torch.optim's SGD, Adam or AdamW, got {type(optimizer)}"
        )
    names = {parameter: name for name, parameter in parameters.items()}
    members, rule = [], _RULES[type(optimizer)]
    for group, options in enumerate(optimizer.param_groups):
        for parameter in options["params"]:
            if parameter not in names:
                raise L2NormError("the optimizer holds a tensor that is not the model's")
            if parameter.requires_grad:
                earlier = optimizer.state.get(parameter, {})
                members.append(Member(names[parameter], parameter, rule, group, options, earlier))
    return members
