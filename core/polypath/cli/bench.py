"""`polypath bench`: run lists of instances, and sum up."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from polypath.cli.options import Arithmetic, Chain


def bench(
    lists: Annotated[
        list[Path],
        typer.Argument(
            metavar="FOLDER_OR_CSV...", help="instances.csv files, or folders that hold some."
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where results go.")],
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", min=0, help="[default: each instance's own]")
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="Instances at a time. [default: easy ones on every core, then one]",
        ),
    ] = None,
    chain: Chain = "default",
    arithmetic: Arithmetic = "declared",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace earlier results in DIR.")
    ] = False,
) -> None:
    """Run VNN-COMP benchmarks. Exits with 1 if a verdict contradicts an expected.csv."""
    from polypath.api import installed_plugins
    from polypath.bench import Results, read_instances, run_instances
    from polypath.chain import read_chain

    read_chain(chain, installed_plugins())  # a mistake here would fail every instance
    instances = read_instances(lists, timeout)
    with Results(out, instances, overwrite) as results, _bar(len(instances)) as advance:
        for run in run_instances(instances, {"chain": chain, "arithmetic": arithmetic}, jobs):
            results.add(run)
            if complaint := run.complaint():
                print(complaint, file=sys.stderr)
            advance()
    print(results.summary())
    raise typer.Exit(1 if results.wrong else 0)


@contextlib.contextmanager
def _bar(total: int) -> Iterator[Callable[[], None]]:
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich import progress
    from rich.console import Console

    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=2
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda: bar.advance(task)
