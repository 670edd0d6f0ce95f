"""The commands that say how robust a model is around given inputs."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import polypath
from polypath.cli.measures import measure_command
from polypath.cli.options import Chain, Norm, amount
from polypath.cli.verify import named_networks
from polypath_specs import InputError

_EITHER = "give either --query alone, or --inputs with --epsilon"
_DATA_OPTIONS = ("labels", "header", "shape", "clip", "white", "mean", "std", "limit", "norm")
_IMAGE_OPTIONS = ("classes", "resize", "crop", "interpolation")

_Models = Annotated[list[str], typer.Argument(metavar="MODEL...", help=".onnx or .nnet files.")]
_Target = Annotated[str | None, typer.Option(metavar="K|NAME", help="Only this class is a rival.")]
_Timeout = Annotated[float, typer.Option(metavar="SECONDS", help="For each input.")]
_Precision = Annotated[
    float, typer.Option(metavar="STEP", parser=amount, help="Of what is proved.")
]


@measure_command
def radius(
    models: _Models,
    norm: Norm = "inf",
    precision: _Precision = 0.001,
    chain: Chain = "default",
    target: _Target = None,
    timeout: _Timeout = 10,
    epsilon: Annotated[
        float | None,
        typer.Option(metavar="E", parser=amount, help="Give certified accuracy at this radius."),
    ] = None,
    export: Annotated[
        Path | None, typer.Option(metavar="DIR", help="With --epsilon: save VNN-LIB instances.")
    ] = None,
    **shared: Any,
) -> list[Any]:
    """Certify a radius around each input, and attack it from outside."""
    shared |= {"norm": norm, "chain": chain, "target": target, "timeout": timeout}
    if epsilon is not None:
        return polypath.certify(models, epsilon=epsilon, export=export, **shared)
    if export:
        raise InputError("--export", "it needs --epsilon")
    return polypath.radius(models, precision=precision, **shared)


@measure_command
def bounds(
    models: Annotated[list[str], typer.Argument(metavar="[NAME=]MODEL...")],
    query: Annotated[
        str | None, typer.Option(metavar="FILE", help="Over this query's input boxes.")
    ] = None,
    epsilon: Annotated[
        float | None,
        typer.Option(metavar="E", parser=amount, help="Within this distance of each of --inputs."),
    ] = None,
    norm: Norm = "inf",
    chain: Annotated[
        list[str], typer.Option(metavar="PRESET|FILE.toml|a,b,c", help="Repeat it to compare.")
    ] = ["tight"],  # noqa: B006
    timeout: _Timeout = 10,
    **shared: Any,
) -> list[Any]:
    """Bound every output, over a query's region or around inputs."""
    if (query is None) == (epsilon is None) or (query is not None and shared["inputs"]):
        raise InputError("bounds", _EITHER)
    findings: list[Any] = []
    if query is None:
        shared |= {"epsilon": epsilon, "norm": norm}
    else:
        _refuse_data_options(shared | {"norm": None if norm == "inf" else norm})
        del shared["inputs"]
    for stages in chain:
        if query is None:
            findings += polypath.input_bounds(models, chain=stages, timeout=timeout, **shared)
        else:
            networks = named_networks(models)
            found = polypath.query_bounds(query, networks, chain=stages, timeout=timeout, **shared)
            findings.append(found)
            shared["progress"](found, len(findings), len(chain))
        shared["started"] = None  # each later chain has its whole time
    if query is not None:  # a chain that was stopped early has not learnt their proper names
        named = max(findings, key=lambda found: len(found.outputs))
        findings = [replace(found, model=named.model, input=named.input) for found in findings]
    return findings


def _refuse_data_options(given: dict[str, Any]) -> None:
    for name in (*_DATA_OPTIONS, *_IMAGE_OPTIONS, "cluster"):
        if given[name] is not None:
            raise InputError("bounds", f"{_EITHER}; --{name} is for --inputs")


@measure_command
def clever(
    models: _Models,
    norm: Norm = "inf",
    radius: Annotated[
        float | None,
        typer.Option(
            metavar="R",
            parser=amount,
            help="Of the samples. [default: 0.1, 3 or 30 times the range]",
        ),
    ] = None,
    batches: Annotated[int, typer.Option(metavar="N", help="Each gives one maximum.")] = 50,
    samples: Annotated[int, typer.Option(metavar="N", help="In each batch.")] = 64,
    target: _Target = None,
    order: Annotated[int, typer.Option(metavar="1|2", help="2 uses the Hessian.")] = 1,
    transform: Annotated[
        str | None, typer.Option(metavar="bits=N|jpeg=QUALITY", help="It stands before the model.")
    ] = None,
    seed: int = 0,
    **shared: Any,
) -> list[Any]:
    """Estimate the radius by the CLEVER score, which is no certificate."""
    shared |= {"norm": norm, "radius": radius, "batches": batches, "samples": samples}
    return polypath.clever(
        models, target=target, order=order, transform=transform, seed=seed, **shared
    )


@measure_command
def lipschitz(
    models: _Models,
    norm: Norm = "inf",
    epsilon: Annotated[
        float | None,
        typer.Option(
            metavar="E", parser=amount, help="Where it holds. [default: for the largest radius]"
        ),
    ] = None,
    chain: Chain = "multipath",
    target: _Target = None,
    timeout: _Timeout = 10,
    **shared: Any,
) -> list[Any]:
    """Certify a local Lipschitz constant by Fast-Lip, and the radius that follows."""
    shared |= {"norm": norm, "chain": chain, "target": target, "timeout": timeout}
    return polypath.lipschitz(models, epsilon=epsilon, **shared)


@measure_command
def context(
    models: _Models,
    perturbation: Annotated[
        list[str], typer.Option(metavar="haze|contrast|blur", help="One or more, or a plugin's.")
    ],
    precision: _Precision = 0.002,
    chain: Chain = "line",
    prove: Annotated[bool, typer.Option("--prove/--test-only", help="Or only bisect.")] = True,
    timeout: _Timeout = 10,
    **shared: Any,
) -> list[Any]:
    """Prove how much haze, contrast or blur each image can take."""
    names = dict.fromkeys(name.strip() for names in perturbation for name in names.split(","))
    shared |= {"precision": precision, "chain": chain, "prove": prove, "timeout": timeout}
    return polypath.context(models, perturbation=list(names), **shared)
