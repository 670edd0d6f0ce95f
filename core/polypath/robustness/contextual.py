"""Robustness against a perturbation with one strength, epsilon, from 0 to 1, as in DeepCert."""

import math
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
from polypath.robustness.measure import (
    Fields,
    Keep,
    Measure,
    joined,
    note_if_late,
    registry_of,
    steps_of,
)
from polypath.robustness.measuring import measure_all
from polypath.robustness.preparation import Clock, Models, Options, load, require
from polypath.robustness.radii import finite
from polypath_specs import InputError

_CHECKED_EPSILONS = (0, 0.137, 0.55, 0.93, 1)  # where `encode` must agree with `apply`
_ENCODING_TOLERANCE = 1e-6  # as a share of the range from black to white
_LOOKED_SHARES = (1, 0.5, 0.75, 0.25)  # of a proved epsilon, where onnxruntime is asked too
_LARGE = 1 << 25  # multiply-adds in one pass
_FINER = 100  # a failure is placed so many times more finely than the precision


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
            middle = (low + high) / 2
            witness = self.replay(middle)
            bracket.found(witness)
            low, high = (low, middle) if witness else (middle, high)

    def second_look(self, epsilon: float) -> tuple[Variable, ...] | None:
        witnesses = (self.replay(share * min(1.0, epsilon)) for share in _LOOKED_SHARES)
        return next(filter(None, witnesses), None)

    @cached_property
    def graph(self) -> Graph:
        """From epsilon to the margins, once the encoding has agreed with the definition."""
        builder = Builder(1)
        front = builder.graph(
            self._as_input(self.perturbation.encode(self.image, builder.tensor(0)))
        )
        epsilons = np.array(_CHECKED_EPSILONS)
        encoded = front.evaluate(epsilons[:, None])[-1]
        width = self.picture.white - self.picture.black
        for epsilon, values in zip(epsilons, encoded, strict=True):
            if not np.abs(values - self.at(epsilon)).max() < _ENCODING_TOLERANCE * width:
                raise InputError(self.name, f"encode and apply differ at epsilon = {epsilon}")
        return front.then(self.case.margins)

    def __call__(self, rivals: np.ndarray, low: float, high: float) -> Problem:
        def judge(_: int, point: np.ndarray) -> tuple[Variable, ...] | None:
            return self.replay(float(np.clip(np.nan_to_num(point[0]), low, min(1, high))))

        region = Box(np.array([[low]]), np.array([[min(1, np.nextafter(high, 2))]]))
        return Problem.any_below(self.graph, region, rivals, 0, judge)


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
            proved = min(1.0, bracket.size(bracket.confirmed)) if proves else None
            return bracket.fields() | {"proved": proved, "failing": finite(bracket.failing)}

        strengths = _Strengths(case, case.picture, self.perturbation, self.settings["perturbation"])
        bracket = Bracket(strengths, len(case.rivals), self.precision, lambda b: keep(fields(b)))
        strengths.bisect(bracket, 0, 1, self.precision)
        bracket.found(strengths.replay(1.0))
        found: Fields = {"bisected": finite(bracket.failing)}
        if not proves:
            return found | fields(bracket)
        keep(found | fields(bracket))
        self._prove(strengths, bracket, budget)
        bracket.confirm()
        return found | fields(bracket) | {"note": joined([bracket.note, note_if_late(budget)])}

    def _prove(self, strengths: _Strengths, bracket: Bracket, budget: Budget) -> None:
        """All at once up to the first known failure, or else piece by piece.

        On a large network a failed attempt is too dear, so the pieces start short.
        """
        top = stride = bracket.rung_of(1.0)
        width = self.precision / _FINER
        if bracket.counterexample is not None:
            start = max(bracket.failing - self.precision, 0)
            strengths.bisect(bracket, start, bracket.failing, width)
        domains = []
        if sum(strengths.graph.costs) > _LARGE:
            stride, domains = 1, bracket.admitted(self.steps)[1]
        while stride and bracket.proved + 1 < bracket.ceiling(top) and not budget.expired():
            step = min(stride, bracket.ceiling(top) - 1 - bracket.proved)
            # If this step is too long for a search, shorter ones need the rest of the time.
            steps, share = self.steps, budget.within(budget.remaining() / min(step, 3))
            if domains and step > 1:
                steps, share = domains, budget
            verdict = bracket.attempt(bracket.proved + step, steps, share)
            if verdict == "sat":
                strengths.bisect(bracket, bracket.size(bracket.proved), bracket.failing, width)
            else:
                stride = 2 * step if verdict == "unsat" else step // 2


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
    clock = Clock.starting(timeout, options)
    loaded, findings = load(model, inputs, options, clock), []
    for search in searches:
        findings += measure_all(search, loaded, options, clock)
        clock = clock.restarted()
    return findings
