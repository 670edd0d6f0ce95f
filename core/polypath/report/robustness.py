"""The robustness report."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from polypath.report import findings as tables
from polypath.report.chart import Chart, Series
from polypath.report.page import Page, check_report
from polypath.report.table import Table, number
from polypath.robustness.accuracy import accuracy, grouped, is_proved, reach
from polypath.robustness.finding import Finding
from polypath_specs.files import FilePath

_COUNTEREXAMPLES = 24  # shown for each model
_CLASSES = 10  # in one chart


def write_report(path: FilePath, findings: Sequence[Finding]) -> None:
    """One HTML page, from the findings of any measures on any models."""
    check_report(path)
    page = Page("Robustness report")
    classified = [finding for finding in findings if not hasattr(finding, "outputs")]
    if any(finding.is_labelled for finding in classified):
        page.paragraph(
            "Certified accuracy is the share of inputs whose label is proved to hold up to ε."
            " Attacked accuracy is the share for which no counterexample was found up to ε. The"
            " truth lies between the two. Means and medians leave out misclassified inputs."
        )
    if not all(finding.is_labelled for finding in classified):
        page.paragraph(
            "Inputs with no labels are measured against the model's own predictions, which may be"
            " wrong. Certified stability is the share of inputs whose prediction is proved to hold"
            " up to ε. Attacked stability is the share for which no counterexample was found."
        )
    add_findings(page, tables.shortened(findings))
    page.write(path)


def add_findings(page: Page, findings: Sequence[Finding]) -> None:
    measured = [finding for finding in findings if not hasattr(finding, "outputs")]
    for subject, own in grouped(measured, tables.subject).items():
        page.heading(subject)
        totals, models = tables.totals(own), grouped(own, lambda finding: finding.model)
        page.table(Table("", totals.header, totals.rows))
        if hasattr(own[0], "estimate"):
            _estimates(page, models)
        else:
            _curves(page, own, models)
        for part in models.values():
            _counterexamples(page, part)
            page.table(tables.every_input(part), folded=True)
    if bounded := [finding for finding in findings if hasattr(finding, "outputs")]:
        page.heading("Bounds on the outputs")
        for own in grouped(bounded, lambda finding: (finding.model, finding.input)).values():
            page.table(tables.ranges(own))


def _curves(page: Page, findings: list[Any], models: dict[str, list[Any]]) -> None:
    epsilons, series = np.linspace(0, reach(findings), 401), []
    side = 0 if is_proved(findings) else 1
    share = tables.share_name(findings)
    axes = ("ε", f"{share}, %")
    for colour, (name, own) in enumerate(models.items()):
        certified, attacked = accuracy(own, epsilons)
        series += [Series(f"{name}, certified", epsilons, 100 * certified, colour)] * (side == 0)
        series.append(Series(f"{name}, attacked", epsilons, 100 * attacked, colour, "--"))
    page.chart(Chart(f"{share.capitalize()} against ε", series, *axes))
    for name, own in models.items():
        curves = {k: accuracy(part, epsilons)[side] for k, part in tables.by_class(own).items()}
        weakest = sorted(curves, key=lambda k: curves[k].sum())[:_CLASSES]
        shown = enumerate(k for k in curves if k in weakest)
        title = f"{('Certified', 'Attacked')[side]} {share} of {name}, by class"
        title += f" (the {_CLASSES} weakest)" * (len(curves) > _CLASSES)
        series = [Series(k, epsilons, 100 * curves[k], colour) for colour, k in shown]
        page.chart(Chart(title, series, *axes))
    page.table(tables.against_epsilon(findings, "by model", models))
    if len(models) > 1:
        page.table(tables.best(findings))


def _estimates(page: Page, models: dict[str, list[Any]]) -> None:
    series, largest = [], 0.0
    for colour, (name, own) in enumerate(models.items()):
        pairs = [(f.attacked, f.estimate) for f in own if f.attacked and f.estimate is not None]
        points = np.reshape(pairs, (-1, 2))
        series.append(Series(name, points[:, 0], points[:, 1], colour, "o"))
        largest = max(largest, points.max(initial=0))
    series.append(Series("above this line, it is too high", [0, largest], [0, largest], 9, "--"))
    axes = ("distance of a counterexample", "CLEVER estimate")
    page.chart(Chart("Estimates against attacks", series, *axes))


def _counterexamples(page: Page, findings: list[Any]) -> None:
    found = [finding for finding in findings if finding.counterexample is not None]
    found = sorted(found, key=lambda finding: finding.bracket[1])[:_COUNTEREXAMPLES]
    if not found:
        return
    names = {finding.label: tables.label_of(finding) for finding in findings}
    title = f"The smallest counterexamples to {findings[0].model}"
    if not found[0].picture:
        rows = [
            [
                f.input,
                *(" ".join(map(number, x.ravel()[:12])) for x in (f.original, f.counterexample)),
            ]
            for f in found
        ]
        page.table(
            Table(f"{title}, up to 12 values", ["input", "original", "counterexample"], rows)
        )
        return
    page.heading(title, 3)
    for finding in found:
        before, after = map(finding.picture.image, (finding.original, finding.counterexample))
        gain = 0.5 / max(np.abs(after - before).max(), 1e-9)
        taken_for = names.get(finding.counterexample_class, finding.counterexample_class)
        images = [
            (f"class {tables.label_of(finding)}", before),
            (f"taken for {taken_for}", after),
            (f"change, {2 * gain:,.0f}-fold", 0.5 + gain * (after - before)),
        ]
        size = finding.bracket[1] if math.isfinite(finding.bracket[1]) else None
        page.pictures(f"input {finding.input}, at ε = {number(size, 1)}", images)
