"""Times the CUDA kernels beside a device copy, eager PyTorch, torch.compile and plain Triton.

python -m benchmarks.gpu [--json FILE]
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor

import l2norm.torch
from benchmarks import gpu_triton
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


def peers_for(x: Tensor, dy: Tensor | None) -> Peers:
    torch.compiler.reset()
    eager = torch.nn.functional.normalize
    functions: dict[str, Callable[[Tensor], Tensor]] = {
        OURS: l2norm.torch.normalize,
        "eager": eager,
        "torch.compile": torch.compile(eager, dynamic=False),
    }
    peers: Peers = {name: partial(function, x) for name, function in functions.items()}
    if dy is not None:
        leaf = x.detach().requires_grad_()
        for name, function in functions.items():
            y = function(leaf)
            peers[name] = partial(lambda y: torch.autograd.grad(y, leaf, dy, True)[0], y)
    peers["Triton"] = partial(gpu_triton.normalize, x, dy)
    # The gradient reads two tensors and writes one: as many bytes as a copy of one and a half.
    source = x.new_zeros(x.numel() * (2 if dy is None else 3) // 2)
    return peers | {FLOOR: partial(torch.empty_like(source).copy_, source)}


def check_results(peers: Peers, x: Tensor, dy: Tensor | None) -> None:
    """Warms each peer up, and refuses to time a wrong one. The tests hold ours to the contract."""
    last = x[-1:].double().requires_grad_()
    exact = torch.nn.functional.normalize(last)
    if dy is not None:
        [exact] = torch.autograd.grad(exact, last, dy[-1:].double())
    tolerance = max(8 * torch.finfo(x.dtype).eps, 1e-4) * exact.abs().max().item()
    for name, peer in peers.items():
        result = peer()
        if name != FLOOR and not (result[-1:] - exact).abs().max() <= tolerance:
            raise SystemExit(f"{name} is wrong on {x.dtype} {list(x.shape)}")


def tensors(megabytes: float) -> Iterator[tuple[Row, Tensor]]:
    for type_name in TYPES:
        dtype = getattr(torch, type_name)
        for group, extents in SHAPES.items():
            for length, inner in extents:
                shape = -int(-megabytes * 1e6 // (length * inner * dtype.itemsize)), length, inner
                label = {"type": type_name, "group": group, "shape": shape}
                yield label, torch.randn(shape, dtype=dtype, device=DEVICE)


def kernel_rows(megabytes: float) -> Iterator[Row]:
    for label, x in tensors(megabytes):
        for direction, dy in (("forward", None), ("gradient", torch.randn_like(x))):
            # A compiled gradient runs more than once only if it keeps its saved tensors.
            with torch._functorch.config.patch(donated_buffer=False):
                peers = peers_for(x, dy)
                check_results(peers, x, dy)
                yield label | {"direction": direction, "seconds": time_cold(peers)}


def tensorrt_rows(megabytes: float) -> Iterator[Row]:
    """The plugin beside TensorRT's own build of the exported chain, by the host's clock."""
    import onnx

    from l2norm.bench import models, timing

    attributes = spec.Attributes((1,), min_norm=1e-12)
    for label, tensor in tensors(megabytes):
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
    for source in [kernel_rows] if no_tensorrt else [kernel_rows, tensorrt_rows]:
        for row in source(megabytes):
            rows.append(row)
            label = f"{row['direction']:9}{row['type']:9}{row['shape']!s:22}"
            print(
                f"{label}{row['seconds'][OURS][1] * 1e6:9.1f} us ", _listed(ratios(row)), flush=True
            )
            if file:  # After each row, so that a run that is cut short keeps what it measured.
                file.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1))
    for direction in dict.fromkeys(row["direction"] for row in rows):
        chosen = [ratios(row) for row in rows if row["direction"] == direction]
        for title, summary in (("geometric mean", statistics.geometric_mean), ("worst", min)):
            values = {name: summary([each[name] for each in chosen]) for name in chosen[0]}
            print(f"{direction}, {title}:", _listed(values))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=256, help="the size of each tensor")
    parser.add_argument("--json", type=Path, help="a file for the results")
    arguments = parser.parse_args()
    if reason := cuda.why_unavailable():
        raise SystemExit(reason)
    report(arguments.megabytes, arguments.json)
