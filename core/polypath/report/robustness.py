"""The robustness report."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from polypath.report import findings as tables
from polypath.report.chart import Chart, Series
from polypath.report.page import Page, check_report
from polypath.report.table import Table, number
from polypath.robustness.accuracy import accuracy, grouped, is_proved, passing_share, reach
from polypath.robustness.finding import Finding
from polypath_specs.files import FilePath

_COUNTEREXAMPLES = 24  # shown for each model
_CLASSES = 10  # in one chart
_CURVE_POINTS = 401  # about one for each pixel across a chart
_VALUES = 12  # shown of an input that is no image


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
    if unreached := sum(not finding.is_reached for finding in classified):
        page.paragraph(
            f"Inputs that were not reached before the run ended: {unreached:,}. Nothing is known of"
            " them, so no table counts them as holding, and the attacked curves are upper bounds."
        )
    add_findings(page, tables.shortened(findings))
    page.write(path)


def add_findings(page: Page, findings: Sequence[Finding]) -> None:
    measured = [finding for finding in findings if not hasattr(finding, "outputs")]
    for subject, alike in grouped(measured, tables.subject).items():
        page.heading(subject)
        totals, models = tables.totals(alike), grouped(alike, lambda finding: finding.model)
        page.table(Table("", totals.header, totals.rows))
        if hasattr(alike[0], "estimate"):
            _estimates(page, models)
        elif any(finding.is_reached for finding in alike):
            _curves(page, alike, models)
        for part in models.values():
            _counterexamples(page, part)
            page.table(tables.every_input(part), folded=True)
    if bounded := [finding for finding in findings if hasattr(finding, "outputs")]:
        page.heading("Bounds on the outputs")
        for alike in grouped(bounded, lambda finding: (finding.model, finding.input)).values():
            page.table(tables.ranges(alike))


def _curves(page: Page, findings: list[Any], models: dict[str, list[Any]]) -> None:
    epsilons, series = np.linspace(0, reach(findings), _CURVE_POINTS), []
    by_proof, share = is_proved(findings), tables.share_name(findings)
    axes = ("ε", f"{share}, %")
    for colour, (name, of_model) in enumerate(models.items()):
        certified, attacked = accuracy(of_model, epsilons)
        if by_proof:
            series.append(Series(f"{name}, certified", epsilons, 100 * certified, colour))
        series.append(Series(f"{name}, attacked", epsilons, 100 * attacked, colour, "--"))
    page.chart(Chart(f"{share.capitalize()} against ε", series, *axes))
    for name, of_model in models.items():
        classes = tables.by_class(of_model)
        curves = {k: passing_share(part, epsilons, by_proof) for k, part in classes.items()}
        weakest = sorted(curves, key=lambda k: curves[k].sum())[:_CLASSES]
        shown = enumerate(k for k in curves if k in weakest)
        title = f"{'Certified' if by_proof else 'Attacked'} {share} of {name}, by class"
        if len(curves) > _CLASSES:
            title += f" (the {_CLASSES} weakest)"
        series = [Series(k, epsilons, 100 * curves[k], colour) for colour, k in shown]
        page.chart(Chart(title, series, *axes))
    page.table(tables.against_epsilon(findings, "by model", models))
    if len(models) > 1:
        page.table(tables.best(findings))


def _estimates(page: Page, models: dict[str, list[Any]]) -> None:
    series, largest = [], 0.0
    for colour, (name, group) in enumerate(models.items()):
        pairs = [(f.attacked, f.estimate) for f in group if f.attacked and f.estimate is not None]
        points = np.reshape(pairs, (-1, 2))
        series.append(Series(name, points[:, 0], points[:, 1], colour, "o"))
        largest = max(largest, points.max(initial=0))
    series.append(Series("above this line, it is too high", [0, largest], [0, largest], 9, "--"))
    axes = ("distance of a counterexample", "CLEVER estimate")
    page.chart(Chart("Estimates against attacks", series, *axes))


def _first_values(values: np.ndarray) -> str:
    return " ".join(map(number, values.ravel()[:_VALUES]))


def _counterexamples(page: Page, findings: list[Any]) -> None:
    found = [finding for finding in findings if finding.counterexample is not None]
    found = sorted(found, key=lambda finding: finding.bracket[1])[:_COUNTEREXAMPLES]
    if not found:
        return
    title = f"The smallest counterexamples to {findings[0].model}"
    if not found[0].picture:
        rows = [
            [f.input, _first_values(f.original), _first_values(f.counterexample)] for f in found
        ]
        header = ["input", "original", "counterexample"]
        page.table(Table(f"{title}, up to {_VALUES} values", header, rows))
        return
    page.heading(title, 3)
    for finding in found:
        before, after = map(finding.picture.image, (finding.original, finding.counterexample))
        gain = 0.5 / max(np.abs(after - before).max(), 1e-9)
        taken_for = tables.class_of(finding, finding.counterexample_class)
        images = [
            (f"class {tables.label_of(finding)}", before),
            (f"taken for {taken_for}", after),
            (f"change, {2 * gain:,.0f}-fold", 0.5 + gain * (after - before)),
        ]
        size = finding.bracket[1] if math.isfinite(finding.bracket[1]) else None
        page.pictures(f"input {finding.input}, at ε = {number(size, 1)}", images)
