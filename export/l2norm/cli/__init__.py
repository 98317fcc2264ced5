"""The `l2norm` command."""

from l2norm.cli.commands import app, main

__all__ = ["app", "main"]
