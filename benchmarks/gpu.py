"""Times the CUDA kernels beside a device copy, eager PyTorch, torch.compile and plain Triton.

python -m benchmarks.gpu [--json FILE]
"""

import argparse
import itertools
import json
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor

import l2norm.torch
from l2norm import spec, trt
from l2norm.native import cuda

Peers = dict[str, Callable[[], Any]]
Row = dict[str, Any]

DEVICE = "cuda"
TYPES = ("float32", "bfloat16")
# Length and inner. The outer extent follows from the tensor's size.
SHAPES = {
    "short rows": [(16, 1), (64, 1), (128, 1)],
    "medium rows": [(768, 1), (4096, 1), (1001, 1)],
    "long rows": [(16384, 1), (1 << 20, 1)],
    "NCHW": [(64, 112 * 112), (256, 60 * 80), (512, 38 * 38), (2048, 7 * 7)],
}
OURS, FLOOR = "l2norm", "copy"
ROUNDS = 20
_CACHE_FLUSH_BYTES = 1 << 30
_SMALL_SHAPE, _SMALL_CALLS = (1, 768, 1), 200


def _unchanged(x: Tensor) -> Tensor:
    return x


def _channels_last(x: Tensor) -> Tensor:
    return x.mT.contiguous().mT


def _with_nan_in_each_row(x: Tensor) -> Tensor:
    x[:, 0] = math.nan
    return x


@dataclass(frozen=True)
class Use:
    """How the operator is called. The default is a plain call on ordinary values."""

    types: tuple[str, ...] = TYPES
    extents: tuple[tuple[int, int], ...] = ((768, 1), (256, 60 * 80))
    prepare_x: Callable[[Tensor], Tensor] = _unchanged
    prepare_dy: Callable[[Tensor], Tensor] = _unchanged
    activation: Callable[[Tensor], Tensor] = _unchanged
    has_scale: bool = False
    is_compiled: bool = False


PLAIN = {group: Use(extents=tuple(extents)) for group, extents in SHAPES.items()}
OTHER_USES = {
    "float16": Use(("float16",), ((768, 1), (1001, 1), (256, 60 * 80))),
    "learned scale": Use(extents=((768, 1), (512, 38 * 38)), has_scale=True),
    "channels-last": Use(extents=((2048, 7 * 7),), prepare_x=_channels_last),
    "tiny values": Use(("float32",), prepare_x=lambda x: x * 1e-20),
    "tiny gradients": Use(("float32",), prepare_dy=lambda dy: dy * 1e-30),
    "NaN values": Use(("float32",), prepare_x=_with_nan_in_each_row),
    "compiled": Use(extents=((768, 1),), is_compiled=True),
    "compiled, GELU": Use(activation=torch.nn.functional.gelu, is_compiled=True),
}


def time_cold(peers: Peers) -> dict[str, list[float]]:
    """Quartiles in seconds, between CUDA events, with the peers taking turns.

    Reading a large buffer before each call empties the L2 cache and leaves no dirty line in it.
    It also keeps the GPU busy while Python enqueues, so that only the GPU's time is counted.
    """
    flush = torch.zeros(_CACHE_FLUSH_BYTES // 4, device=DEVICE)
    events: dict[str, list[Any]] = {name: [] for name in peers}
    for _ in range(ROUNDS):
        for name, peer in peers.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            flush.sum()
            start.record()
            peer()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: statistics.quantiles([start.elapsed_time(end) / 1000 for start, end in pairs])
        for name, pairs in events.items()
    }


def time_small(peers: Peers) -> dict[str, list[float]]:
    """Quartiles in seconds by the host's clock, since a small call's cost lies in enqueuing it."""
    seconds: dict[str, list[float]] = {name: [] for name in peers}
    for _ in range(ROUNDS):
        for name, peer in peers.items():
            start = time.perf_counter()
            for _ in range(_SMALL_CALLS):
                peer()
            torch.cuda.synchronize()
            seconds[name].append((time.perf_counter() - start) / _SMALL_CALLS)
    return {name: statistics.quantiles(each) for name, each in seconds.items()}


def _stock(use: Use, x: Tensor, scale: Tensor | None = None) -> Tensor:
    y = torch.nn.functional.normalize(use.activation(x))
    return y if scale is None else y * scale[:, None]


def _ours(use: Use, x: Tensor, scale: Tensor | None = None) -> Tensor:
    return l2norm.torch.normalize(
        use.activation(x), scale=None if scale is None else scale[:, None]
    )


def _gradient_of(function: Callable[..., Tensor], inputs: list[Tensor], dy: Tensor) -> Any:
    """A call that computes the gradient of every input, and returns that of x."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    y = function(*leaves)
    return lambda: torch.autograd.grad(y, leaves, dy, retain_graph=True)[0]


def peers_for(use: Use, inputs: list[Tensor], dy: Tensor | None) -> Peers:
    torch.compiler.reset()
    ours, eager = partial(_ours, use), partial(_stock, use)
    functions: dict[str, Callable[..., Tensor]] = {
        OURS: torch.compile(ours, dynamic=False) if use.is_compiled else ours,
        "eager": eager,
        "torch.compile": torch.compile(eager, dynamic=False),
    }
    if use.is_compiled:
        functions["our kernel"] = ours
    peers: Peers = {
        name: partial(function, *inputs) if dy is None else _gradient_of(function, inputs, dy)
        for name, function in functions.items()
    }
    x = inputs[0]
    if use in PLAIN.values():
        from benchmarks import gpu_triton

        peers["Triton"] = partial(gpu_triton.normalize, x, dy)
    # The gradient reads two tensors and writes one: as many bytes as a copy of one and a half.
    source = x.new_zeros(x.numel() * (2 if dy is None else 3) // 2)
    return peers | {FLOOR: partial(torch.empty_like(source).copy_, source)}


def check_results(peers: Peers, use: Use, inputs: list[Tensor], dy: Tensor | None) -> None:
    """Warms each peer up, and refuses to time a wrong one. The tests hold ours to the contract."""
    x, stock = inputs[0], partial(_stock, use)
    last = [tensor.double() for tensor in (x[-1:], *inputs[1:])]
    exact = stock(*last) if dy is None else _gradient_of(stock, last, dy[-1:].double())()
    tolerance = max(8 * torch.finfo(x.dtype).eps, 1e-4) * exact.nan_to_num().abs().max().item()
    for name, peer in peers.items():
        result = peer()[-1:].double()
        if name != FLOOR and not result.allclose(exact, rtol=0, atol=tolerance, equal_nan=True):
            raise SystemExit(f"{name} is wrong on {x.dtype} {list(x.shape)}")


def tensors(uses: dict[str, Use], megabytes: float) -> Iterator[tuple[Row, Tensor]]:
    for group, use in uses.items():
        for type_name, (length, inner) in itertools.product(use.types, use.extents):
            dtype = getattr(torch, type_name)
            shape = math.ceil(megabytes * 1e6 / (length * inner * dtype.itemsize)), length, inner
            label = {"type": type_name, "group": group, "shape": shape}
            yield label, use.prepare_x(torch.randn(shape, dtype=dtype, device=DEVICE))


def both_directions(
    label: Row, use: Use, x: Tensor, timer: Callable[[Peers], dict[str, list[float]]]
) -> Iterator[Row]:
    inputs = [x, x.new_empty(x.shape[1]).uniform_(1, 2)] if use.has_scale else [x]
    for direction, dy in (("forward", None), ("gradient", use.prepare_dy(torch.randn_like(x)))):
        # A compiled gradient runs more than once only if it keeps its saved tensors.
        with torch._functorch.config.patch(donated_buffer=False):
            peers = peers_for(use, inputs, dy)
            check_results(peers, use, inputs, dy)
            yield label | {"direction": direction, "seconds": timer(peers)}


def kernel_rows(uses: dict[str, Use], megabytes: float) -> Iterator[Row]:
    for label, x in tensors(uses, megabytes):
        yield from both_directions(label, uses[label["group"]], x, time_cold)


def small_call_rows() -> Iterator[Row]:
    label = {"type": "float32", "group": "one small call", "shape": _SMALL_SHAPE}
    return both_directions(label, Use(), torch.randn(_SMALL_SHAPE, device=DEVICE), time_small)


def tensorrt_rows(megabytes: float) -> Iterator[Row]:
    """The plugin beside TensorRT's own build of the exported chain, by the host's clock."""
    import onnx

    from l2norm.bench import models, timing

    attributes = spec.Attributes((1,), min_norm=1e-12)
    for label, tensor in tensors(PLAIN, megabytes):
        if label["type"] != "float32":
            continue
        x, peers = tensor.cpu().numpy(), {}
        for name, model in {
            OURS: models.operator_model(spec.FORWARD, "float32", x.shape, attributes),
            "chain": models.exported_chain(x, attributes),
        }.items():
            with tempfile.TemporaryDirectory() as folder:
                onnx.save(model, path := Path(folder, "model.onnx"))
                runner = trt.runner_for(path, {"X": x})
            result = torch.from_numpy(runner.run({"X": x})["Y"])
            torch.testing.assert_close(result, l2norm.torch.normalize(tensor).cpu())
            peers[name] = runner.bind({"X": x})
        timings = timing.time_interleaved(peers, seconds=0.2)
        seconds = {name: sorted(quartiles) for name, quartiles in timings.items()}
        yield label | {"direction": "TensorRT", "seconds": seconds}


def ratios(row: Row) -> dict[str, float]:
    """Each peer's median time over ours. For the copy, that is our share of its bandwidth."""
    medians = {name: quartiles[1] for name, quartiles in row["seconds"].items()}
    return {name: median / medians[OURS] for name, median in medians.items() if name != OURS}


def _listed(values: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.2f}x" for name, value in values.items())


def report(megabytes: float, file: Path | None) -> None:
    machine: Row = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    no_tensorrt = trt.why_unavailable()
    machine["tensorrt"] = f"not run: {no_tensorrt}" if no_tensorrt else trt.installed()
    print(machine, "Each peer's time is given over ours.", sep="\n")
    rows: list[Row] = []
    sources = [kernel_rows(PLAIN | OTHER_USES, megabytes), small_call_rows()]
    for row in itertools.chain(*sources, [] if no_tensorrt else tensorrt_rows(megabytes)):
        rows.append(row)
        label = f"{row['group']:15}{row['direction']:9}{row['type']:9}{row['shape']!s:22}"
        print(f"{label}{row['seconds'][OURS][1] * 1e6:9.1f} us ", _listed(ratios(row)), flush=True)
        if file:  # After each row, so that a run that is cut short keeps what it measured.
            file.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1))
    plain = [row for row in rows if row["group"] in PLAIN]
    for direction in dict.fromkeys(row["direction"] for row in plain):
        chosen = [ratios(row) for row in plain if row["direction"] == direction]
        for title, summary in (("geometric mean", statistics.geometric_mean), ("worst", min)):
            values = {name: summary([each[name] for each in chosen]) for name in chosen[0]}
            print(f"plain calls, {direction}, {title}:", _listed(values))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=256, help="the size of each tensor")
    parser.add_argument("--json", type=Path, help="a file for the results")
    arguments = parser.parse_args()
    if reason := cuda.why_unavailable():
        raise SystemExit(reason)
    report(arguments.megabytes, arguments.json)
