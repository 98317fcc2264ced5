"""`l2norm doctor`."""

from dataclasses import asdict

import typer

from l2norm.cli import options
from l2norm.cli.output import print_json, print_line, print_table, progress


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
        rows = [(finding.part, finding.status, finding.found) for finding in findings]
        print_table("This machine", ("part", "status", "found"), rows)
        # Outside the table, where a command stays in one piece.
        for finding in findings:
            if finding.fix:
                print_line(f"{finding.part}: {finding.fix}")
    raise typer.Exit(int(any(finding.status == "broken" for finding in findings)))
