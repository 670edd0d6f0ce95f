"""`polypath harden`."""

import json
import math
from pathlib import Path
from typing import Annotated

import typer

from polypath import InputError
from polypath.commands import (
    Clip,
    Cores,
    Counter,
    Header,
    Inputs,
    Labels,
    Limit,
    Lost,
    Report,
    White,
    amount,
    locked,
    machine_budget,
    numbers,
    one_core_each,
)
from polypath_plugins.training import start

Holdout = Annotated[float, typer.Option(metavar="SHARE", help="Of the inputs, kept for testing.")]
Seed = Annotated[int, typer.Option(metavar="N", min=0, max=2**32)]


def harden(
    inputs: Inputs,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For models and checkpoints.")],
    labels: Labels = None,
    clip: Clip = None,
    white: White = None,
    header: Header = None,
    limit: Limit = None,
    temperature: Annotated[str, typer.Option(metavar="T[,T...]", help="A model for each.")] = "100",
    density: Annotated[
        str,
        typer.Option(metavar="P[,P...]", help="The share sent. Any after the first is compared."),
    ] = "0.01",
    clients: Annotated[int, typer.Option(metavar="N", min=1, max=1000)] = 10,
    rounds: Annotated[int, typer.Option(metavar="N", min=1)] = 400,
    rate: Annotated[float, typer.Option(metavar="LENGTH", help="Of a client's step.")] = 3.0,
    audit: Annotated[
        int, typer.Option(metavar="N", min=0, help="Inputs to attack and prove.")
    ] = 100,
    epsilon: Annotated[
        float, typer.Option(metavar="E", parser=amount, help="The audit's Linf radius.")
    ] = 0.03,
    holdout: Holdout = 0.2,
    seed: Seed = 0,
    cores: Cores = None,
    as_json: Annotated[bool, typer.Option("--json", help="One object for each model.")] = False,
    report: Report = None,
) -> None:
    """Train with federated defensive distillation, and audit the result."""
    start()
    from polypath.report import check_report
    from polypath_plugins.training import hardening
    from polypath_plugins.training.distillation import Training
    from polypath_plugins.training.examples import read_examples

    densities, temperatures = numbers("--density", density), numbers("--temperature", temperature)
    limits = {"density": (densities, 1), "temperature": (temperatures, 1e4)}
    for name, (values, most) in (
        limits | {"rate": ([rate], 100), "epsilon": ([epsilon], 1e6)}
    ).items():
        if not all(0 < value <= most for value in values):
            raise InputError(f"--{name}", f"expected more than 0, and at most {most:g}")
    if report:
        check_report(report)
    examples = read_examples(inputs, labels, clip, limit, white=white, header=header).split(
        holdout, seed
    )
    plan = Training(clients, rounds, densities[0], rate=rate, seed=seed)
    items: list[hardening.Item] = [(share, None) for share in densities]
    items += [(densities[0], heat) for heat in temperatures]
    job, found = hardening.Hardening(*examples, plan, out, audit, epsilon), dict.fromkeys(items)
    executor = one_core_each(len(found), machine_budget(cores))
    with locked(out), Counter("models") as counter:
        job = job.prepared(list(found))
        pending = [(item, math.inf) for item in reversed(found)]  # the longest first
        for done, (item, outcome) in enumerate(executor.map(job, pending), 1):
            if isinstance(outcome, Lost):
                raise InputError(
                    out, f"training stopped, as {outcome.cause}; run it again to go on"
                )
            found[item] = outcome
            counter.show(done, len(found))
    outcomes: list = list(found.values())
    if as_json:
        for outcome in outcomes:
            print(json.dumps({k: v for k, v in vars(outcome).items() if k != "decisions"}))
    else:
        files = "\n".join(outcome.model for outcome in outcomes)
        parts = [files, *hardening.tables(outcomes, epsilon), hardening.conclusion(outcomes)]
        print(*filter(None, parts), sep="\n\n")
    if report:
        hardening.write_page(report, outcomes, epsilon)
