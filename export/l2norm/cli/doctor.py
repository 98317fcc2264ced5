"""`l2norm doctor`."""

from dataclasses import asdict, astuple

import typer

from l2norm.cli import options
from l2norm.cli.output import print_json, print_table, progress


def doctor(as_json: options.Json = False) -> None:
    """Show what is installed, and how to fix what is not.

    Exit status 1 means that something installed is broken. A missing optional part is no error.

    \b
    Example:
      l2norm doctor
    """
    with progress("Looking"):
        from l2norm.doctor import examine

        findings = examine()
    if as_json:
        print_json({"findings": [asdict(finding) for finding in findings]})
    else:
        print_table("This machine", ("part", "status", "found", "fix"), map(astuple, findings))
    raise typer.Exit(int(any(finding.status == "broken" for finding in findings)))
