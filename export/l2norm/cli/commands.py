"""The list of commands. Each imports what it needs when it runs, so --help is instant."""

import logging
import warnings
from typing import Annotated

import typer

from l2norm.cli.bench import bench
from l2norm.cli.demo import demo
from l2norm.cli.doctor import doctor
from l2norm.cli.engine import engine
from l2norm.cli.export import export
from l2norm.cli.fuse import fuse, inspect, unfuse
from l2norm.cli.output import reporting_errors, show_warning
from l2norm.cli.verify import verify

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        typer.echo(f"l2norm {metadata.version('l2norm')}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """One L2 normalisation operator for PyTorch, ONNX Runtime and TensorRT.

    \b
    Examples:
      l2norm demo
      l2norm fuse model.onnx -o fused.onnx
      l2norm verify fused.onnx --against model.onnx
    """


for command in (demo, export, inspect, fuse, unfuse, verify, bench, engine, doctor):
    app.command()(reporting_errors(command))


class _OnlyOurLogs(logging.Logger):
    """PyTorch and ONNX log pages about their own workings; what matters comes back as an exception.

    TensorRT's warnings come through `l2norm.trt`. Levels would not do: PyTorch resets its own.
    """

    def handle(self, record: logging.LogRecord) -> None:
        if self.name.startswith("l2norm."):
            show_warning(record.getMessage())


def main() -> None:
    logging.setLoggerClass(_OnlyOurLogs)
    logging.root.addHandler(logging.NullHandler())
    warnings.simplefilter("ignore", FutureWarning)
    warnings.simplefilter("ignore", DeprecationWarning)
    warnings.showwarning = show_warning
    app()
