"""Accuracy against the size of the perturbation, from the findings on single inputs."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from polypath.robustness.finding import Finding

Key = TypeVar("Key")


class Accuracy(NamedTuple):
    """The true share of inputs that keep their label lies between these two."""

    certified: np.ndarray  # (epsilons,) the share that is proved to
    attacked: np.ndarray  # the share for which no counterexample was found


def grouped(findings: Sequence[Any], key: Callable[[Any], Key]) -> dict[Key, list[Any]]:
    groups: dict[Key, list[Any]] = {}
    for finding in findings:
        groups.setdefault(key(finding), []).append(finding)
    return groups


def accuracy(findings: Sequence[Finding], epsilons: Sequence[float] | np.ndarray) -> Accuracy:
    """Of one model. An input counts at an epsilon if its label holds all the way up to it."""
    brackets = [(-1.0, -1.0) if f.misclassified else f.bracket for f in findings]
    proved, failing = np.array(brackets).T[..., None]
    return Accuracy((proved >= epsilons).mean(0), (failing > epsilons).mean(0))


def is_proved(findings: Sequence[Finding]) -> bool:
    """Whether any proof was found, so that certified accuracy says something."""
    return any(finding.bracket[0] > 0 for finding in findings)


def reach(findings: Sequence[Finding]) -> float:
    """A round epsilon that leaves nothing more to see."""
    sizes = [size for f in findings for size in f.bracket if 0 < size < math.inf]
    largest = max(sizes, default=1.0)
    unit = 10.0 ** math.floor(math.log10(largest))
    return next(k * unit for k in (1, 2, 2.5, 4, 5, 10) if k * unit >= largest)


def best_models(findings: Sequence[Finding]) -> list[tuple[float, float, str]]:
    """Ranges of epsilon, each with the model of the highest certified accuracy.

    Without proofs, attacked accuracy decides. A tie leaves the lead where it was.
    """
    epsilons = np.linspace(0, reach(findings), 101)
    models, side = grouped(findings, lambda f: f.model), 0 if is_proved(findings) else 1
    curves = np.array([accuracy(own, epsilons)[side] for own in models.values()])
    differ = np.ptp(curves, axis=0) > 0
    leaders = [int(curves[:, differ.argmax()].argmax())]
    for column in curves.T[1:]:
        leaders.append(leaders[-1] if column[leaders[-1]] == column.max() else int(column.argmax()))
    ranges = []
    for leader, run in itertools.groupby(range(len(epsilons)), leaders.__getitem__):
        own = epsilons[list(run)]
        ranges.append((float(f"{own[0]:.6g}"), float(f"{own[-1]:.6g}"), list(models)[leader]))
    return ranges
