"""CLEVER: an estimate of the radius from sampled gradients. It proves nothing."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Unpack

import numpy as np

from polypath.bounds.ball import dual_norm
from polypath.data import Dataset, Inputs
from polypath.engine.chain import Step
from polypath.graph import Graph
from polypath.machine.budget import Budget
from polypath.robustness import weibull
from polypath.robustness.bracket import Bracket
from polypath.robustness.classifier import Case, Classifier
from polypath.robustness.finding import Finding
from polypath.robustness.measure import Fields, Keep, Measure, steps_of, winner
from polypath.robustness.measuring import measure_all
from polypath.robustness.preparation import Clock, Models, Options, load, require, target_number
from polypath.robustness.radii import ATTACK, Distances, finite, norm_name
from polypath.robustness.transforms import Transform, read_transform
from polypath_specs import InputError

_RADII = {"inf": 0.1, "2": 3.0, "1": 30.0}  # the authors', for pixels from 0 to 1
_NUMBERS = 1 << 19  # in one array of gradients
_POWER_STEPS = 12  # the score is an estimate, so the eigenvalue need only be near
_DIFFERENCE_STEP = 1e-6  # for the Hessian times a direction, in float64
_ATTACK_RUNGS = 1000  # in the radius of the samples: how finely the attack bisects
_STRETCHES = np.geomspace(0.5, 8, 41)  # of a counterexample, to outlast a transformation


@dataclass(frozen=True, kw_only=True)
class Clever(Finding):
    norm: str
    order: int
    radius: float  # of the samples, and the most that the score can be
    target: int | None = None
    estimate: float | None = None
    rival: int | None = None  # the class that gives it
    lipschitz_estimate: float | None = None  # at order 2, of the gradient
    p_value: float | None = None
    attacked: float | None = None
    exceeds_counterexample: bool = False

    @property
    def bracket(self) -> tuple[float, float]:
        return 0, math.inf if self.attacked is None else self.attacked


def sample_ball(count: int, size: int, norm: str, random: np.random.Generator) -> np.ndarray:
    """(count, size) spread evenly over the unit ball."""
    shape = (count, size)
    if norm == "inf":
        return 2 * random.random(shape, np.float32) - 1
    if norm == "2":
        points = random.standard_normal(shape, np.float32)
    else:
        points = np.copysign(
            random.standard_exponential(shape, np.float32), random.random(shape, np.float32) - 0.5
        )
    lengths = random.random((count, 1), np.float32) ** (1 / size)
    return points * (lengths / np.linalg.norm(points, float(norm), 1, keepdims=True))


def _gradients(graph: Graph, points: np.ndarray) -> np.ndarray:
    """(outputs, points, inputs) at points that are (points, inputs), or one set for each output."""
    rows = np.eye(graph.outputs, dtype=points.dtype)[:, None].repeat(points.shape[-2], 1)
    values = graph.evaluate(points)
    return graph.backward(rows, lambda _, node, a: node.function.chained(values[node.source], a))


def _curvatures(graph: Graph, points: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """(outputs, points) the Hessians' largest eigenvalues in size, by power iteration."""
    points, step = points.astype(float), _DIFFERENCE_STEP
    here = _gradients(graph, points)
    direction = random.standard_normal(here.shape)
    for _ in range(_POWER_STEPS):
        direction /= dual_norm(direction, 2)[..., None] + 1e-300
        direction = (_gradients(graph, points + step * direction) - here) / step
    return dual_norm(direction, 2)


@dataclass(frozen=True)
class _Estimate(Measure):
    kind = Clever
    if_misclassified: ClassVar = {"estimate": 0.0, "attacked": 0.0}
    batches: int
    samples: int
    seed: int
    transform: Transform | None
    attack: list[Step]
    is_own_transform: bool

    @property
    def has_own_code(self) -> bool:
        return self.is_own_transform

    def check(self, classifier: Classifier, dataset: Dataset) -> None:
        super().check(classifier, dataset)
        importlib.import_module("scipy.stats")  # once, and not in every worker
        functions = (node.function for node in classifier.logits.activations.values())
        kinked = [function.name for function in functions if function.is_sharp]
        if self.settings["order"] == 2 and kinked:
            expected = "expected smooth activations for --order 2"
            raise InputError(classifier.model.source, f"{expected}, not {kinked[0]}")
        if self.transform:
            self.transform(dataset.values[:1].reshape(classifier.shape), dataset.picture)

    def _seen(self, case: Case, points: np.ndarray) -> np.ndarray:
        """What the model gets. Gradients pass through the transformation as if it did nothing."""
        if not self.transform:
            return points
        batch = points.reshape(-1, *case.classifier.shape[1:] or case.classifier.shape)
        return np.reshape(self.transform(batch, case.picture), points.shape).astype(points.dtype)

    def _maxima(self, case: Case, budget: Budget) -> np.ndarray:
        """(rivals, batches)."""
        graph, norm, total = case.margins, self.settings["norm"], self.batches * self.samples
        step = max(8, _NUMBERS // (graph.outputs * max(node.size for node in graph.nodes)))
        counts = [min(step, total - start) for start in range(0, total, step)]
        centre, single = case.point.astype(np.float32), graph.float32

        def sizes(piece: tuple[int, int]) -> np.ndarray:
            random = np.random.default_rng([self.seed, piece[0]])
            steps = self.settings["radius"] * sample_ball(piece[1], len(centre), norm, random)
            points = self._seen(case, np.clip(centre + steps, *case.clip))
            if self.settings["order"] == 2:
                return _curvatures(graph, points, random)
            return dual_norm(_gradients(single, points), float(norm))

        found = np.hstack(budget.map(sizes, list(enumerate(counts))))
        return found.reshape(graph.outputs, self.batches, self.samples).max(2).astype(float)

    def _attacked(self, case: Case, budget: Budget) -> dict[str, Any]:
        distances = Distances(case, self.settings["norm"])
        bracket = Bracket(distances, len(case.rivals), self.settings["radius"] / _ATTACK_RUNGS)
        distances.attack(bracket, self.attack, budget)
        if bracket.counterexample is None or not self.transform:
            return bracket.fields() | {"attacked": finite(bracket.failing)}
        for stretch in _STRETCHES:
            moved = case.point + stretch * (bracket.counterexample - case.point)
            value = case.stepped(np.clip(moved, *case.clip) - case.point)
            seen = self._seen(case, value[None])
            if case.is_fooled(seen):
                return {
                    "counterexample": value,
                    "counterexample_class": winner(case.classifier, seen, case.rivals),
                    "attacked": distances.length(value - case.point),
                }
        return {}

    def __call__(self, case: Case, budget: Budget, keep: Keep) -> Fields:
        graph, centre = case.margins, self._seen(case, case.point[None])
        leads = graph.evaluate(centre)[-1][0]
        if not (leads > 0).all():
            return {"estimate": 0.0, "note": "misclassified once it is transformed"}
        slopes = dual_norm(_gradients(graph, centre), 2)[:, 0]

        def distance(constants: Any) -> np.ndarray:
            if self.settings["order"] == 1:
                return leads / constants
            return 2 * leads / (slopes + np.sqrt(slopes**2 + 2 * constants * leads))

        maxima = self._maxima(case, budget)
        if not np.isfinite(maxima).all():
            return {"note": "a gradient is not finite"}
        starts = weibull.survey(maxima)
        # Only the nearest rival decides, so the others need no more than that survey.
        scores = distance(maxima.max(1) + starts[0] * np.ptp(maxima, 1))
        nearest, fits = int(scores.argmin()), {}
        while nearest not in fits:
            fits[nearest] = weibull.fit(maxima[nearest], starts[:, nearest])
            scores[nearest] = distance(fits[nearest].end)[nearest]
            nearest = int(scores.argmin())
        estimate = min(scores[nearest], self.settings["radius"])
        found = self._attacked(case, budget)
        return found | {
            "estimate": float(estimate),
            "rival": int(case.rivals[nearest]),
            "lipschitz_estimate": fits[nearest].end,
            "p_value": fits[nearest].p_value,
            "exceeds_counterexample": bool(estimate > (found.get("attacked") or math.inf)),
        }


def clever(
    model: Models,
    inputs: Inputs,
    *,
    norm: str | float = "inf",
    radius: float | None = None,
    batches: int = 50,
    samples: int = 64,
    target: int | str | None = None,
    order: int = 1,
    transform: str | Callable[[np.ndarray], np.ndarray] | None = None,
    seed: int = 0,
    **options: Unpack[Options],
) -> list[Clever]:
    """For each input, the CLEVER score: an estimate of the radius, and not a certificate.

    It draws `batches` times `samples` points within `radius`. Order 2 is CLEVER++'s score from the
    Hessian. `transform` stands before the model: "bits=N", "jpeg=75", or a function of a batch.
    """
    name, (low, high) = norm_name(norm), options.get("clip") or (0, 1)
    radius = _RADII[name] * (high - low) if radius is None else radius
    require(0 < radius < math.inf, "radius", "a positive number", radius)
    require(3 <= batches <= 10_000, "batches", "3 to 10,000", batches)
    require(1 <= samples <= 10_000, "samples", "1 to 10,000", samples)
    require(seed >= 0, "seed", "0 or more", seed)
    require(order == 1 or (order, name) == (2, "2"), "order", "1, or 2 with the norm 2", order)
    target = target_number(target, options)
    settings = {"norm": name, "order": order, "radius": float(radius), "target": target}
    change = read_transform(transform, (low, high)) if transform else None
    attack = steps_of(ATTACK, options)
    measure = _Estimate(settings, batches, samples, seed, change, attack, callable(transform))
    unlimited = Clock()
    return measure_all(measure, load(model, inputs, options, unlimited), options, unlimited)
