"""Robustness findings as tables: a row for each input, and what they add up to."""

import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polypath.report.table import NOTHING, Table, number, percent
from polypath.robustness.accuracy import (
    accuracy,
    best_models,
    grouped,
    is_proved,
    passing_share,
    reach,
)
from polypath.robustness.finding import Finding
from polypath.robustness.measure import joined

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
# The fields that a summary averages, and what stands in for one that was not found.
_AVERAGED = {"estimate": 0, "certified": 0, "proved": 0, "attacked": math.inf, "failing": math.inf}
_EPSILON_COLUMNS = 11  # zero, and ten round steps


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
    norm = f"L{finding.norm}"
    if finding.target is not None:
        norm += f", against class {class_of(finding, finding.target)}"
    if hasattr(finding, "estimate"):
        return f"CLEVER score (an estimate, not a certificate), {norm}"
    if hasattr(finding, "verdict"):
        return f"Robustness within {finding.epsilon:g}, {norm}"
    return f"Fast-Lip, {norm}" if hasattr(finding, "lipschitz") else f"Radius, {norm}"


def shortened(findings: Sequence[Finding]) -> list[Any]:
    """Without the folders that all models, or all inputs, have in common."""

    def shared(names: list[str]) -> int:
        """How many characters those folders take."""
        folders = min(names).split(os.sep)[:-1]
        while folders and not all(name.split(os.sep)[: len(folders)] == folders for name in names):
            folders.pop()
        return sum(len(folder) + 1 for folder in folders)

    of_models = shared([finding.model for finding in findings])
    of_inputs = shared([finding.input for finding in findings])
    return [replace(f, model=f.model[of_models:], input=f.input[of_inputs:]) for f in findings]


def class_of(finding: Finding, number: int | None) -> str:
    """Its name, if that is known."""
    if number is None:
        return NOTHING
    return finding.class_names[number] if number < len(finding.class_names) else str(number)


def label_of(finding: Finding) -> str:
    return finding.label_name or class_of(finding, finding.label)


def _mistake(finding: Finding) -> str:
    if not finding.misclassified:
        return ""
    if not finding.is_labelled:
        return "no class leads"
    return f"misclassified as {class_of(finding, finding.predicted)}"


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
    notes = [_mistake(finding)]
    if finding.counterexample_name and not finding.misclassified:
        notes.append(f"taken for {finding.counterexample_name}")
    if getattr(finding, "exceeds_counterexample", False):
        notes.append("TOO HIGH: a counterexample is nearer")
    notes += [finding.note, *(f"rests on {trusted}" for trusted in finding.rests_on)]
    if finding.input != str(finding.index):
        notes.append(finding.input)
    return cells | {"seconds": f"{finding.seconds:.2f}", "note": joined(notes)}


def every_input(findings: Sequence[Finding]) -> Table:
    rows = list(map(row, findings))
    return Table(
        f"Every input of {findings[0].model}", list(rows[0]), [[*r.values()] for r in rows]
    )


def _totals(findings: Sequence[Any], shows_unreached: bool) -> dict[str, Any]:
    reached = [finding for finding in findings if finding.is_reached]
    right = [finding for finding in reached if not finding.misclassified]
    cells = {"model": findings[0].model, "inputs": len(findings)}
    if shows_unreached:
        cells["not reached"] = len(findings) - len(reached)

    def share_cell(share: float, hedge: str) -> str:
        """Of all the inputs, so with some not reached it is only a bound."""
        if not reached:
            return NOTHING
        return percent(share) if len(reached) == len(findings) else f"{hedge} {percent(share)}"

    share_of = share_name(findings)
    if share_of == "accuracy":
        cells["accuracy"] = share_cell(len(right) / len(findings), "at least")
    if hasattr(findings[0], "verdict"):
        certified, attacked = accuracy(findings, [findings[0].epsilon])
        cells[f"certified {share_of}"] = share_cell(certified[0], "at least")
        cells[f"attacked {share_of}"] = share_cell(attacked[0], "at most")
        return cells
    for name, if_absent in _AVERAGED.items():
        if hasattr(findings[0], name):
            measured = [getattr(finding, name) for finding in right] or [None]
            values = [if_absent if value is None else value for value in measured]
            if name == "certified":
                cells["mean certified"] = number(statistics.fmean(values) if reached else None)
            median = statistics.median(values)
            cells[f"median {name}"] = number(median if reached and median < math.inf else None)
    if hasattr(findings[0], "estimate"):
        cells["too high"] = sum(finding.exceeds_counterexample for finding in findings)
    return cells


def totals(findings: Sequence[Finding]) -> Table:
    """Of one subject. Means and medians leave out inputs that are misclassified or not reached."""
    shows_unreached = not all(finding.is_reached for finding in findings)
    models = grouped(findings, lambda finding: finding.model)
    rows = [_totals(of_model, shows_unreached) for of_model in models.values()]
    return Table(subject(findings[0]), list(rows[0]), [list(cells.values()) for cells in rows])


def against_epsilon(findings: Sequence[Finding], title: str, groups: dict[str, list[Any]]) -> Table:
    epsilons, rows = np.linspace(0, reach(findings), _EPSILON_COLUMNS).round(12), []
    by_proof = is_proved(findings)
    for name, group in groups.items():
        shares = passing_share(group, epsilons, by_proof)
        rows.append([name, len(group), *(f"{share:.0%}" for share in shares)])
    kind = "Certified" if by_proof else "Tested"
    title = f"{kind} {share_name(findings)} against epsilon, {title}"
    return Table(title, ["", "inputs", *map(number, epsilons)], rows)


def by_class(findings: Sequence[Finding]) -> dict[str, list[Any]]:
    return grouped(sorted(findings, key=lambda finding: finding.label or 0), label_of)


def best(findings: Sequence[Finding]) -> Table:
    rows = [[number(low), number(high), model] for low, high, model in best_models(findings)]
    return Table("The best model for each range of epsilon", ["from", "to", "model"], rows)


def summaries(findings: Sequence[Any]) -> list[Table]:
    """For a terminal."""
    tables = []
    for alike in grouped(shortened(findings), subject).values():
        tables.append(totals(alike))
        if not any(finding.is_reached for finding in alike):
            continue
        first, models = alike[0], grouped(alike, lambda finding: finding.model)
        if hasattr(first, "perturbation"):
            tables.append(against_epsilon(alike, "by model", models))
            for name, of_model in models.items():
                tables.append(against_epsilon(alike, f"by class, for {name}", by_class(of_model)))
        if len(models) > 1 and not hasattr(first, "verdict") and not hasattr(first, "estimate"):
            tables.append(best(alike))
    return tables


def ranges(findings: Sequence[Any]) -> Table:
    """The bounds of several chains on one region, side by side."""
    first = max(findings, key=lambda found: len(found.outputs))  # one that got as far as names
    header = ["output"]
    rows: list[list[str]] = [[name] for name in first.outputs]
    if first.class_names:
        header.append("class")
        for k, cells in enumerate(rows):
            cells.append(class_of(first, k))
    for found in findings:
        header += [f"{found.chain} lower", "upper"] if len(findings) > 1 else ["lower", "upper"]
        for k, cells in enumerate(rows):
            ends = ((found.lower, -1), (found.upper, 1))
            cells += [number(None if end is None else end[k], side, 6) for end, side in ends]
    notes = [_mistake(found) for found in findings]
    for found in findings:
        if found.note:
            notes.append(f"{found.chain}: {found.note}" if len(findings) > 1 else found.note)
    notes += [f"rests on {trusted}" for found in findings for trusted in found.rests_on]
    title = joined([f"{first.model}, input {first.input}", *notes])
    return Table(title, header, rows)
