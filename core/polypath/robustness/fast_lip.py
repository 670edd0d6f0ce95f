"""Fast-Lip: a certified local Lipschitz constant, from intervals on the gradient."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Unpack

import numpy as np

from polypath import rounding
from polypath.bounds import Batch, Bounds, Box, Domain, checked_bound, propagate
from polypath.bounds.ball import dual_norm
from polypath.data import Inputs
from polypath.engine.chain import ChainSpec
from polypath.engine.domain_stage import DomainStage
from polypath.graph import Activation, Graph, Linear, Operator
from polypath.machine.budget import Budget
from polypath.robustness.bracket import LOOK_SECONDS, Bracket
from polypath.robustness.classifier import Case
from polypath.robustness.finding import Finding
from polypath.robustness.measure import Fields, Keep, Measure, joined, note_if_late, steps_of
from polypath.robustness.measuring import measure_all
from polypath.robustness.preparation import Clock, Models, Options, load, require, target_number
from polypath.robustness.radii import Distances, around, norm_name

# The search for the radius within which the constant certifies most.
_FIRST_EPSILON = 1e-3  # small enough for most neurons to be stable, on inputs from 0 to 1
_GROWTH = 4  # while the whole region is certified
_WIDEST_RATIO = 64  # between the ends that are bisected, lest a tiny lower end waste rounds
_CLOSE_RATIO = 1.002  # at which the two ends have met
_MOST_ROUNDS = 30
_RUNGS = 1024  # into which a radius is cut, if onnxruntime contradicts it


def gradient_sizes(graph: Graph, bounds: Bounds) -> np.ndarray:
    """(outputs, inputs) bounds on the size of each derivative, wherever `bounds` hold.

    The walk carries the centre and the radius of an interval, one after the other.
    """
    count, tiny = len(graph.nodes), rounding.underflow()

    def transposed(node: Linear, operator: Operator, a: np.ndarray) -> np.ndarray:
        factor = rounding.gamma(operator.fan + count) + 2 * node.drift
        radius = operator.absolute.T(a[1] + factor * (np.abs(a[0]) + a[1])) + operator.fan * tiny
        return np.stack([operator.T(a[0]), radius])

    def through(_: int, node: Activation, a: np.ndarray) -> np.ndarray:
        slope, spread = rounding.centre_radius(*node.function.derivatives(*bounds[node.source]))
        centre, radius = np.tile(a, node.function.arity)
        size = np.abs(centre) + radius
        radius = radius * np.abs(slope) + size * spread
        radius += rounding.gamma(count) * size * (np.abs(slope) + spread) + tiny
        return np.stack([centre * slope, radius])

    rows = np.stack([np.eye(graph.outputs), np.zeros((graph.outputs, graph.outputs))])
    centre, radius = graph.backward(rows, through, transposed)
    return rounding.up(np.abs(centre) + radius)


@dataclass(frozen=True, kw_only=True)
class Lipschitz(Finding):
    norm: str
    target: int | None = None
    epsilon: float | None = None  # the radius within which the constant holds
    lipschitz: float | None = None  # of the label's lead over any rival
    certified: float | None = None

    @property
    def bracket(self) -> tuple[float, float]:
        return self.certified or 0, math.inf


@dataclass(frozen=True)
class _FastLip(Measure):
    kind = Lipschitz
    if_misclassified: ClassVar = {"certified": 0.0}
    domains: list[Domain]

    def __call__(self, case: Case, budget: Budget, keep: Keep) -> Fields:
        graph, centre, norm = case.margins, case.point[None], self.settings["norm"]
        leads = propagate(graph, Box(centre, centre), {}).bounds[graph.output].lower[0]

        def within(epsilon: float) -> dict[str, float]:
            region, bounds = around(case, epsilon, norm), Bounds()
            for domain in self.domains:
                batch = Batch(region, np.zeros((1, 1), int), bounds, budget)
                bounds = checked_bound(domain, graph, batch).bounds
            sizes = gradient_sizes(graph, propagate(graph, region, bounds).bounds)
            steepest = dual_norm(sizes + 1e-150, float(norm))  # no square may underflow
            constants = rounding.up(steepest, steepest, graph.inputs)
            certified = float(np.clip(rounding.down(leads / constants).min(), 0, epsilon))
            return {"epsilon": epsilon, "lipschitz": float(constants.max()), "certified": certified}

        if self.settings["epsilon"]:
            best = within(self.settings["epsilon"])
        else:
            best = _best_radius(within, budget, lambda found: keep(self._confirmed(case, found)))
        fields = self._confirmed(case, best)
        return fields | {"note": joined([fields["note"], note_if_late(budget)])}

    def _confirmed(self, case: Case, found: dict[str, float]) -> Fields:
        """With the radius lowered, if onnxruntime has a counterexample within it."""
        rung = found["certified"] / _RUNGS
        if not rung > 0:
            return found | {"note": ""}
        bracket = Bracket(Distances(case, self.settings["norm"]), len(case.rivals), rung)
        bracket.cleared[:] = _RUNGS
        bracket.confirm()
        if not bracket.is_contradicted:
            return found | bracket.fields()
        return found | bracket.fields() | {"certified": bracket.size(bracket.confirmed)}


def _best_radius(
    within: Callable[[float], dict[str, float]],
    budget: Budget,
    keep: Callable[[dict[str, float]], None],
) -> dict[str, float]:
    """The constant grows with the region, so the best radius is where the two meet."""
    best = latest = within(_FIRST_EPSILON)
    low, high, kept_at = 0.0, math.inf, -math.inf
    for _ in range(_MOST_ROUNDS):
        if time.monotonic() > kept_at + LOOK_SECONDS:
            keep(best)
            kept_at = time.monotonic()
        low = max(low, latest["certified"])
        if latest["certified"] < latest["epsilon"]:
            high = latest["epsilon"]
        if high < _CLOSE_RATIO * low or budget.expired():
            break
        if math.isinf(high):
            latest = within(_GROWTH * low)
        else:
            latest = within(math.sqrt(high * max(low, high / _WIDEST_RATIO)))
        best = max(best, latest, key=lambda found: found["certified"])
    return best


def lipschitz(
    model: Models,
    inputs: Inputs,
    *,
    norm: str | float = "inf",
    epsilon: float | None = None,
    chain: ChainSpec = "multipath",
    target: int | str | None = None,
    timeout: float | None = 10,
    **options: Unpack[Options],
) -> list[Lipschitz]:
    """For each input, a certified Lipschitz constant and the radius that follows from it.

    The constant holds within `epsilon`, which by default is chosen for the largest radius. The
    chain's domains bound the hidden neurons.
    """
    clock = Clock.starting(timeout, options)
    require(epsilon is None or 0 < epsilon < math.inf, "epsilon", "a positive number", epsilon)
    stages = [step.stage for step in steps_of(chain, options)]
    domains = [stage.domain for stage in stages if isinstance(stage, DomainStage)]
    require(bool(domains), "chain", "at least one domain", chain)
    target = target_number(target, options)
    settings = {"norm": norm_name(norm), "target": target, "epsilon": epsilon}
    loaded = load(model, inputs, options, clock)
    return measure_all(_FastLip(settings, domains), loaded, options, clock)
