"""A wrong gradient still lowers the loss, so each exported step is tried against PyTorch."""

from pathlib import Path

import torch

from l2norm import ort
from l2norm.errors import L2NormError
from l2norm.training import step_format
from l2norm.training.step.tracing import Tensors

# Loose enough for rounding and for a ReLU that tips over. A wrong translation is off by far more.
_SHARE_OF_OWN_NORM = 2e-2
_SHARE_OF_LARGEST_NORM = 1e-4


def _draws_random_numbers(graph: torch.fx.GraphModule) -> bool:
    tags = (getattr(node.target, "tags", ()) for node in graph.graph.nodes)
    return any(torch.Tag.nondeterministic_seeded in own for own in tags)


def check_step(path: Path, graph: torch.fx.GraphModule, inputs: Tensors, names: list[str]) -> None:
    """Run the file on the example batch, and compare its gradients with those of the trace."""
    inputs = {name: tensor.detach().contiguous() for name, tensor in inputs.items()}
    try:
        results = ort.session(path).run(names, {name: t.numpy() for name, t in inputs.items()})
    except L2NormError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise L2NormError(f"ONNX Runtime cannot run the step: {error}") from error
    if _draws_random_numbers(graph):
        return
    pairs = {
        name: (torch.from_numpy(result).double(), expected.double())
        for name, result, expected in zip(names, results, graph(*inputs.values()), strict=True)
        if name.startswith(step_format.GRADIENT)
    }
    floor = _SHARE_OF_LARGEST_NORM * max(expected.norm() for _, expected in pairs.values())
    for name, (result, expected) in pairs.items():
        allowed = _SHARE_OF_OWN_NORM * expected.norm() + floor
        if allowed.isfinite() and not (result - expected).norm() <= allowed:
            raise L2NormError(
                f"the exported {name!r} is not PyTorch's: an operator between that parameter and "
                "the loss has a wrong ONNX translation"
            )
