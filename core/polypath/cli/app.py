"""Putting the sub-commands together, and turning bad input into one line and exit status 2."""

import signal
import sys
from typing import Annotated

import typer

from polypath.api import installed_plugins
from polypath.registry import Entry, PluginError
from polypath.supervisor import leave
from polypath.version import __version__
from polypath_specs import InputError

_BUILT_IN = {
    "verify": "verify",
    **dict.fromkeys(["radius", "bounds", "context", "clever", "lipschitz"], "robustness"),
    **dict.fromkeys(["bench", "report"], "bench"),
    **dict.fromkeys(["examples", "inspect", "plugins", "supports"], "about"),
}


def _top(
    context: typer.Context,
    name: Annotated[bool, typer.Option("--name", help="Print the solver's name.")] = False,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Prove properties of neural networks, or find counterexamples."""
    if name or version:
        print("polypath" if name else __version__)
        raise typer.Exit
    if not context.invoked_subcommand:
        print(context.get_help())


def build(chosen: str = "") -> typer.Typer:
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback(invoke_without_command=True)(_top)
    commands = {n: Entry("polypath", f"polypath.cli.{m}:{n}") for n, m in _BUILT_IN.items()}
    for name, entry in installed_plugins().entries["commands"].items():
        if commands.setdefault(name, entry) is not entry:
            raise PluginError(entry.plugin, f"the command {name!r} is taken by polypath")
    for name in [chosen] if chosen in commands else commands:  # each takes time to set up
        settings = {"ignore_unknown_options": True} if name == "supports" else {}
        if isinstance(command := commands[name].load(), typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name, context_settings=settings)(command)
    return app


def run() -> None:
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # unwinds workers
    status = 0
    try:
        build("".join(sys.argv[1:2]))(prog_name="polypath")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        status = 2
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            raise
        status = stop.code or 0
    if sys.argv[1:2] == ["verify"]:  # tearing the interpreter down would take a tenth of the time
        leave(status)
    sys.exit(status)
