"""`torch.compile`, which needs a compiler and seconds for each shape, and a plain copy."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn import functional

from l2norm.bench.peer import Peer
from l2norm.bench.peers.torch import as_tensor
from l2norm.bench.workload import Buffers, Workload


def peers(workload: Workload, buffers: Buffers) -> Iterator[Peer]:
    torch.set_num_threads(workload.threads)
    torch.compiler.reset()
    normalize = partial(functional.normalize, dim=workload.axes)  # type: ignore[arg-type]
    *dy, x, out = map(as_tensor, (*buffers.inputs.values(), buffers.out))

    @torch.compile(dynamic=False, fullgraph=True)
    def compiled() -> None:
        out.copy_(torch.func.vjp(normalize, x)[1](*dy)[0] if dy else normalize(x))

    yield Peer("torch.compile", "peer", compiled)

    inputs, plain_out = buffers.as_float32()
    operands = [*map(torch.from_numpy, inputs.values()), torch.tensor(0.5)][:2]
    floor = partial(torch.add if dy else torch.mul, *operands, out=torch.from_numpy(plain_out))
    yield Peer("plain copy, PyTorch", "floor", floor)
