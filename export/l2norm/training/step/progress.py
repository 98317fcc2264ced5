"""Shows the stage of a long job on a terminal, and prints nothing anywhere else."""

import logging
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext


@contextmanager
def muted(name: str, level: int) -> Iterator[None]:
    """The logger of that name meanwhile passes on only what has this level or a higher one."""
    logger = logging.getLogger(name)
    before = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(before)


@contextmanager
def stages() -> Iterator[Callable[[str], None]]:
    """Call the result with the name of each stage as it begins. The line is erased at the end."""
    # Importing rich draws a random number, which would shift a program that has set its seed.
    seeded = random.getstate()
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    random.setstate(seeded)
    is_terminal = bool(sys.stderr and sys.stderr.isatty())
    columns = SpinnerColumn(), "{task.description}", TimeElapsedColumn()
    console = Console(stderr=True)
    progress = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    # It warns of details of PyTorch's translations, which no user can change.
    with muted("onnx_ir", logging.ERROR), progress if is_terminal else nullcontext():
        task = progress.add_task("")
        yield lambda stage: progress.update(task, description=stage, refresh=is_terminal)
