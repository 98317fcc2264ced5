"""All that the commands print. Results go to stdout; progress and errors go to stderr."""

import functools
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

import typer

from l2norm.errors import L2NormError

if TYPE_CHECKING:
    from rich.text import Text

COULD_NOT_RUN = 2
_COLOURS = {
    "ok": "green",
    "agrees": "green",
    "faster": "green",
    "missing": "yellow",
    "could not run": "yellow",
    "broken": "red",
    "differs": "red",
    "slower": "red",
}
_PIPE_WIDTH = 10_000  # Keeps each row on one line, for grep.


def printable(value: object) -> str:
    """Text with its control characters spelled out, so that a name cannot drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def _encodable(value: object) -> str:
    """Printable, and with escapes for what stdout cannot hold. On Windows, a pipe is not UTF-8."""
    encoding = sys.stdout.encoding or "utf-8"
    return printable(value).encode(encoding, "backslashreplace").decode(encoding)


def _one_line(value: object) -> str:
    return printable(" ".join(str(value).split()))


def _text(value: object) -> "Text":
    from rich.text import Text

    text = _encodable(value)
    return Text(text, style=_COLOURS.get(text, ""))


def print_line(value: object = "") -> None:
    typer.echo(_encodable(value))


def print_not_run(obstacles: Mapping[str, str]) -> None:
    """One line for each cause, with all that it kept from running."""
    for cause in dict.fromkeys(obstacles.values()):
        names = (name for name, obstacle in obstacles.items() if obstacle == cause)
        print_line(f"not run: {'; '.join(names)}: {cause}")


def print_json(data: Any) -> None:
    """With null for NaN and infinity, which JSON lacks."""
    finite = json.loads(json.dumps(data), parse_constant=lambda _: None)
    typer.echo(json.dumps(finite, indent=2))


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Nothing if there are no rows. Columns that are empty throughout are left out."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    filled = [cells for cells in zip(columns, *rows, strict=True) if any(map(str, cells[1:]))]
    if not filled:
        return
    headers, *body = zip(*filled, strict=True)
    wrapping = (Column(_text(header), overflow="fold") for header in headers)
    table = Table(*wrapping, box=box.SIMPLE_HEAD, show_edge=False)
    for row in body:
        table.add_row(*map(_text, row))
    print_line(title)
    Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH).print(table, "")


@contextmanager
def progress(step: str) -> Iterator[Callable[[str], None]]:
    """Show a spinner, and yield the function that names the next step."""
    from rich.console import Console

    # What the user's own code prints must not end up in the JSON.
    with Console(stderr=True).status(_text(step)) as status, redirect_stdout(sys.stderr):
        yield lambda step: status.update(_text(step))


def show_warning(message: Warning | str, *_: object, **__: object) -> None:
    typer.echo(f"warning: {_one_line(message)}", err=True)


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Turn any failure into one line and exit status 2, unless L2NORM_TRACEBACK is set."""

    @functools.wraps(command)
    def guarded(*args: Any, **kwargs: Any) -> None:
        try:
            command(*args, **kwargs)
        except (typer.Exit, typer.Abort, typer.BadParameter, BrokenPipeError):
            raise
        except Exception as error:
            if os.environ.get("L2NORM_TRACEBACK"):
                raise
            kind = "" if isinstance(error, L2NormError) else f"{type(error).__name__}: "
            typer.echo(f"error: {kind}{_one_line(error)}", err=True)
            raise typer.Exit(COULD_NOT_RUN) from error

    return guarded
