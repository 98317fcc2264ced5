"""What l2norm gains in whole models, including those where it barely matters.

python -m benchmarks.whole_models
"""

import typer

from benchmarks.files import FOLDER, Folder, exported
from benchmarks.models import MODELS, MORE_MODELS
from l2norm.bench import machine
from l2norm.bench.whole_model import compare_model
from l2norm.cli.output import print_line, print_table


def main(folder: Folder = FOLDER) -> None:
    rows = []
    for name, build in {**MORE_MODELS, **MODELS}.items():
        path = exported(folder / "whole_models" / f"{name}.onnx", build)
        for threads in (1, 2):
            report, routes, _ = compare_model(path, threads, 2.5, path.with_suffix(".npz"))
            stock, fallback, kernel = routes[:3]
            time = stock.timing.median
            rows.append(
                (
                    *(name, len(report.sites), threads, f"{stock.share:.1%}", f"{time * 1e3:.2f}"),
                    *(f"{time / route.timing.median:.2f}x" for route in (kernel, fallback)),
                    " / ".join(f"{r.peak_megabytes:.0f}" for r in (stock, kernel, fallback)),
                    f"{kernel.difference:.0e}",
                )
            )
    columns = ("model", "nodes", "threads", "normalisation", "stock, ms", "kernel", "fallback")
    title = "Speed-up over torch.onnx.export's file, in ONNX Runtime"
    print_table(title, (*columns, "peak MB: stock / kernel / fallback", "difference"), rows)
    print_line(machine.summary(machine.describe()))


if __name__ == "__main__":
    typer.run(main)
