"""`polypath watermark` and its sub-commands."""

import json
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from polypath import InputError
from polypath.commands import (
    Clip,
    Counter,
    Header,
    Inputs,
    Labels,
    Limit,
    Report,
    White,
    amount,
    blaming,
    new_folder,
)
from polypath_plugins.training import start
from polypath_plugins.training.harden import Holdout, Seed

if TYPE_CHECKING:
    from polypath_plugins.training.certificate import Certificate

watermark = typer.Typer(help="Mark a model with its owner, and check marked models.")

_KeyFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Holds the secret. [default: $POLYPATH_KEY]")
]
_Certificate = Annotated[Path, typer.Option(metavar="FILE", help="From `watermark issue`.")]
_Round = Annotated[int, typer.Option("--round", metavar="N", min=0, help="Each has its signature.")]
_Steps = Annotated[int, typer.Option(metavar="N", min=1, help="Of training, on 64 inputs each.")]
_Json = Annotated[bool, typer.Option("--json", help="One object a line.")]


def _open(certificate: Path, key_file: Path | None) -> "Certificate":
    start()
    from polypath_plugins.training.certificate import read_certificate, read_secret

    return read_certificate(certificate, read_secret(key_file))


def _show(rows: list[dict[str, Any]], as_json: bool) -> None:
    from polypath.report import Table, percent

    cells = [[percent(v) if isinstance(v, float) else v for v in row.values()] for row in rows]
    print("\n".join(map(json.dumps, rows)) if as_json else Table("", list(rows[0]), cells))


@watermark.command()
def issue(
    owner: Annotated[str, typer.Option(metavar="TEXT", help="The identifier to hide.")],
    carrier: Annotated[Path, typer.Option(metavar="IMAGE", help="Any picture, such as a logo.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The new certification file.")],
    key_file: _KeyFile = None,
) -> None:
    """Make a certification file."""
    start()
    from polypath.data import read_image
    from polypath_plugins.training import certificate

    image = read_image(carrier, allow_transparent=True)
    data = certificate.issue(owner, image, certificate.read_secret(key_file))
    with blaming(out), out.open("xb") as file:
        file.write(data)
    print(f"SHA3-256 {data[-32:].hex()}")


@watermark.command()
def embed(
    certificate: _Certificate,
    inputs: Inputs,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the models.")],
    labels: Labels = None,
    clip: Clip = None,
    white: White = None,
    header: Header = None,
    limit: Limit = None,
    base: Annotated[
        Path | None,
        typer.Option(metavar="plain.safetensors", help="[default: a plain model is trained first]"),
    ] = None,
    steps: _Steps = 1000,
    round_: _Round = 0,
    holdout: Holdout = 0.2,
    seed: Seed = 0,
    key_file: _KeyFile = None,
    as_json: _Json = False,
) -> None:
    """Train a model whose passport layers carry the signature, beside a plain one."""
    opened = _open(certificate, key_file)
    if opened.other_readings:
        readings = (
            f"its owner is taken as {opened.owner!r}, but may be {opened.other_readings[0]!r}"
        )
        print(f"warning: {certificate}: {readings}; a file issued anew is exact", file=sys.stderr)
    import numpy as np

    from polypath_plugins.training.examples import read_examples
    from polypath_plugins.training.network import Network, descend
    from polypath_plugins.training.passport import Marked, read_network, save_network

    plain, random = base and read_network(base), np.random.default_rng(seed)
    training, testing = read_examples(inputs, labels, clip, limit, plain, white, header).split(
        holdout, seed
    )
    new_folder(out)
    if not plain:
        plain = Network(training.shape, training.classes, True, seed)
        descend(plain, training, steps, 3e-3, random)
    marked = Marked(plain.shape, plain.classes, opened).adopt(plain.flat(), round_)
    marked.embed(training, max(1, steps // 2), round_, random)
    new_folder(out)  # another run may have filled it meanwhile
    rows = []
    for name, network in {"plain": plain, "marked": marked}.items():
        save_network(network, out / f"{name}.safetensors")
        (marked.plain() if network is marked else plain).export(out / f"{name}.onnx")
        match = Marked(plain.shape, plain.classes, opened).load(network.flat()).match(round_)
        rows.append(
            {
                "model": str(out / f"{name}.onnx"),
                "accuracy": network.accuracy(testing),
                "signature": match,
            }
        )
    _show(rows, as_json)


@watermark.command()
def check(
    models: Annotated[list[Path], typer.Argument(metavar="MARKED.safetensors...")],
    certificate: _Certificate,
    reference: Annotated[
        Path, typer.Option(metavar="plain.safetensors", help="Whose accuracy they must keep.")
    ],
    inputs: Inputs,
    labels: Labels = None,
    clip: Clip = None,
    white: White = None,
    header: Header = None,
    limit: Limit = None,
    round_: _Round = 0,
    average: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new folder for the average of those admitted."),
    ] = None,
    key_file: _KeyFile = None,
    as_json: _Json = False,
) -> None:
    """Check each model's signature and fidelity. Exits with 1 if any is rejected."""
    opened = _open(certificate, key_file)
    from polypath_plugins.training.examples import read_examples
    from polypath_plugins.training.passport import Marked, read_network, save_network, settled
    from polypath_plugins.training.receiver import Receiver

    plain, senders = read_network(reference), [read_network(path) for path in models]
    clients: list[Any] = []
    for path, network in zip(models, senders, strict=True):
        if (network.shape, network.classes) != (plain.shape, plain.classes):
            raise InputError(path, f"its architecture is not that of {reference}")
        clients.append(lambda _, __, network=network: network.flat())
    examples = read_examples(inputs, labels, clip, limit, plain, white, header)
    if average:
        new_folder(average)
    opened = settled(opened, senders, round_)
    receiver = Receiver(
        Marked(plain.shape, plain.classes, opened), examples, plain.accuracy(examples)
    )
    federation = receiver.federation(plain.flat(), clients)
    found = receiver.round(federation, round_)
    rows = [
        {
            "model": str(path),
            "owner": "" if one.failed == "signature" else opened.owner,
            "signature": one.signature,
            "accuracy": one.accuracy,
            "reference": receiver.reference,
            "verdict": one.verdict,
        }
        for path, one in zip(models, found, strict=True)
    ]
    _show(rows, as_json)
    if average and not all(one.failed for one in found):
        new_folder(average)  # another run may have filled it meanwhile
        save_network(plain.load(federation.server.weights), average / "plain.safetensors")
        plain.export(average / "plain.onnx")
    raise typer.Exit(int(any(one.failed for one in found)))


@watermark.command()
def trials(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="What `embed` has written.")],
    certificate: _Certificate,
    inputs: Inputs,
    labels: Labels = None,
    clip: Clip = None,
    white: White = None,
    header: Header = None,
    limit: Limit = None,
    steps: _Steps = 200,
    holdout: Holdout = 0.2,
    seed: Seed = 0,
    key_file: _KeyFile = None,
    report: Report = None,
) -> None:
    """Attack a marked model: pruning, fine-tuning, forgery, flips, free riders and poisoning."""
    opened = _open(certificate, key_file)
    import numpy as np

    from polypath.report import Page, check_report
    from polypath_plugins.training.examples import read_examples
    from polypath_plugins.training.passport import Marked, read_network, settled
    from polypath_plugins.training.trials import Trials

    if report:
        check_report(report)
    plain, weights = (read_network(folder / f"{name}.safetensors") for name in ("plain", "marked"))
    opened = settled(opened, [weights], 0)
    marked = Marked(weights.shape, weights.classes, opened).load(weights.flat())
    examples = read_examples(inputs, labels, clip, limit, plain, white, header).split(holdout, seed)
    page = Page(f"Watermark report for {opened.owner}")
    for table in Trials(marked, plain, *examples, steps, np.random.default_rng(seed)):
        print(table, end="\n\n", flush=True)
        page.table(table)
    if report:
        page.write(report)


@watermark.command()
def fidelity(
    plain: Annotated[Path, typer.Argument(metavar="PLAIN.onnx")],
    marked: Annotated[Path, typer.Argument(metavar="MARKED.onnx")],
    inputs: Inputs,
    epsilon: Annotated[
        float, typer.Option(metavar="E", parser=amount, help="The Linf radius.")
    ] = 0.01,
    clip: Clip = None,
    white: White = None,
    header: Header = None,
    limit: Limit = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", min=0, help="For each input.")] = 20,
    as_json: _Json = False,
) -> None:
    """Prove how far the two models' outputs can differ around each input."""
    import numpy as np

    from polypath.networks import load_classifiers
    from polypath.report import Table, number
    from polypath_plugins.training.fidelity import bound_difference

    if not 0 <= epsilon < math.inf:
        raise InputError("--epsilon", "expected a finite number that is not negative")
    (first, dataset), (second, _) = load_classifiers(
        [plain, marked], inputs, clip=clip, limit=limit, white=white, header=header
    )
    rows = []
    with Counter("inputs") as counter:
        for index, point in enumerate(dataset.values):
            box = np.clip([point - epsilon, point + epsilon], *clip or (None, None))
            found, proved = bound_difference(first, second, point, box, timeout)
            rows.append([dataset.names[index], number(found, -1), number(proved, 1)])
            counter.clear()
            if as_json:
                ends = {"found": found, "proved": proved if proved < math.inf else None}
                print(json.dumps({"input": dataset.names[index], **ends}), flush=True)
            counter.show(index + 1, len(dataset.values))
    if not as_json:
        title = f"The largest difference of any output, within {epsilon:g}"
        print(Table(title, ["input", "occurs", "proved at most"], rows))
