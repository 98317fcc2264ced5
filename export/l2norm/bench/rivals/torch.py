"""PyTorch, eager and compiled."""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional

from l2norm.bench.rivals import Rival
from l2norm.bench.workload import Buffers, Workload


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


def rivals(workload: Workload, buffers: Buffers) -> Iterator[Rival]:
    torch.set_num_threads(workload.threads)
    torch.compiler.reset()
    normalize = functools.partial(functional.normalize, dim=workload.axes)  # type: ignore[arg-type]
    x, out = _tensor(buffers.inputs["X"]), _tensor(buffers.out)
    if workload.gradient:
        dy, leaf = _tensor(buffers.inputs["dY"]), x.detach().requires_grad_()
        backward = functools.partial(
            torch.autograd.grad, normalize(leaf), leaf, dy, retain_graph=True
        )
        yield Rival(
            "PyTorch",
            "peer",
            backward,
            lambda: backward()[0].contiguous().view(torch.uint8).numpy().view(workload.dtype),
        )
    else:
        yield Rival("PyTorch", "peer", functools.partial(normalize, x, out=out))

    @torch.compile(dynamic=False, fullgraph=True)
    def compiled() -> None:
        out.copy_(torch.func.vjp(normalize, x)[1](dy)[0] if workload.gradient else normalize(x))

    yield Rival("torch.compile", "peer", compiled)

    inputs, plain_out = buffers.as_float32()
    operands = [*map(torch.from_numpy, inputs.values()), torch.tensor(0.5)][:2]
    plain = torch.add if workload.gradient else torch.mul
    floor = functools.partial(plain, *operands, out=torch.from_numpy(plain_out))
    yield Rival("floor, PyTorch", "floor", floor)
