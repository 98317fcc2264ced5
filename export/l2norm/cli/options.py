"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[Path, typer.Argument(help="An ONNX file.", metavar="MODEL", show_default=False)]
Output = Annotated[
    Path, typer.Option("--output", "-o", metavar="FILE", help="The ONNX file to write.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]
Inputs = Annotated[
    Path | None,
    typer.Option("--inputs", metavar="FILE.npz", help="Arrays by input name. Default: generated."),
]
Sizes = Annotated[
    list[str] | None,
    typer.Option(
        "--size",
        metavar="NAME=SIZE",
        help="The size of a dynamic dimension (batch=8) or of a whole input (pixels=1x3x224x224) "
        "in generated inputs. Repeatable. Default: 2 on axis 0, else 32.",
    ),
]
