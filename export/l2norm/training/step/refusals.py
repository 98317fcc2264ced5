"""What PyTorch would do in a training loop and a graph cannot. It is refused, never frozen."""

import gc

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from l2norm.errors import L2NormError
from l2norm.training.step.signature import Axes, Tensors

_IDLE_SHARE = 1e-6  # of a group's rate before its scheduler: too little ever to learn
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


def refuse_bad_axes(axes: Axes, batch: Tensors) -> None:
    sizes: dict[str, int] = {}
    for name, variable in axes.items():
        if name not in batch or not set(variable) <= set(range(batch[name].dim())):
            raise L2NormError(f"dynamic_axes has {name!r}: {variable}, which is not in the batch")
        for axis, size_name in variable.items():
            if not (size := batch[name].shape[axis]):
                raise L2NormError(f"the example's {name!r} is empty: give a real batch")
            if sizes.setdefault(size_name, size) != size:
                raise L2NormError(
                    f"the example has {size_name!r} as both {sizes[size_name]} and {size}: give "
                    "those axes different names in dynamic_axes"
                )


def refuse_cumulative_averages(model: nn.Module) -> None:
    for name, layer in model.named_modules(prefix="model"):
        is_averaging = (
            isinstance(layer, _BATCH_NORMS) and layer.training and layer.track_running_stats
        )
        if is_averaging and layer.momentum is None:
            raise L2NormError(
                f"{name!r} has momentum=None, for which PyTorch computes the average's factor in "
                "Python: give it a momentum, such as 0.1"
            )


def notes_on_schedulers(optimizer: torch.optim.Optimizer) -> list[str]:
    """Raises if one has left a group with a rate at which it would never learn."""
    # An optimizer does not know its schedulers. They leave a mark, and point to it.
    attached = (thing for thing in gc.get_objects() if issubclass(type(thing), LRScheduler))
    names = {type(s).__name__ for s in attached if getattr(s, "optimizer", None) is optimizer}
    groups = optimizer.param_groups
    if not names and not any("initial_lr" in group for group in groups):
        return []
    scheduler = " ".join(["scheduler", " and ".join(sorted(names))]).strip()
    rates = [float(group["lr"]) for group in groups]
    for index, (group, rate) in enumerate(zip(groups, rates, strict=True)):
        if rate < _IDLE_SHARE * float(group.get("initial_lr", 0)):
            raise L2NormError(
                f"the {scheduler} has set the learning rate of group {index} to {rate:g}, where "
                "the step would keep it: export before making the scheduler, and set "
                "Trainer.learning_rates at each step"
            )
    return [
        f"The {scheduler} is not exported. The learning rates stay at "
        f"{', '.join(f'{rate:g}' for rate in rates)} until you set Trainer.learning_rates."
    ]


def refuse_baked_weights(graph: torch.fx.GraphModule, changing: Tensors) -> None:
    """A weight that is reached other than through its module is traced as a constant."""
    names = {weight.untyped_storage(): name for name, weight in changing.items()}
    for constant in (*graph.parameters(), *graph.buffers()):
        if name := names.get(constant.untyped_storage()):
            raise L2NormError(
                f"{name!r} is read through a reference that was taken earlier, or in the backward "
                "pass, and would keep its present value there: read it from its module in each "
                "call of the model or the loss"
            )
