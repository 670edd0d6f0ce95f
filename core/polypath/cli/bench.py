"""`polypath bench` runs lists of instances, and `polypath report` compares runs."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from polypath.cli.options import Arithmetic, Chain, Cluster, Cores, Device
from polypath.cli.progress import Counter
from polypath_specs import InputError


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
    cores: Cores = None,
    device: Device = "cpu",
    cluster: Cluster = None,
    refresh: Annotated[
        bool, typer.Option("--refresh", help="Replace results whose files or timeout have changed.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace all earlier results in DIR.")
    ] = False,
) -> None:
    """Run VNN-COMP benchmarks. Exits with 1 if a verdict contradicts an expected.csv."""
    from polypath.api import installed_plugins
    from polypath.bench.instances import choose, read_instances
    from polypath.bench.results import Results
    from polypath.bench.runs import Settings, run_instances
    from polypath.chain import read_chain
    from polypath.report.table import printable

    def complain(word: str, entry: Any, cause: str) -> None:
        names = f"{entry.category} {entry.onnx} {entry.vnnlib}"
        print(printable(f"{word}: {names}: {cause}"), file=sys.stderr)

    if cluster and jobs:
        raise InputError("--jobs", "on a cluster, each of Dask's threads runs one instance")
    settings = Settings(
        read_chain(chain, installed_plugins()), arithmetic, jobs, cores, device, cluster
    )
    instances = read_instances(lists, timeout, vnnlib_version)
    chosen = choose(instances, family or (), match or ())
    redo: Any = "all" if overwrite else "changed" if refresh else "nothing"
    with Results(out, instances, settings, redo) as results, Counter("instances") as counter:
        pending = {number: instances[number] for number in chosen if number not in results.done}
        if earlier := len(chosen) - len(pending):
            counter.clear()
            print(f"{earlier:,} of {len(chosen):,} results are from before", file=sys.stderr)
        for done, (number, run) in enumerate(
            run_instances(pending, settings) if pending else (), 1
        ):
            entry = results.add(number, run)
            if entry.note and entry.verdict != entry.expected:
                counter.clear()
                complain(entry.verdict, entry, entry.note)
            counter.show(done, len(pending))
    table, wrong = results.summary(chosen)
    for entry in wrong:
        complain("WRONG", entry, f"{entry.verdict}, but {entry.expected} is expected")
    print(table)
    raise typer.Exit(1 if wrong else 0)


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
    from polypath.bench.instances import read_instances
    from polypath.bench.report import parts, write_page, write_spreadsheet
    from polypath.report import check_report

    if report:
        check_report(report)
    if spreadsheet and spreadsheet.exists():
        with spreadsheet.open("rb") as file:
            if not file.read(64).startswith("\ufeffcategory,onnx,vnnlib,truth".encode()):
                raise InputError(spreadsheet, "it exists, and is no earlier report; choose another")
    comparison = Comparison(runs, read_instances(benchmarks or []), timeout)
    print(*parts(comparison), sep="\n\n")
    if report:
        write_page(report, comparison)
    if spreadsheet:
        write_spreadsheet(spreadsheet, comparison)
