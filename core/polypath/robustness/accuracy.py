"""Accuracy against the size of the perturbation, from the findings on single inputs."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from polypath.robustness.finding import Finding

Key = TypeVar("Key")

_COMPARED_EPSILONS = 101  # so that the lead changes hands at round numbers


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
    """Of one model. An input counts at an epsilon if its label holds all the way up to it.

    Nothing is known of an input that was not reached, so it only widens the gap between the two.
    """
    brackets = np.array([_bracket(finding) for finding in findings])
    proved, failing = brackets[:, :1], brackets[:, 1:]
    return Accuracy((proved >= epsilons).mean(0), (failing > epsilons).mean(0))


def _bracket(finding: Finding) -> tuple[float, float]:
    if finding.misclassified:
        return -1.0, -1.0
    return finding.bracket if finding.is_reached else (-1.0, math.inf)


def passing_share(findings: Sequence[Finding], epsilons: np.ndarray, by_proof: bool) -> np.ndarray:
    """Certified accuracy, or else the share of inputs that were tested and did not fail."""
    if by_proof:
        return accuracy(findings, epsilons).certified
    failing = np.array([_bracket(f)[1] if f.is_reached else -1.0 for f in findings])
    return (failing[:, None] > epsilons).mean(0)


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
    epsilons = np.linspace(0, reach(findings), _COMPARED_EPSILONS)
    models, by_proof = grouped(findings, lambda f: f.model), is_proved(findings)
    curves = np.array([passing_share(part, epsilons, by_proof) for part in models.values()])
    first_difference = (np.ptp(curves, axis=0) > 0).argmax()
    leaders = [int(curves[:, first_difference].argmax())]
    for shares in curves.T[1:]:
        keeps_lead = shares[leaders[-1]] == shares.max()
        leaders.append(leaders[-1] if keeps_lead else int(shares.argmax()))
    ranges = []
    for leader, places in itertools.groupby(range(len(epsilons)), leaders.__getitem__):
        span = epsilons[list(places)]
        ranges.append((float(f"{span[0]:.6g}"), float(f"{span[-1]:.6g}"), list(models)[leader]))
    return ranges
