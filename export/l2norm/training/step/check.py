"""A wrong gradient still lowers the loss, so each exported step is tried against PyTorch."""

from pathlib import Path
from typing import Any

import torch

from l2norm import ort
from l2norm.errors import L2NormError
from l2norm.exporter.state import preserved
from l2norm.training import step_format
from l2norm.training.step.objective import Objective
from l2norm.training.step.signature import Tensors

# Loose enough for rounding and for a ReLU that tips over. A wrong translation is off by far more.
_SHARE_OF_OWN_NORM = 2e-2
_SHARE_OF_LARGEST_NORM = 1e-4


def refuse_baked_weights(graph: torch.fx.GraphModule, parameters: Tensors) -> None:
    """A parameter that is reached other than through its module is traced as a constant."""
    names = {p.untyped_storage(): name for name, p in parameters.items() if p.requires_grad}
    for constant in (*graph.parameters(), *graph.buffers()):
        if name := names.get(constant.untyped_storage()):
            raise L2NormError(
                f"{name!r} is read through a reference that was taken earlier, or in the backward "
                "pass, and would keep its present value there: read it from its module in each "
                "call of the model or the loss"
            )


def refuse_hidden_state(objective: Objective, tensors: Tensors, mode: Any) -> None:
    """A trace would freeze whatever makes two calls differ, given equal weights and seeds."""

    def loss() -> torch.Tensor:
        with torch.random.fork_rng([]):
            copies = {name: tensor.detach().clone() for name, tensor in tensors.items()}
            return objective.loss_of(copies, objective.weights_among(copies), mode).detach()

    with preserved(objective), torch.enable_grad():
        try:
            first, second = loss(), loss()
        except (RuntimeError, IndexError) as error:
            raise L2NormError(f"PyTorch cannot run the example batch: {error}") from error
    if not first.allclose(second, rtol=1e-6, atol=0, equal_nan=True):
        raise L2NormError(
            "the loss differs from one call to the next, and the step would repeat the first: "
            "keep counters and averages in buffers, and draw random numbers with PyTorch"
        )


def _draws_random_numbers(graph: torch.fx.GraphModule) -> bool:
    tags = (getattr(node.target, "tags", ()) for node in graph.graph.nodes)
    return any(torch.Tag.nondeterministic_seeded in own for own in tags)


def expected(graph: torch.fx.GraphModule, inputs: Tensors, names: list[str]) -> Tensors:
    """The trace's gradients on the example batch, or none if they depend on chance."""
    if _draws_random_numbers(graph):
        return {}
    results = torch.fx.Interpreter(graph).run(*(t.detach().clone() for t in inputs.values()))
    named = zip(names, results, strict=True)
    return {name: result for name, result in named if name.startswith(step_format.GRADIENT)}


def check_step(path: Path, inputs: Tensors, gradients: Tensors) -> None:
    """Run the file on the example batch, and compare its gradients with those of the trace."""
    inputs = {name: tensor.detach().contiguous() for name, tensor in inputs.items()}
    try:
        results = ort.session(path).run(
            list(gradients), {name: t.numpy() for name, t in inputs.items()}
        )
    except L2NormError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise L2NormError(f"ONNX Runtime cannot run the step: {error}") from error
    if not gradients:
        return
    pairs = {
        name: (torch.from_numpy(result).double(), gradients[name].double())
        for name, result in zip(gradients, results, strict=True)
    }
    floor = _SHARE_OF_LARGEST_NORM * max(expected.norm() for _, expected in pairs.values())
    for name, (result, expected) in pairs.items():
        allowed = _SHARE_OF_OWN_NORM * expected.norm() + floor
        if allowed.isfinite() and not (result - expected).norm() <= allowed:
            raise L2NormError(
                f"the exported {name!r} is not PyTorch's: an operator between that parameter and "
                "the loss has a wrong ONNX translation"
            )
