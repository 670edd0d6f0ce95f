"""Robustness findings as tables: a row for each input, and what they add up to."""

import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polypath.report.table import NOTHING, Table, number, percent
from polypath.robustness.accuracy import accuracy, best_models, grouped, is_proved, reach
from polypath.robustness.finding import Finding

# The fields to show, if a finding has them, and which way each may be rounded.
_SHOWN = {
    "estimate": 0,
    "p_value": 0,
    "lipschitz": 1,
    "certified": -1,
    "proved": -1,
    "attacked": 1,
    "failing": 1,
    "bisected": 1,
}


def subject(finding: Any) -> str:
    """What was measured, in a few words."""
    if finding.is_labelled:
        return _measure(finding)
    return f"{_measure(finding)}, of the model's own predictions (no labels)"


def share_name(findings: Sequence[Finding]) -> str:
    """Without labels nothing is known of accuracy, only of whether predictions hold."""
    return "accuracy" if all(finding.is_labelled for finding in findings) else "stability"


def _measure(finding: Any) -> str:
    if hasattr(finding, "perturbation"):
        return finding.perturbation.capitalize()
    norm = f"L{finding.norm}" + (f", against class {finding.target}" * (finding.target is not None))
    if hasattr(finding, "estimate"):
        return f"CLEVER score (an estimate, not a certificate), {norm}"
    if hasattr(finding, "verdict"):
        return f"Robustness within {finding.epsilon:g}, {norm}"
    return f"Fast-Lip, {norm}" if hasattr(finding, "lipschitz") else f"Radius, {norm}"


def shortened(findings: Sequence[Finding]) -> list[Any]:
    """Without the folders that all models, or all inputs, have in common."""

    def shared(names: list[str]) -> int:
        folders = min(names).split(os.sep)[:-1]
        while folders and not all(name.split(os.sep)[: len(folders)] == folders for name in names):
            folders.pop()
        return sum(len(folder) + 1 for folder in folders)

    model, own = shared([f.model for f in findings]), shared([f.input for f in findings])
    return [replace(f, model=f.model[model:], input=f.input[own:]) for f in findings]


def label_of(finding: Finding) -> str:
    return finding.label_name or (NOTHING if finding.label is None else str(finding.label))


def _mistake(finding: Finding) -> str:
    if not finding.misclassified:
        return ""
    return f"misclassified as {finding.predicted}" if finding.is_labelled else "no class leads"


def row(finding: Any) -> dict[str, str]:
    cells = {"input": str(finding.index)}
    cells["label" if finding.is_labelled else "predicted"] = label_of(finding)
    if hasattr(finding, "verdict"):
        cells["verdict"] = finding.verdict or NOTHING
    for name, direction in _SHOWN.items():
        if hasattr(finding, name):
            cells[name] = number(getattr(finding, name), direction)
    if hasattr(finding, "lipschitz"):
        cells["within"] = number(finding.epsilon, -1)
    notes = [
        _mistake(finding),
        "TOO HIGH: a counterexample is nearer" * getattr(finding, "exceeds_counterexample", False),
        finding.note,
        *(f"rests on {trusted}" for trusted in finding.rests_on),
        finding.input * (finding.input != str(finding.index)),
    ]
    return cells | {"seconds": f"{finding.seconds:.2f}", "note": "; ".join(filter(None, notes))}


def every_input(findings: Sequence[Finding]) -> Table:
    rows = list(map(row, findings))
    return Table(
        f"Every input of {findings[0].model}", list(rows[0]), [[*r.values()] for r in rows]
    )


def _totals(findings: Sequence[Any]) -> dict[str, Any]:
    right = [finding for finding in findings if not finding.misclassified]
    cells = {"model": findings[0].model, "inputs": len(findings)}
    share_of = share_name(findings)
    if share_of == "accuracy":
        cells["accuracy"] = percent(len(right) / len(findings))
    if hasattr(findings[0], "verdict"):
        certified, attacked = accuracy(findings, [findings[0].epsilon])
        shares = {f"certified {share_of}": certified[0], f"attacked {share_of}": attacked[0]}
        return cells | {name: percent(share) for name, share in shares.items()}
    for name in ("estimate", "certified", "proved", "attacked", "failing"):
        if hasattr(findings[0], name):
            absent = math.inf if name in ("attacked", "failing") else 0.0
            values = [absent if (v := getattr(f, name)) is None else v for f in right] or [absent]
            if name == "certified":
                cells["mean certified"] = number(statistics.fmean(values))
            cells[f"median {name}"] = number(statistics.median(values)).replace("inf", NOTHING)
    if hasattr(findings[0], "estimate"):
        cells["too high"] = sum(finding.exceeds_counterexample for finding in findings)
    return cells


def totals(findings: Sequence[Finding]) -> Table:
    """Of one subject. Means and medians leave out misclassified inputs."""
    rows = [_totals(own) for own in grouped(findings, lambda f: f.model).values()]
    return Table(subject(findings[0]), list(rows[0]), [list(cells.values()) for cells in rows])


def against_epsilon(findings: Sequence[Finding], title: str, groups: dict[str, list[Any]]) -> Table:
    epsilons, rows = np.linspace(0, reach(findings), 11).round(12), []
    side = 0 if is_proved(findings) else 1
    for name, own in groups.items():
        rows.append([name, len(own), *(f"{share:.0%}" for share in accuracy(own, epsilons)[side])])
    title = f"{('Certified', 'Tested')[side]} {share_name(findings)} against epsilon, {title}"
    return Table(title, ["", "inputs", *map(number, epsilons)], rows)


def by_class(findings: Sequence[Finding]) -> dict[str, list[Any]]:
    return grouped(sorted(findings, key=lambda finding: finding.label or 0), label_of)


def best(findings: Sequence[Finding]) -> Table:
    rows = [[number(low), number(high), model] for low, high, model in best_models(findings)]
    return Table("The best model for each range of epsilon", ["from", "to", "model"], rows)


def summaries(findings: Sequence[Any]) -> list[Table]:
    """For a terminal."""
    tables = []
    for own in grouped(shortened(findings), subject).values():
        models = grouped(own, lambda finding: finding.model)
        tables.append(totals(own))
        if hasattr(own[0], "perturbation"):
            tables.append(against_epsilon(own, "by model", models))
            for name, part in models.items():
                tables.append(against_epsilon(own, f"by class, for {name}", by_class(part)))
        if len(models) > 1 and not hasattr(own[0], "verdict") and not hasattr(own[0], "estimate"):
            tables.append(best(own))
    return tables


def ranges(findings: Sequence[Any]) -> Table:
    """The bounds of several chains on one region, side by side."""
    first, header = findings[0], ["output"]
    rows: list[list[str]] = [[name] for name in first.outputs]
    for found in findings:
        header += [f"{found.chain} lower", "upper"] if len(findings) > 1 else ["lower", "upper"]
        for k, cells in enumerate(rows):
            ends = ((found.lower, -1), (found.upper, 1))
            cells += [number(None if end is None else end[k], side, 6) for end, side in ends]
    notes = [_mistake(first), first.note]
    notes += [f"rests on {trusted}" for found in findings for trusted in found.rests_on]
    title = "; ".join(filter(None, [f"{first.model}, input {first.input}", *notes]))
    return Table(title, header, rows)
