"""Times `l2norm.torch.normalize` beside `F.normalize`, eager and compiled, in float32.

Run it from the repository's root: python -m benchmarks.torch_op [threads]
"""

import statistics
import sys
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from l2norm.bench import machine
from l2norm.bench.timing import time_interleaved
from l2norm.cli.output import print_line, print_table
from l2norm.torch import normalize

Normalize = Callable[[Tensor], Tensor]

# Shape and dim, from 1 MB to 200 MB.
SHAPES = [
    ((683, 384), 1),
    ((2048, 768), 1),
    ((32, 8, 256, 64), 3),
    ((1, 256, 60, 80), 1),
    ((8, 512, 38, 38), 1),
    ((1024, 1000), 0),
    ((100_000, 512), 1),
]
SECONDS = 0.3


def forward_and_backward(function: Normalize, x: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
    return (y := function(x)), *torch.autograd.grad(y, x, dy)


def microseconds(calls: Mapping[str, Callable[[], object]], *unchecked: str) -> dict[str, float]:
    for name in calls.keys() - set(unchecked):
        torch.testing.assert_close(calls[name](), calls["eager"]())
    return {name: 1e6 * t.median for name, t in time_interleaved(calls, SECONDS).items()}


def measure(shape: tuple[int, ...], dim: int) -> tuple[dict[str, float], dict[str, float]]:
    """Forward plus backward, and the gradient alone."""
    torch.compiler.reset()
    x, dy = torch.randn(shape, requires_grad=True), torch.randn(shape)
    ours, eager = (partial(f, dim=dim) for f in (normalize, torch.nn.functional.normalize))
    compiled = torch.compile(lambda x: eager(x), dynamic=False)
    functions: dict[str, Normalize] = {"l2norm": ours, "compiled": compiled, "eager": eager}
    both: dict[str, Callable[[], object]] = {
        name: partial(forward_and_backward, f, x, dy) for name, f in functions.items()
    }
    plain = x.detach()
    both["copy and add"] = lambda: (plain * 0.5, plain + dy)
    gradient: dict[str, Callable[[], object]] = {
        name: partial(torch.autograd.grad, functions[name](x), x, dy, retain_graph=True)
        for name in ("l2norm", "eager")
    }
    gradient["a + b"] = partial(torch.add, plain, dy, out=torch.empty(shape))
    return microseconds(both, "copy and add"), microseconds(gradient, "a + b")


def report(title: str, rows: dict[str, dict[str, float]]) -> None:
    names = list(next(iter(rows.values())))
    ratios = {label: [row[n] / row["l2norm"] for n in names[1:]] for label, row in rows.items()}
    means = [statistics.geometric_mean(column) for column in zip(*ratios.values(), strict=True)]
    cells = [
        [label, *(f"{time:,.1f}" for time in row.values()), *(f"{r:.2f}x" for r in ratios[label])]
        for label, row in rows.items()
    ]
    cells.append(["geometric mean", *[""] * len(names), *(f"{mean:.2f}x" for mean in means)])
    print_table(f"{title}, µs", ["", *names, *(f"{name} / l2norm" for name in names[1:])], cells)


def one_vector() -> dict[str, dict[str, float]]:
    x, dy = torch.randn(1, 384), torch.randn(1, 384)
    leaf = x.clone().requires_grad_()
    functions: dict[str, Normalize] = {"l2norm": normalize, "eager": torch.nn.functional.normalize}
    return {
        label: microseconds({name: partial(call, f) for name, f in functions.items()})
        for label, call in {
            "forward": lambda f: f(x),
            "forward and backward": lambda f: forward_and_backward(f, leaf, dy),
        }.items()
    }


def main() -> None:
    if sys.argv[1:]:
        torch.set_num_threads(int(sys.argv[1]))
    print_line(f"{machine.summary(machine.describe())}; {torch.get_num_threads()} thread(s)")
    report("One vector of 384", one_vector())
    results = {
        f"{'x'.join(map(str, shape))} dim {dim}": measure(shape, dim) for shape, dim in SHAPES
    }
    for index, title in enumerate(("Forward and backward", "Gradient alone")):
        report(title, {label: pair[index] for label, pair in results.items()})


if __name__ == "__main__":
    main()
