"""Robustness within a distance: the largest radius that is proved, or a verdict at one radius."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Unpack

import numpy as np

from polypath import rounding
from polypath.bounds import Box
from polypath.bounds.ball import neighbourhood
from polypath.data import Inputs
from polypath.engine.chain import ChainSpec, Step
from polypath.engine.problem import Problem
from polypath.engine.result import Variable
from polypath.machine.budget import Budget
from polypath.robustness.bracket import Bracket, sized
from polypath.robustness.classifier import Case
from polypath.robustness.export import export_instances
from polypath.robustness.finding import Finding
from polypath.robustness.measure import (
    TIMED_OUT,
    Fields,
    Keep,
    Measure,
    joined,
    note_if_late,
    steps_of,
)
from polypath.robustness.measuring import measure_all
from polypath.robustness.preparation import Clock, Models, Options, load, require, target_number
from polypath.robustness.second_look import likeliest_points
from polypath_specs.files import FilePath

Norm = Literal["inf", "2", "1"]

ATTACK = [{"name": "attack", "restarts": 18, "steps": 25}]
# Before a proof at one radius, where a miss costs only time.
_GLANCE = [{"name": "attack", "restarts": 10, "steps": 10, "share": 0.25}]
_FIRST_SHARE = 0.8  # of an input's time, at most, for the lowest rung; the attack needs some too
_ATTACK_SHARE = 0.25  # of the time that this leaves
_FARTHEST = 2.0**20  # where no limits say how far is far enough
_GROWTH = 16  # of the attack's reach on the way there
_NEAREST_RIVALS = 3  # whose worst corners get a second look
_WAYPOINTS = 12  # tried at once on the way to a counterexample, for an earlier one
_CLEAR_LOSS = -1e-5  # a margin that onnxruntime's rounding is unlikely to undo
_EXPORTED_TIMEOUT = 300  # seconds for an instance, where the run itself has no limit


def norm_name(norm: str | float) -> str:
    name = norm.lower().removeprefix("l") if isinstance(norm, str) else f"{norm:g}"
    require(name in ("inf", "2", "1"), "norm", "inf, 2 or 1", norm)
    return name


def around(case: Case, radius: float, norm: str) -> Box:
    """The region, a little widened so that it holds the decimal that `radius` stands for."""
    return neighbourhood(
        case.point[None], radius * (1 + rounding.gamma(0)), float(norm), case.limits
    )


@dataclass(frozen=True)
class Distances:
    """Perturbations of one input that are measured by a norm."""

    case: Case
    norm: str

    def length(self, step: np.ndarray) -> float:
        return float(np.linalg.norm(step, float(self.norm)))

    def __call__(self, rivals: np.ndarray, _: float, radius: float) -> Problem:
        region = around(self.case, radius, self.norm)
        return Problem.any_below(
            self.case.margins, region, rivals, 0, lambda _, point: self._replay(point, radius)
        )

    def _replay(self, point: np.ndarray, radius: float) -> tuple[Variable, ...] | None:
        """The first counterexample on the way to the point, if there is one within the radius."""
        case = self.case
        whole = step = self._step_towards(point, radius)
        for least in (0.0, 0.9):  # the whole way, and then the last tenth of what remains
            fractions = np.linspace(least, 1, _WAYPOINTS + 1)[1:, None]
            margins = case.margins.evaluate(case.point + fractions * step)[-1].min(1)
            step = step * fractions[np.append(margins[:-1] < _CLEAR_LOSS, True).argmax()]
        return self._witness(step, radius) or self._witness(whole, radius)

    def _step_towards(self, point: np.ndarray, radius: float) -> np.ndarray:
        """It stays within the limits, and just short of the radius."""
        limits = self.case.limits
        step = np.clip(np.nan_to_num(point), limits.lower[0], limits.upper[0]) - self.case.point
        return step * min(1, (1 - 1e-12) * radius / (self.length(step) + 1e-300))

    def _witness(self, step: np.ndarray, radius: float) -> tuple[Variable, ...] | None:
        value = self.case.stepped(step)
        length = self.length(value - self.case.point)
        return sized(value, length) if length <= radius and self.case.is_fooled(value) else None

    def second_look(self, radius: float) -> tuple[Variable, ...] | None:
        region = around(self.case, radius, self.norm)
        for point in likeliest_points(self.case.margins, region, _NEAREST_RIVALS):
            step = point - self.case.point
            if self.length(self.case.stepped(step) - self.case.point) > radius:
                step = self._step_towards(point, radius)
            if witness := self._witness(step, radius):
                return witness
        return None

    def attack(self, bracket: Bracket, attack: Sequence[Step], budget: Budget) -> float:
        """Look for the nearest counterexample. It gives a radius that is far enough."""
        low, high = self.case.clip
        whole = self.length(np.full_like(self.case.point, high - low))
        reach = whole if math.isfinite(whole) else 1.0
        bracket.attack(reach, attack, budget)
        while math.isinf(whole) and math.isinf(bracket.failing) and reach < _FARTHEST:
            reach *= _GROWTH
            bracket.attack(reach, attack, budget)
        return reach


def finite(size: float) -> float | None:
    return size if math.isfinite(size) else None


@dataclass(frozen=True, kw_only=True)
class Radius(Finding):
    norm: str
    target: int | None = None
    certified: float | None = None  # every nearer input keeps the label
    attacked: float | None = None  # the distance of `counterexample`

    @property
    def bracket(self) -> tuple[float, float]:
        return self.certified or 0, math.inf if self.attacked is None else self.attacked


@dataclass(frozen=True, kw_only=True)
class Decision(Finding):
    norm: str
    epsilon: float
    target: int | None = None
    verdict: Literal["certified", "attacked", "unknown", "misclassified"] | None = None
    attacked: float | None = None

    @property
    def bracket(self) -> tuple[float, float]:
        certified = self.epsilon if self.verdict == "certified" else 0.0
        return certified, math.inf if self.attacked is None else self.attacked


@dataclass(frozen=True)
class _Search(Measure):
    kind: ClassVar[type[Finding]] = Radius
    if_misclassified: ClassVar = {"certified": 0.0, "attacked": 0.0}
    precision: float
    attack: list[Step]
    steps: list[Step]

    def __call__(self, case: Case, budget: Budget, keep: Keep) -> Fields:
        def fields(bracket: Bracket) -> Fields:
            certified = bracket.size(bracket.confirmed)
            return bracket.fields() | {"certified": certified, "attacked": finite(bracket.failing)}

        distances = Distances(case, self.settings["norm"])
        bracket = Bracket(distances, len(case.rivals), self.precision, lambda b: keep(fields(b)))
        keep(fields(bracket))
        bracket.begin(self.steps, budget.within(_FIRST_SHARE * budget.remaining()))
        attacking = budget.within(_ATTACK_SHARE * budget.remaining())
        reach = distances.attack(bracket, self.attack, attacking)
        bracket.prove(bracket.rung_of(reach), self.steps, budget)
        return fields(bracket) | {"note": joined([bracket.note, note_if_late(budget)])}


class _Decide(_Search):
    kind = Decision
    if_unmeasured: ClassVar = {"verdict": "unknown"}
    if_misclassified: ClassVar = {"verdict": "misclassified", "attacked": 0.0}

    def __call__(self, case: Case, budget: Budget, keep: Keep) -> Fields:
        bracket = Bracket(Distances(case, self.settings["norm"]), len(case.rivals), self.precision)
        verdict = bracket.attempt(1, [*self.attack, *self.steps], budget)
        bracket.confirm()
        if bracket.is_contradicted:
            verdict = "sat"
        return bracket.fields() | {
            "verdict": {"unsat": "certified", "sat": "attacked"}.get(verdict, "unknown"),
            "attacked": finite(bracket.failing),
            "note": TIMED_OUT if verdict == "timed-out" else bracket.note,
        }


def radius(
    model: Models,
    inputs: Inputs,
    *,
    norm: str | float = "inf",
    precision: float = 0.001,
    chain: ChainSpec = "default",
    target: int | str | None = None,
    timeout: float | None = 10,
    **options: Unpack[Options],
) -> list[Radius]:
    """For each input, a certified radius and the distance of the nearest counterexample found.

    The radius is a multiple of `precision`. `timeout` is in seconds for each input.
    """
    clock = Clock.starting(timeout, options)
    require(1e-9 <= precision < math.inf, "precision", "a number of at least 1e-9", precision)
    target = target_number(target, options)
    settings = {"norm": norm_name(norm), "target": target}
    search = _Search(
        settings, float(precision), steps_of(ATTACK, options), steps_of(chain, options)
    )
    return measure_all(search, load(model, inputs, options, clock), options, clock)


def certify(
    model: Models,
    inputs: Inputs,
    epsilon: float,
    *,
    norm: str | float = "inf",
    chain: ChainSpec = "default",
    target: int | str | None = None,
    timeout: float | None = 10,
    export: FilePath | None = None,
    **options: Unpack[Options],
) -> list[Decision]:
    """For each input, whether its label holds within `epsilon`.

    `export` is a new folder, for the same questions as a benchmark in VNN-COMP's layout.
    """
    require(0 < epsilon < math.inf, "epsilon", "a positive number", epsilon)
    target = target_number(target, options)
    settings = {"norm": norm_name(norm), "epsilon": float(epsilon), "target": target}
    require(not export or settings["norm"] == "inf", "export", "the norm inf", norm)
    clock = Clock.starting(timeout, options)
    decide = _Decide(settings, float(epsilon), steps_of(_GLANCE, options), steps_of(chain, options))
    if not export:
        return measure_all(decide, load(model, inputs, options, clock), options, clock)
    loaded = load(model, inputs, options, Clock())  # writing files is no part of deciding
    pairs = [entry.pair for entry in loaded]
    for classifier, dataset in pairs:
        decide.check(classifier, dataset)
    seconds = timeout or _EXPORTED_TIMEOUT
    export_instances(export, pairs, epsilon, options.get("clip"), target, seconds)
    return measure_all(decide, loaded, options, clock.restarted())
