"""Training plain and distilled models, and auditing what distillation has bought."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import polypath
from polypath import Decision, InputError, add_findings
from polypath.report import Chart, Page, Series, Table, percent
from polypath.task import Budget
from polypath_plugins.training.distillation import Training, distil, read_checkpoint, train
from polypath_plugins.training.examples import Examples
from polypath_plugins.training.model_files import ModelFiles
from polypath_plugins.training.saliency import saliency_success

Item = tuple[float, float | None]  # a model's density, and its temperature if it is distilled

AUDIT_SECONDS = 2.0  # for each input
_CLEAR_DROP = 0.1  # in an attack's success; a smaller one could be chance on a few inputs
_AUDIT = ("saliency", "saliency_on_logits", "attacked_accuracy", "certified_accuracy")


@dataclass(frozen=True)
class Outcome:
    model: str
    density: float
    temperature: float | None  # None for a plain model
    accuracy: float
    bytes_per_round: float  # both ways, over all clients
    share_of_bytes: float  # next to the same rounds in float32
    saliency: float | None = None  # the success of each attack
    saliency_on_logits: float | None = None
    attacked_accuracy: float | None = None
    certified_accuracy: float | None = None
    decisions: Sequence[Decision] = ()


@dataclass(frozen=True)
class Hardening:
    """A job that makes and measures one model."""

    training: Examples
    testing: Examples
    plan: Training
    folder: Path
    audited: int  # inputs
    epsilon: float
    finished: frozenset[Item] = frozenset()  # whose models are there already, and stay untouched

    def _plan(self, item: Item) -> Training:
        return replace(self.plan, density=item[0], temperature=item[1] or 1.0)

    def prepared(self, items: Sequence[Item]) -> "Hardening":
        """Refuses the folder before any model in it has changed, if one cannot be gone on with."""
        shards, rounds = self.training.shards(self.plan.clients), {}
        files = {item: ModelFiles(self.folder, *item) for item in items}
        if len({model_files.name for model_files in files.values()}) < len(files):
            raise InputError("--density or --temperature", "two values agree in six digits")
        for item, model_files in files.items():
            read_checkpoint(shards, self._plan(item), model_files.first_checkpoint)
            rounds[item] = model_files.rounds_of_model()
        for item, model_files in files.items():
            if rounds[item] not in (0, self.plan.rounds):
                model_files.keep_copy(rounds[item])
        return replace(self, finished=frozenset(i for i in items if rounds[i] == self.plan.rounds))

    def __call__(self, item: Item, budget: Budget) -> Outcome:
        (density, temperature), shards = item, self.training.shards(self.plan.clients)
        plan, files = self._plan(item), ModelFiles(self.folder, *item)
        name, path = files.name, files.model
        network, sent = (
            distil(shards, plan, files)
            if temperature
            else train(shards, plan, files.first_checkpoint)
        )
        if item not in self.finished:
            network.export(path)
        each = sent / plan.rounds / (2 if temperature else 1)
        share = each / (2 * plan.clients * network.flat().nbytes)
        outcome = Outcome(
            str(path), density, temperature, network.accuracy(self.testing), each, share
        )
        if density != self.plan.density or not self.audited:
            return outcome
        audited = self.testing[: self.audited]
        options = {"labels": audited.y.numpy(), "clip": audited.clip, "cores": budget.cores}
        decisions = polypath.certify(
            path, audited.x.numpy(), self.epsilon, timeout=AUDIT_SECONDS, **options
        )
        certified, attacked = polypath.accuracy(decisions, [self.epsilon])
        return replace(
            outcome,
            saliency=saliency_success(network, audited, on_logits=False),
            saliency_on_logits=saliency_success(network, audited, on_logits=True),
            attacked_accuracy=float(attacked[0]),
            certified_accuracy=float(certified[0]),
            decisions=[replace(decision, model=name) for decision in decisions],
        )


def tables(outcomes: Sequence[Outcome], epsilon: float) -> Iterator[Table]:
    rows = [
        [
            f"{100 * o.density:g}%",
            percent(o.accuracy),
            f"{o.bytes_per_round:,.0f}",
            f"{o.share_of_bytes:.2%}",
        ]
        for o in outcomes
        if not o.temperature
    ]
    yield Table("Communication", ["density", "accuracy", "bytes a round", "of float32's"], rows)
    names = ("accuracy", *_AUDIT)
    rows = [
        [
            f"{o.temperature:g}" if o.temperature else "plain",
            *(percent(getattr(o, n)) for n in names),
        ]
        for o in outcomes
        if o.decisions
    ]
    header = [
        "T",
        "accuracy",
        "saliency attack succeeds",
        "on logits",
        "attacked accuracy",
        "certified",
    ]
    if rows:
        yield Table(f"Attacks and proofs; the last two within {epsilon:g} in Linf", header, rows)


def conclusion(outcomes: Sequence[Outcome]) -> str:
    """What the figures show, for the plain model and the hottest."""
    if len(audited := [outcome for outcome in outcomes if outcome.decisions]) < 2:
        return ""
    pair = audited[0], max(audited, key=lambda outcome: outcome.temperature or 0)

    def moves(name: str) -> tuple[float, str]:
        before, after = (getattr(outcome, name) for outcome in pair)
        return after - before, f"from {percent(before)} to {percent(after)}"

    (seen, a), (real, b), (_, c), (_, d) = map(moves, _AUDIT)
    facts = (
        f"At T = {pair[1].temperature:g}, the saliency attack's success goes {a}, and {b} when it"
        f" looks at the logits. Accuracy under polypath's attack goes {c}, and certified"
        f" accuracy {d}."
    )
    # Only a gain that is certified beyond what the plain model could have is a proved one.
    gain = (pair[1].certified_accuracy or 0) - (pair[0].attacked_accuracy or 0)
    masks = "Distillation hides gradients here: most of what the attack misses is still there."
    verdicts = [masks] if seen < -_CLEAR_DROP and real > seen / 2 else []
    if gain > 0:
        verdicts.append(f"On these inputs it provably gains at least {100 * gain:.0f} points.")
    else:
        verdicts.append("It brings no proved gain on these inputs.")
    return " ".join([facts, *verdicts])


def write_page(path: Path, outcomes: Sequence[Outcome], epsilon: float) -> None:
    page = Page("Hardening report")
    page.paragraph(conclusion(outcomes))
    for table in tables(outcomes, epsilon):
        page.table(table)
    hot = sorted(
        (o for o in outcomes if o.temperature and o.decisions), key=lambda o: o.temperature or 0
    )
    if len(hot) > 1:
        temperatures = [outcome.temperature for outcome in hot]
        series = [
            Series(
                name.replace("_", " "), temperatures, [100 * getattr(o, name) for o in hot], kind
            )
            for kind, name in enumerate(_AUDIT)
        ]
        page.chart(Chart("Against the temperature", series, "T", "%", "x"))
    ends = [outcome for outcome in outcomes if not outcome.temperature] + hot[-1:]
    add_findings(page, [decision for outcome in ends for decision in outcome.decisions])
    page.write(path)
