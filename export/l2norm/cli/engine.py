"""`l2norm engine`."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from l2norm.cli import options
from l2norm.cli.destinations import destination
from l2norm.cli.output import print_json, print_line, printable


def _shapes(*flags: str, help: str) -> Any:
    return typer.Option(*flags, metavar="NAME:1x3,...", help=help, show_default=False)


def engine(
    model: options.Model,
    output: Annotated[
        Path, typer.Option("--output", "-o", "--saveEngine", metavar="FILE", help="The engine.")
    ],
    min_shapes: Annotated[str, _shapes("--minShapes", help="Default: the usual shapes.")] = "",
    opt_shapes: Annotated[
        str, _shapes("--optShapes", "--shapes", help="The usual shapes of dynamic inputs.")
    ] = "",
    max_shapes: Annotated[str, _shapes("--maxShapes", help="Default: the usual shapes.")] = "",
    plugin: Annotated[
        bool, typer.Option(help="Without it, our nodes become TensorRT's own layers.")
    ] = True,
    embed_plugin: Annotated[
        bool, typer.Option("--embed-plugin", help="Store the C++ plugin in the engine.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Build a TensorRT engine with one plugin layer for each fused node.

    \b
    Examples:
      l2norm engine fused.onnx -o model.engine
      l2norm engine fused.onnx -o model.engine --optShapes=x:8x384 --maxShapes=x:64x384
    """
    from l2norm.trt import installed
    from l2norm.trt.building import build
    from l2norm.trt.profiles import Profile, parse_shapes

    profile = Profile(*map(parse_shapes, (min_shapes, opt_shapes, max_shapes)))
    with destination(output, model) as staged, _progress_bars() as on_progress:
        built = build(model, profile, plugin, embed_plugin, on_progress=on_progress)
        staged.write_bytes(built.engine)

    counts = {"sites": built.sites, "plugin_layers": built.plugin_layers}
    if as_json:
        print_json({"tensorrt": installed(), "bytes": len(built.engine), **counts})
        return
    print_line(f"Wrote {output} ({len(built.engine):,} bytes) with {installed()}.")
    print_line(f"Sites: {built.sites}. Plugin layers: {built.plugin_layers}.")
    if not built.sites:
        print_line("The file has no fused node. `l2norm fuse` makes them.")
    elif built.plugin_layers and not embed_plugin:
        print_line("To load it, first call l2norm.trt.register(), or load libl2norm_trt.")


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Ctrl-C would surface inside one of TensorRT's callbacks, which swallow exceptions."""
    interrupted = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
        if interrupted.is_set():
            raise KeyboardInterrupt


@contextmanager
def _progress_bars() -> Iterator[Callable[[str, int, int], bool]]:
    """One bar for each phase that is under way."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with bars, _deferred_interrupt() as interrupted:
        bars.add_task("Building the engine", total=None)
        tasks: dict[str, TaskID] = {}

        def show(phase: str, done: int, total: int) -> bool:
            if phase not in tasks:
                tasks[phase] = bars.add_task(printable(phase), total=total)
            bars.update(tasks[phase], completed=done)
            if done >= total:
                bars.remove_task(tasks.pop(phase))
            return not interrupted.is_set()

        yield show
