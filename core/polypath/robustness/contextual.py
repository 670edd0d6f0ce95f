"""Robustness against a perturbation with one strength, epsilon, from 0 to 1, as in DeepCert."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol, Unpack

import numpy as np

from polypath.bounds import Box
from polypath.data import Dataset, Inputs, Picture
from polypath.engine.chain import ChainSpec, Step
from polypath.engine.problem import Problem
from polypath.engine.result import Variable
from polypath.graph import Graph
from polypath.machine.budget import Budget
from polypath.model.tensor import Builder
from polypath.robustness.bracket import Bracket, sized
from polypath.robustness.classifier import Case, Classifier
from polypath.robustness.finding import Finding
from polypath.robustness.measure import TIMED_OUT, Fields, Keep, Measure, registry_of, steps_of
from polypath.robustness.measuring import measure_all
from polypath.robustness.preparation import Models, Options, prepare, require
from polypath.robustness.radii import finite
from polypath_specs import InputError


class Perturbation(Protocol):
    """Images are (height, width, channels), with pixels from 0 to 1.

    To be proved, and not only tested, it also needs `encode(image, epsilon)`: the same function of
    a `Tensor` of shape (1,).
    """

    def apply(self, image: np.ndarray, epsilon: float) -> np.ndarray: ...


@dataclass(frozen=True, kw_only=True)
class Tolerance(Finding):
    perturbation: str
    proved: float | None = None  # the label holds for every epsilon up to this
    failing: float | None = None  # the epsilon of `counterexample`, the smallest found
    bisected: float | None = None  # the failing epsilon that DeepCert's bisection ends on

    @property
    def bracket(self) -> tuple[float, float]:
        return self.proved or 0, math.inf if self.failing is None else self.failing


@dataclass(frozen=True)
class _Strengths:
    """One perturbation of one image."""

    case: Case
    picture: Picture
    perturbation: Any
    name: str

    @cached_property
    def image(self) -> np.ndarray:
        return self.picture.image(self.case.point).clip(0, 1)

    def _as_input(self, image: Any) -> Any:
        flat = image.reshape(-1)[np.argsort(self.picture.places.ravel())]
        return flat * (self.picture.white - self.picture.black) + self.picture.black

    def at(self, epsilon: float) -> np.ndarray:
        return self._as_input(self.perturbation.apply(self.image, epsilon))

    def replay(self, epsilon: float) -> tuple[Variable, ...] | None:
        value = self.at(epsilon).astype(self.case.classifier.dtype)
        return sized(value, epsilon) if self.case.is_fooled(value) else None

    def bisect(self, bracket: Bracket, low: float, high: float, width: float) -> None:
        """Single points say nothing of what lies between them."""
        while high - low > width:
            bracket.found(witness := self.replay(middle := (low + high) / 2))
            low, high = (low, middle) if witness else (middle, high)

    @cached_property
    def graph(self) -> Graph:
        """From epsilon to the margins, once the encoding has agreed with the definition."""
        builder = Builder(1)
        front = builder.graph(
            self._as_input(self.perturbation.encode(self.image, builder.tensor(0)))
        )
        epsilons = np.array([0, 0.137, 0.55, 0.93, 1])
        encoded = front.evaluate(epsilons[:, None])[-1]
        width = self.picture.white - self.picture.black
        for epsilon, values in zip(epsilons, encoded, strict=True):
            if not np.abs(values - self.at(epsilon)).max() < 1e-6 * width:
                raise InputError(self.name, f"encode and apply differ at epsilon = {epsilon}")
        return front.then(self.case.margins)

    def __call__(self, rivals: np.ndarray, low: float, high: float) -> Problem:
        ends = np.array([[[low]], [[min(1, np.nextafter(high, 2))]]])
        return Problem.any_below(
            self.graph,
            Box(*ends),
            rivals,
            0,
            lambda _, point: self.replay(
                float(np.clip(np.nan_to_num(point[0]), low, min(1, high)))
            ),
        )


@dataclass(frozen=True)
class _Search(Measure):
    kind = Tolerance
    if_misclassified: ClassVar = {"proved": 0.0, "failing": 0.0, "bisected": 0.0}
    perturbation: Perturbation
    precision: float
    steps: list[Step]  # none, to test only

    def check(self, classifier: Classifier, dataset: Dataset) -> None:
        super().check(classifier, dataset)
        if not dataset.picture:
            cause = "the inputs are not images: neither their shape nor the model's has rows"
            raise InputError(dataset.source, cause)
        if (dataset.picture.black, dataset.picture.white) != (0, 1) and not dataset.is_clipped:
            cause = "its values are not from 0 to 1; give black and white as --clip LOW HIGH"
            raise InputError(dataset.source, cause)

    def __call__(self, case: Case, budget: Budget, keep: Keep) -> Fields:
        assert case.picture
        proves = bool(self.steps) and hasattr(self.perturbation, "encode")

        def fields(bracket: Bracket) -> Fields:
            proved = min(1.0, bracket.size(bracket.proved)) if proves else None
            return bracket.fields() | {"proved": proved, "failing": finite(bracket.failing)}

        strengths = _Strengths(case, case.picture, self.perturbation, self.settings["perturbation"])
        bracket = Bracket(strengths, len(case.rivals), self.precision, lambda b: keep(fields(b)))
        strengths.bisect(bracket, 0, 1, self.precision)
        bracket.found(strengths.replay(1.0))
        found: Fields = {"bisected": finite(bracket.failing)}
        if proves:
            keep(found | fields(bracket))
            self._prove(strengths, bracket, budget)
            found["note"] = TIMED_OUT if budget.expired() else ""
        return found | fields(bracket)

    def _prove(self, strengths: _Strengths, bracket: Bracket, budget: Budget) -> None:
        """All at once up to the first known failure, or else piece by piece."""
        top = stride = bracket.rung_of(1.0)
        if bracket.counterexample is not None:
            start = max(bracket.failing - self.precision, 0)
            strengths.bisect(bracket, start, bracket.failing, self.precision / 100)
        while (room := bracket.ceiling(top) - 1 - bracket.proved) > 0 and not budget.expired():
            step = min(stride, room)
            share = budget.within(budget.remaining() / min(step, 3))
            verdict = bracket.attempt(bracket.proved + step, self.steps, share)
            if verdict == "sat":
                strengths.bisect(
                    bracket, bracket.size(bracket.proved), bracket.failing, self.precision / 100
                )
            elif not (stride := 2 * step if verdict == "unsat" else step // 2):
                return


def context(
    model: Models,
    inputs: Inputs,
    perturbation: str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]],
    *,
    precision: float = 0.002,
    chain: ChainSpec = "line",
    prove: bool = True,
    timeout: float | None = 10,
    **options: Unpack[Options],
) -> list[Tolerance]:
    """For each image, how much haze, contrast or blur it provably takes, and where it fails.

    `perturbation` is a name, a table of a `name` and options, or a list of these.
    """
    require(1e-9 <= precision <= 1, "precision", "a number from 1e-9 to 1", precision)
    registry, searches = registry_of(options), []
    steps = steps_of(chain, options) if prove else []
    for choice in [perturbation] if isinstance(perturbation, str | Mapping) else perturbation:
        try:
            made = registry.make("perturbations", choice)
        except ValueError as error:
            raise InputError("perturbation", str(error)) from None
        name = choice if isinstance(choice, str) else choice["name"]
        searches.append(_Search({"perturbation": name}, made, float(precision), steps))
    start = time.monotonic()
    prepared, findings = prepare(model, inputs, options), []
    for search in searches:
        findings += measure_all(search, prepared, options, timeout, start)
        start = time.monotonic()
    return findings
