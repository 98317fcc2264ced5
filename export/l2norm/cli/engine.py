"""`l2norm engine`."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from l2norm.cli import options
from l2norm.cli.destinations import destination
from l2norm.cli.output import print_json, print_line, printable
from l2norm.errors import L2NormError

if TYPE_CHECKING:
    from l2norm.trt.building import Attempt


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
        bool | None,
        typer.Option(
            help="Use our plugin, or only TensorRT's own layers. Default: whichever is better.",
            show_default=False,
        ),
    ] = None,
    embed_plugin: Annotated[
        bool, typer.Option("--embed-plugin", help="Use the C++ plugin, and store it in the engine.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Build a TensorRT engine with standard layers and with the plugin, and keep the better.

    \b
    Examples:
      l2norm engine fused.onnx -o model.engine
      l2norm engine fused.onnx -o model.engine --optShapes=x:8x384 --maxShapes=x:64x384
    """
    from l2norm.graph import load_model, our_nodes
    from l2norm.trt import installed
    from l2norm.trt.building import build
    from l2norm.trt.profiles import Profile, parse_shapes

    profile = Profile(*map(parse_shapes, (min_shapes, opt_shapes, max_shapes)))
    if plugin and not our_nodes(load_model(model)):
        raise L2NormError(
            f"{str(model)!r} has no fused node for the plugin: run `l2norm fuse` first"
        )
    with destination(output, model) as staged, _progress_bars() as on_progress:
        built = build(model, profile, plugin, embed_plugin, on_progress=on_progress)
        staged.write_bytes(built.engine.data)

    size, plugin_layers = len(built.engine.data), built.plugin_layers
    nodes, needs_plugin = sum(built.attempts[0].routes.values()), plugin_layers and not embed_plugin
    if as_json:
        print_json(
            {
                "tensorrt": installed(),
                "bytes": size,
                "sites": nodes,
                "plugin_layers": plugin_layers,
                "needs_plugin": bool(needs_plugin),
                "reason": built.reason,
                "engines": [attempt._asdict() for attempt in built.attempts],
            }
        )
        return
    print_line(f"Wrote {output} ({size:,} bytes) with {installed()}.")
    if not nodes:
        print_line("The file has no fused node. `l2norm fuse` makes them.")
        return
    for number, text in enumerate(map(_describe, built.attempts)):
        print_line(f"  {'Tried' if number else 'Chose'} {text}")
    if built.reason:
        print_line(built.reason)
    if needs_plugin:
        print_line("It needs our plugin: first call l2norm.trt.register(), or load libl2norm_trt.")
    elif plugin_layers:
        print_line("It carries our plugin as code, so its runtime must allow host code.")
    else:
        print_line("It needs nothing of ours to load.")


def _describe(attempt: "Attempt") -> str:
    def counted(count: int, noun: str) -> str:
        return f"{count} {noun}{'s' * (count != 1)}"

    routes = (f"{route} for {counted(count, 'node')}" for route, count in attempt.routes.items())
    figures = [counted(attempt.kernels, "kernel")] if attempt.kernels else []
    figures += [f"{attempt.seconds * 1e3:.3f} ms"] if attempt.seconds else []
    return " and ".join(routes) + (f": {', '.join(figures)}" if figures else "")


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
