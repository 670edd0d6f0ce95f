"""The `polypath` command."""

from polypath.cli.app import main

__all__ = ["main"]
