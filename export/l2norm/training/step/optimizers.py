"""The updates of `torch.optim`'s SGD, Adam and AdamW as pure functions of tensors.

PyTorch's own keep their step count and learning rate in Python, which a trace would freeze.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from l2norm.errors import L2NormError
from l2norm.training import step_format
from l2norm.training.step.signature import Tensors


def _sgd(options: Mapping[str, Any], gradient: Tensor, slots: Tensors, count: Tensor) -> Tensor:
    if not options["momentum"]:
        return gradient
    added = gradient
    if options["dampening"]:
        added = torch.where(count == 1, gradient, gradient * (1 - options["dampening"]))
    velocity = slots["momentum_buffer"] = slots["momentum_buffer"] * options["momentum"] + added
    return gradient + options["momentum"] * velocity if options["nesterov"] else velocity


def _adam(options: Mapping[str, Any], gradient: Tensor, slots: Tensors, count: Tensor) -> Tensor:
    betas = [float(beta) for beta in options["betas"]]
    for slot, sample, beta in zip(_MOMENTS, (gradient, gradient * gradient), betas, strict=True):
        slots[slot] = slots[slot] + (sample - slots[slot]) * (1 - beta)
    mean, square = (slots[slot] for slot in _MOMENTS)
    if options["amsgrad"]:
        square = slots["max_exp_avg_sq"] = torch.maximum(slots["max_exp_avg_sq"], square)
    # In float64: 1 - 0.999 has only four good digits in float32.
    mean_bias, square_bias = (
        1 - torch.tensor(betas, dtype=torch.float64) ** count.double()
    ).unbind()
    spread = square.sqrt() * (mean_bias / square_bias.sqrt()).to(square.dtype)
    return mean / (spread + (mean_bias * options["eps"]).to(square.dtype))


_MOMENTS = ("exp_avg", "exp_avg_sq")
_DIRECTIONS = {torch.optim.SGD: _sgd, torch.optim.Adam: _adam, torch.optim.AdamW: _adam}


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
        if type(optimizer) not in _DIRECTIONS:
            raise L2NormError(
                f"the optimizer must be torch.optim's SGD, Adam or AdamW, got {type(optimizer)}"
            )
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            raise L2NormError("the optimizer has step hooks, which an exported step cannot run")
        self._direction: Callable[..., Tensor] = _DIRECTIONS[type(optimizer)]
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
        for name, gradient in gradients.items():
            member, weight = self.members[name], state[name]
            rate, decay = (
                state[step_format.LEARNING_RATES][member.group],
                member.options["weight_decay"],
            )
            if member.options["maximize"]:
                gradient = -gradient
            if decay and member.options.get("decoupled_weight_decay"):
                weight = weight * (1 - rate * decay).to(weight.dtype)
            elif decay:
                gradient = gradient + weight * decay
            slots = {slot: state[key] for slot, key in member.slots.items()}
            direction = self._direction(
                member.options, gradient, slots, steps + member.earlier_steps
            )
            changed[name] = weight - direction * rate.to(weight.dtype)
            changed.update((key, slots[slot]) for slot, key in member.slots.items())
        return changed
