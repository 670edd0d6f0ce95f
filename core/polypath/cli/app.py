"""Putting the sub-commands together, and turning bad input into one line and exit status 2."""

import contextlib
import io
import os
import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from polypath.machine.worker import leave
from polypath.plugin.registry import Entry, PluginError, installed_plugins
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
    _refuse_repeats(app)
    return app


class _EachOptionOnce(TyperCommand):
    """Otherwise the last of several values would win in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option in given:
            takes_one = not (option.multiple or getattr(option, "is_flag", False))
            if takes_one and not getattr(option, "count", False) and given.count(option) > 1:
                raise InputError(option.opts[0], "it is given more than once, but takes one value")
        return super().parse_args(ctx, args)


def _refuse_repeats(app: typer.Typer) -> None:
    for command in app.registered_commands:
        if command.cls in (None, TyperCommand):
            command.cls = _EachOptionOnce
    for group in app.registered_groups:
        if group.typer_instance:
            _refuse_repeats(group.typer_instance)


def _prepare_streams() -> None:
    """Whatever is printed can be encoded, and no file takes the number of a closed stream."""
    for number in (0, 1, 2):
        try:
            os.fstat(number)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # the lowest free number
    if sys.stderr is None:
        sys.stderr = open(2, "w", errors="backslashreplace", closefd=False)  # noqa: SIM115
    if sys.stdout is None:
        raise InputError("stdout", "it is closed, so the answer would be lost")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _run_command() -> int:
    _prepare_streams()
    status = 0
    try:
        build("".join(sys.argv[1:2]))(prog_name="polypath")
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            raise
        status = stop.code or 0
    sys.stdout.flush()
    return status


def _fail(cause: object) -> int:
    with contextlib.suppress(OSError):
        print(f"error: {cause}", file=sys.stderr)
    return 2


def run() -> None:
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # unwinds workers
    if hasattr(signal, "SIGCHLD"):  # if it is ignored, nobody learns how a worker ended
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        status = _run_command()
    except InputError as error:
        status = _fail(error)
    except MemoryError:
        status = _fail("ran out of memory")
    except BrokenPipeError:  # the reader has had enough, as `head` does
        leave(1)
    except OSError as error:
        # Leave at once, or Python would try to flush a full stdout again, and complain.
        leave(_fail(f"{error.filename or 'cannot write the output'}: {error.strerror or error}"))
    if sys.argv[1:2] == ["verify"]:  # tearing the interpreter down would take a tenth of the time
        leave(status)
    sys.exit(status)
