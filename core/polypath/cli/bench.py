"""`polypath bench` runs lists of instances, and `polypath report` compares runs."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from polypath.cli.options import Arithmetic, Chain, Cluster, Cores, Device, NnetUnits
from polypath.cli.progress import Counter
from polypath_specs import InputError
from polypath_specs.files import locked


def _tell(text: object) -> None:
    from polypath.report.table import printable

    print(printable(text), file=sys.stderr)


def _warn(problem: InputError) -> None:
    _tell(f"warning: {problem}")


def bench(
    lists: Annotated[
        list[Path],
        typer.Argument(
            metavar="FOLDER_OR_CSV...", help="instances.csv files, or folders that hold some."
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where results go, and go on from.")],
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", min=0, help="[default: each instance's own]")
    ] = None,
    family: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only these; * stands for anything.")
    ] = None,
    match: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Only where a file's path holds it.")
    ] = None,
    vnnlib_version: Annotated[
        Literal["1.0", "2.0"], typer.Option(help="The folder to take where a family has both.")
    ] = "1.0",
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
    nnet_units: NnetUnits = None,
    cores: Cores = None,
    device: Device = "cpu",
    cluster: Cluster = None,
    refresh: Annotated[
        bool, typer.Option("--refresh", help="Replace results whose files or timeout have changed.")
    ] = False,
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace all results in DIR, or those a filter chooses."),
    ] = False,
) -> None:
    """Run VNN-COMP benchmarks.

    Exits with 1 if a verdict contradicts an expected.csv, and with 2 if every instance fails.
    """
    from polypath.bench.earlier import Redo, take_stock
    from polypath.bench.instances import choose, read_instances
    from polypath.bench.results import Results
    from polypath.bench.runs import Settings, run_instances
    from polypath.engine.chain import read_chain
    from polypath.machine.budget import machine_budget
    from polypath.plugin.registry import installed_plugins

    if cluster and jobs:
        raise InputError("--jobs", "on a cluster, each of Dask's threads runs one instance")
    machine_budget(cores, None, device)  # checks them
    steps = read_chain(chain, installed_plugins())
    settings = Settings(steps, arithmetic, jobs, cores, device, cluster, nnet_units)
    instances = read_instances(lists, timeout, vnnlib_version, _warn)
    chosen = {number: instances[number] for number in choose(instances, family or (), match or ())}
    redo: Redo = "changed" if refresh else "nothing"
    if overwrite:
        redo = "chosen" if family or match else "all"
    with locked(out):
        earlier = take_stock(out, chosen.values(), settings, redo)
        done = {entry.key for entry in earlier.kept}
        pending = {
            number: instance for number, instance in chosen.items() if instance.key not in done
        }
        if count := len(chosen) - len(pending):
            _tell(f"{count:,} of {len(chosen):,} results are from before")
        with Results(out, instances, earlier) as results, Counter("instances") as counter:
            runs = run_instances(pending, settings) if pending else ()
            for count, (number, run) in enumerate(runs, 1):
                entry = results.add(number, run)
                if entry.note and not entry.verdict == entry.expected == "error":
                    counter.clear()
                    _tell(f"{entry.verdict}: {entry.name}: {entry.note}")
                counter.show(count, len(pending))
            summary = results.finish(chosen)
    for entry in summary.wrong:
        _tell(f"WRONG: {entry.name}: {entry.verdict}, but {entry.expected} is expected")
    if crashed := summary.crashed:
        _tell(f"warning: a stage crashed on {len(crashed):,} instances; first, {crashed[0].note}")
    print(summary.table)
    if not summary.checked:
        raise InputError(out, "nothing was checked, as every instance failed")
    raise typer.Exit(1 if summary.wrong else 0)


def report(
    runs: Annotated[
        list[Path],
        typer.Argument(
            metavar="DIR_OR_CSV...", help="Folders of bench, or any tool's results.csv."
        ),
    ],
    benchmarks: Annotated[
        list[Path] | None,
        typer.Option(metavar="FOLDER_OR_CSV", help="For the timeouts and the expected verdicts."),
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", min=0, help="Later answers do not count.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option("--report", "--html", metavar="FILE.html", help="Also as a page.")
    ] = None,
    spreadsheet: Annotated[
        Path | None, typer.Option("--csv", metavar="FILE.csv", help="Also a row for each instance.")
    ] = None,
) -> None:
    """Compare benchmark runs: scores, solved counts, times and conflicts."""
    from polypath.bench.comparison import Comparison
    from polypath.bench.instances import VERSIONS, read_instances
    from polypath.bench.report import check_spreadsheet, parts, write_page, write_spreadsheet
    from polypath.report import check_report

    if report:
        check_report(report)
    if spreadsheet:
        check_spreadsheet(spreadsheet)
    lists = [read_instances(benchmarks or [], version=version) for version in VERSIONS]
    comparison = Comparison(runs, lists, timeout)
    print(*parts(comparison), sep="\n\n")
    if report:
        write_page(report, comparison)
    if spreadsheet:
        write_spreadsheet(spreadsheet, comparison)
