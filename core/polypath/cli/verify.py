"""`polypath verify`, as the VNN-LIB standard defines it."""

import contextlib
import json
import math
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from polypath import api
from polypath.cli.options import Arithmetic, Chain, Cores, Device, NnetUnits
from polypath.engine.result import Result, StageReport
from polypath.engine.run import Progress
from polypath.model.schema import to_tensor
from polypath.verification.record import Record
from polypath.version import STARTED
from polypath_specs import InputError
from polypath_specs.files import blaming, replacing

_SHOWN_BOUNDS = 10


def verify(
    query: Annotated[str, typer.Argument(metavar="QUERY", help="A VNN-LIB file, perhaps gzipped.")],
    network: Annotated[
        list[str],
        typer.Option(metavar="[NAME=]MODEL", help="An .onnx or .nnet file, for each network."),
    ],
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", min=0, help="[default: none]")
    ] = None,
    chain: Chain = "default",
    arithmetic: Arithmetic = "declared",
    nnet_units: NnetUnits = None,
    cores: Cores = None,
    device: Device = "cpu",
    memory: Annotated[
        int | None, typer.Option(metavar="MB", min=1, help="[default: most of what is free]")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead.")] = False,
    serialise_assignments: Annotated[
        Path | None,
        typer.Option(
            "--serialise-assignments",
            "--assignments",
            metavar="DIR",
            help="Write the counterexample as DIR/NAME.pb.",
        ),
    ] = None,
) -> None:
    """Decide a query: sat (with a counterexample), unsat, unknown or timed-out."""
    if timeout is not None:
        timeout = max(timeout - (time.monotonic() - STARTED), 0.0) if timeout > 0 else timeout
    networks = named_networks(network)
    if serialise_assignments:
        _check_folder(serialise_assignments)
    with _display() as progress:
        record, stop = Record(progress), None
        try:
            result = api.verify(
                query,
                networks,
                timeout=timeout,
                chain=chain,
                arithmetic=arithmetic,
                nnet_units=nnet_units,
                cores=cores,
                device=device,
                memory=memory and memory << 20,
                progress=record,
            )
        except SystemExit as signalled:  # what SIGTERM becomes
            result, stop = record.cut_short("unknown", "stopped by a signal"), signalled
    if serialise_assignments:
        _serialise(result, record.tensors, serialise_assignments)
    _show(result, as_json, assignment=not serialise_assignments)
    if stop:
        raise stop


def named_networks(arguments: list[str]) -> api.Networks:
    """A path may hold `=` too, so an argument that names a file is taken whole."""
    named: dict[str, str] = {}
    for argument in arguments:
        pair = re.fullmatch(r"([^=/\\]+)=(.+)", argument, re.DOTALL)
        if not pair or os.path.exists(argument):
            if len(arguments) > 1:
                raise InputError(argument, "with several models, give each as NAME=MODEL")
            return argument
        if pair[1] in named:
            raise InputError(argument, f"the network {pair[1]} is given twice")
        named[pair[1]] = pair[2]
    return named


def _show(result: Result, as_json: bool, assignment: bool = True) -> None:
    if as_json:
        print(json.dumps(result.as_json()))
    else:
        print(result.verdict)
        if result.witness and assignment:
            print(result.assignment())
    sys.stdout.flush()
    if result.reason:
        print(
            f"{'warning' if result.verdict == 'unsat' else result.verdict}: {result.reason}",
            file=sys.stderr,
        )
    for line in _how_far(result):
        print(f"  {line}", file=sys.stderr)
    for trusted in result.rests_on:
        print(f"note: this proof rests on {trusted}", file=sys.stderr)


def _how_far(result: Result) -> Iterator[str]:
    """What was achieved, if there is no answer."""
    if result.verdict in ("sat", "unsat") or not result.stages:
        return
    yield "stages: " + ", ".join(f"{stage.name} {stage.seconds:.2f} s" for stage in result.stages)
    if result.open_bounds:
        worst = sorted(result.open_bounds.items(), key=lambda pair: pair[1])
        yield "best bounds, which must get above 0:"
        for number, bound in worst[:_SHOWN_BOUNDS]:
            yield f"  {bound:10.4g}  disjunct {number}: {result.conditions.get(number, '')}"
        if len(worst) > _SHOWN_BOUNDS:
            yield f"  and {len(worst) - _SHOWN_BOUNDS:,} that are nearer (see --json)"
        yield f"proved: {math.floor(1000 * result.share_proved) / 10:g}% of the region"
    if miss := result.nearest_miss:
        yield f"nearest miss: by {miss.violation:.4g}, on disjunct {miss.disjunct}"


def _check_folder(folder: Path) -> None:
    """That a witness could be saved there, before any time is spent on finding one."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        raise InputError(nearest, "expected a folder that can be written to")


def _serialise(result: Result, tensors: Sequence[str], folder: Path) -> None:
    """No file of the query's tensors is left from an earlier run. Other files are the user's."""
    with blaming(folder):
        for name in tensors:
            (folder / f"{name}.pb").unlink(missing_ok=True)
        for variable in result.witness:
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(folder / f"{variable.name}.pb", "wb") as file:
                file.write(to_tensor(variable.value, variable.name).SerializeToString())


@contextlib.contextmanager
def _display() -> Iterator[Progress | None]:
    """On a terminal: a line for each stage, rewritten as it runs."""
    if not sys.stderr.isatty():
        yield None
        return
    shown = 0.0

    def progress(name: str, news: str | StageReport) -> None:
        nonlocal shown
        if isinstance(news, StageReport):
            left = f"{news.open_disjuncts:,} open"
            line = f"{name:<13}{news.seconds:7.2f} s  {left:<10} {news.note}\n"
        elif time.monotonic() > shown + 0.1:
            line, shown = f"{name:<13}{'':7}    {'':<10} {news}", time.monotonic()
        else:
            return
        print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)

    try:
        yield progress
    finally:
        print("\r\033[K", end="", file=sys.stderr, flush=True)
