"""The updates of `torch.optim`'s SGD, Adam and AdamW as pure functions of tensors.

PyTorch's own keep their step count and learning rate in Python, which a trace would freeze.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from l2norm.errors import L2NormError
from l2norm.training import step_format
from l2norm.training.step.signature import Tensors


class _Rule:
    """One step of the weights that share options, a step count and a type.

    Each operation on a weight is a pass over its memory, so the scalars are combined here, once.
    """

    def __init__(
        self, options: Mapping[str, Any], rate: Tensor, count: Tensor, dtype: torch.dtype
    ) -> None:
        self._options = options
        self._rate = rate.to(dtype)
        self._shrinkage = (1 - rate * options["weight_decay"]).to(dtype)

    def apply(self, weight: Tensor, gradient: Tensor, slots: Tensors) -> Tensor:
        """The new weight. `slots` takes up the new slots."""
        decay = self._options["weight_decay"]
        if self._options["maximize"]:
            gradient = -gradient
        if decay and self._options.get("decoupled_weight_decay"):
            weight = weight * self._shrinkage
        elif decay:
            gradient = gradient + weight * decay
        return weight - self._direction(gradient, slots) * self._rate

    def _direction(self, gradient: Tensor, slots: Tensors) -> Tensor:
        raise NotImplementedError


class _Sgd(_Rule):
    def __init__(
        self, options: Mapping[str, Any], rate: Tensor, count: Tensor, dtype: torch.dtype
    ) -> None:
        super().__init__(options, rate, count, dtype)
        self._share = 1 - (count > 1).to(dtype) * options["dampening"]

    def _direction(self, gradient: Tensor, slots: Tensors) -> Tensor:
        if not (momentum := self._options["momentum"]):
            return gradient
        added = gradient * self._share if self._options["dampening"] else gradient
        velocity = slots["momentum_buffer"] = slots["momentum_buffer"] * momentum + added
        return gradient + momentum * velocity if self._options["nesterov"] else velocity


class _Adam(_Rule):
    def __init__(
        self, options: Mapping[str, Any], rate: Tensor, count: Tensor, dtype: torch.dtype
    ) -> None:
        super().__init__(options, rate, count, dtype)
        # In float64: 1 - 0.999 has only four good digits in float32.
        betas = torch.tensor([float(beta) for beta in options["betas"]], dtype=torch.float64)
        self._kept, self._added = betas.to(dtype).unbind(), (1 - betas).to(dtype).unbind()
        mean_bias, square_bias = (1 - betas ** count.double()).unbind()
        self._rate = (rate * square_bias.sqrt() / mean_bias).to(dtype)
        self._epsilon = (square_bias.sqrt() * options["eps"]).to(dtype)

    def _direction(self, gradient: Tensor, slots: Tensors) -> Tensor:
        samples = gradient, gradient * gradient
        for slot, sample, kept, added in zip(
            _MOMENTS, samples, self._kept, self._added, strict=True
        ):
            slots[slot] = slots[slot] * kept + sample * added
        mean, square = (slots[slot] for slot in _MOMENTS)
        if self._options["amsgrad"]:
            square = slots["max_exp_avg_sq"] = torch.maximum(slots["max_exp_avg_sq"], square)
        return mean / (square.sqrt() + self._epsilon)


_MOMENTS = ("exp_avg", "exp_avg_sq")
_RULES = {torch.optim.SGD: _Sgd, torch.optim.Adam: _Adam, torch.optim.AdamW: _Adam}


def _slot_names(options: Mapping[str, Any]) -> tuple[str, ...]:
    if "betas" in options:
        return (*_MOMENTS, "max_exp_avg_sq") if options["amsgrad"] else _MOMENTS
    return ("momentum_buffer",) if options["momentum"] else ()


@dataclass(frozen=True)
class _Member:
    group: int
    options: Mapping[str, Any]
    slots: dict[str, str]  # PyTorch's name -> the name in our state
    earlier_steps: int


class Update:
    """An optimizer's rule, and its state as it is now."""

    def __init__(self, optimizer: torch.optim.Optimizer, parameters: Mapping[str, Tensor]) -> None:
        if type(optimizer) not in _RULES:
            raise L2NormError(
                f"the optimizer must be torch.optim's SGD, Adam or AdamW, got {type(optimizer)}"
            )
        self._rule: type[_Rule] = _RULES[type(optimizer)]
        rates = [float(group["lr"]) for group in optimizer.param_groups]
        self.state = {
            step_format.STEPS: torch.tensor(0),
            step_format.LEARNING_RATES: torch.tensor(rates, dtype=torch.float64),
        }
        self.members: dict[str, _Member] = {}
        names = {parameter: name for name, parameter in parameters.items()}
        for group, options in enumerate(optimizer.param_groups):
            for parameter in options["params"]:
                if parameter not in names:
                    raise L2NormError("the optimizer holds a tensor that is not the model's")
                if parameter.requires_grad:
                    earlier = optimizer.state.get(parameter, {})
                    self._add(names[parameter], parameter, group, options, earlier)

    def _add(
        self, name: str, like: Tensor, group: int, options: Mapping[str, Any], earlier: Tensors
    ) -> None:
        slots = {slot: f"optimizer/{slot}/{name}" for slot in _slot_names(options)}
        for slot, key in slots.items():
            self.state[key] = earlier.get(slot, torch.zeros_like(like))
        self.members[name] = _Member(group, options, slots, int(earlier.get("step", len(earlier))))

    def apply(self, state: Tensors, gradients: Tensors) -> Tensors:
        """The part of the state that one step changes."""
        steps = state[step_format.STEPS] + 1
        changed = {step_format.STEPS: steps}
        rules: dict[tuple[int, int, torch.dtype], _Rule] = {}
        for name, gradient in gradients.items():
            member, weight = self.members[name], state[name]
            if (kind := (member.group, member.earlier_steps, weight.dtype)) not in rules:
                rate = state[step_format.LEARNING_RATES][member.group]
                count = steps + member.earlier_steps
                rules[kind] = self._rule(member.options, rate, count, weight.dtype)
            slots = {slot: state[key] for slot, key in member.slots.items()}
            changed[name] = rules[kind].apply(weight, gradient, slots)
            changed.update((key, slots[slot]) for slot, key in member.slots.items())
        return changed
