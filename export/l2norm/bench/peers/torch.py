"""Eager PyTorch."""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional

from l2norm import spec
from l2norm.bench.peer import Peer
from l2norm.bench.workload import Buffers, Workload


def as_tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


def _as_array(tensor: torch.Tensor, workload: Workload) -> np.ndarray:
    flat = tensor.flatten().contiguous().view(torch.uint8).numpy().view(workload.dtype)
    return flat.reshape(tensor.shape)


def peers(workload: Workload, buffers: Buffers) -> Iterator[Peer]:
    torch.set_num_threads(workload.threads)
    if workload.other:
        a, b = map(as_tensor, buffers.inputs.values())
        span = spec.axis_span(workload.axes, a.ndim)
        a, b = (x.flatten(span.start - a.ndim, span.stop - 1 - a.ndim) for x in (a, b))
        dtype = getattr(torch, workload.type)

        def cosine() -> torch.Tensor:
            if workload.all_pairs:
                return functional.normalize(a) @ functional.normalize(b.to(dtype)).T
            return functional.cosine_similarity(a.to(dtype), b, span.start)

        yield Peer("PyTorch", "peer", cosine, lambda: _as_array(cosine(), workload))
        return
    normalize = functools.partial(functional.normalize, dim=workload.axes)  # type: ignore[arg-type]
    x, out = as_tensor(buffers.inputs["X"]), as_tensor(buffers.out)
    if workload.gradient:
        dy, leaf = as_tensor(buffers.inputs["dY"]), x.detach().requires_grad_()
        backward = functools.partial(
            torch.autograd.grad, normalize(leaf), leaf, dy, retain_graph=True
        )
        yield Peer("PyTorch", "peer", backward, lambda: _as_array(backward()[0], workload))
    else:
        yield Peer("PyTorch", "peer", functools.partial(normalize, x, out=out))
