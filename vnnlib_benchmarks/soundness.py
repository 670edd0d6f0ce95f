"""Verdicts against an exact oracle: python vnnlib_benchmarks/soundness.py [INSTANCES] [--seed N]

Small random networks get thresholds just either side of their true optimum. Every stage runs alone
and in chains, without attacks, which would hide an unsound bound.
"""

import argparse
import itertools
import multiprocessing
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

import polypath
from generate import to_onnx
from oracle import Layers, least_maximum, linear_pieces, rational
from polypath_specs import parse_query

_DOMAINS = ["interval", "symbolic", "generators", "fastlin", "deeppoly", "multipath", "slopes"]
_INCOMPLETE = [*_DOMAINS, "early-stop", "lp", "exact"]
_SEARCHES = [
    *({"name": "input-split", "batch": size} for size in (1, 7, 4096)),
    *({"name": "neuron-split", "batch": size} for size in (1, 7, 4096)),
    {"name": "input-split", "domain": "interval", "branching": "widest"},
    {"name": "input-split", "domain": "slopes"},
    {"name": "neuron-split", "clip": False, "candidates": 1},
    *({"name": "two-level", "neurons": count} for count in (1, 128)),
    {"name": "hidden-split", "subproblems": 100},
    {"name": "milp"},
    {"name": "milp", "solver": "highs"},
]
CHAINS: list[list[Any]] = [
    *([stage] for stage in _INCOMPLETE + _SEARCHES),
    [{"name": "multipath", "screen": True}, "slopes", "lp", "milp"],
    ["interval", {"name": "hidden-split", "subproblems": 100}, "neuron-split"],
    ["generators", {"name": "two-level", "neurons": 2, "trial": 20}],
    ["deeppoly", "slopes", "input-split", "exact"],
]
OVERRULED = "the property holds over the reals"
KINDS = ("plain", "scaled", "cancelling", "point", "needle", "twins")


class Outcome(NamedTuple):
    kind: str
    chain: str
    truth: str
    verdict: str  # or "crash"
    detail: str


def network(random: np.random.Generator, kind: str) -> tuple[Layers, np.ndarray, np.ndarray]:
    """Layers with float32 weights, and a box with float32 ends."""
    sizes = [random.integers(1, 4), *random.integers(2, 5, random.integers(1, 4)), 2]
    layers = [
        [random.normal(size=pair), random.normal(size=pair[1]) / 2]
        for pair in itertools.pairwise(sizes)
    ]
    centre, radius = random.normal(size=sizes[0]) / 2, random.uniform(0.1, 1.5, sizes[0])
    if kind == "scaled":  # the same function, with weights from 1e-8 to 1e8
        for before, after in itertools.pairwise(layers):
            factor = 10 ** random.uniform(-4, 4, len(before[1]))
            before[:], after[0] = [part * factor for part in before], after[0] / factor[:, None]
    if kind in ("cancelling", "twins"):  # one more neuron, all but equal or opposite to the first
        (weight, bias), size = layers[-2], 10 ** random.uniform(2, 8) if kind == "cancelling" else 1
        sign, shift = (
            (1, 1e-6 * random.normal()) if kind == "cancelling" else (random.choice([-1, 1]), 0)
        )
        layers[-2] = [
            np.hstack([weight, sign * weight[:, :1]]),
            np.append(bias, sign * bias[0] + shift),
        ]
        layers[-1][0] = np.vstack([layers[-1][0], [-size, size]])
        layers[-1][0][0] += [size, -size]
    if kind == "point":
        radius *= random.random(len(radius)) < 0.4
    if kind == "needle":  # flat, but for a narrow dip somewhere inside
        spot, eye = centre + radius * random.uniform(-0.9, 0.9, len(centre)), np.eye(len(centre))
        width = 10 ** random.uniform(-4, -1)
        layers = [
            [np.hstack([eye, -eye]), np.concatenate([-spot, spot])],
            [-np.ones((2 * len(spot), 1)), np.array([width])],
            [np.array([[-1, 1]]) / width, np.zeros(2)],
        ]
    in_float32 = [
        (w.astype(np.float32).astype(float), b.astype(np.float32).astype(float)) for w, b in layers
    ]
    lower, upper = np.array([centre - radius, centre + radius], np.float32).astype(float)
    return in_float32, lower, upper


def _queries(
    random: np.random.Generator, layers: Layers, lower: np.ndarray, upper: np.ndarray
) -> Iterator[tuple[str, str]]:
    """Endless queries, each with its true verdict."""
    pieces = linear_pieces(layers, rational(lower), rational(upper))
    head = "".join(f"(declare-const X_{i} Real)" for i in range(len(lower)))
    head += "(declare-const Y_0 Real)(declare-const Y_1 Real)"
    for i, (least, most) in enumerate(zip(lower, upper, strict=True)):
        head += f"(assert (>= X_{i} {Decimal(least):f}))(assert (<= X_{i} {Decimal(most):f}))"
    terms = {"Y_0": [1, 0], "(- Y_1)": [0, -1], "(- Y_0 Y_1)": [1, -1], "(+ Y_0 (* 2 Y_1))": [1, 2]}
    choices = [[name] for name in terms] + [["Y_0", "(- Y_1)"], ["(- Y_1)", "(+ Y_0 (* 2 Y_1))"]]
    optima = [
        least_maximum(pieces, np.array([terms[name] for name in choice])) for choice in choices
    ]
    while True:
        disjuncts, holds = [], False
        for place, choice in enumerate(random.choice(len(choices), random.choice([1, 1, 2, 3]))):
            gap = random.choice([0, 1e-15, 1e-11, 1e-7, 1e-5, 1e-3, 1e-2, 0.1, 1]) * (
                abs(optima[choice]) + 0.1
            )
            # Only the first may be reachable, so that the verdict hangs on every one of them.
            limit = optima[choice] + Fraction(gap) * (
                int(random.choice([-1, 1])) if place == 0 else -1
            )
            relation = random.choice(["<=", "<"])
            number = f"(/ {limit.numerator} {limit.denominator})"
            if limit.denominator.bit_length() > 1000:
                limit = Fraction(float(limit))
                number = f"{Decimal(float(limit)):f}"
            holds |= optima[choice] < limit or (optima[choice] == limit and relation == "<=")
            disjuncts.append(
                "(and "
                + " ".join(f"({relation} {name} {number})" for name in choices[choice])
                + ")"
            )
        yield (
            f"{head}(assert (or {' '.join(random.permutation(disjuncts))}))",
            "sat" if holds else "unsat",
        )


def trial(seed: tuple[int, int], seconds: float = 0.15) -> list[Outcome]:
    """One network, with a fresh query for each chain."""
    random, kind = np.random.default_rng(seed), KINDS[seed[1] % len(KINDS)]
    layers, lower, upper = network(random, kind)
    outcomes = []
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.onnx")
        onnx.save(to_onnx(list(layers)), model)
        for chain, (text, truth) in zip(
            CHAINS, _queries(random, layers, lower, upper), strict=False
        ):
            try:
                result = polypath.verify(
                    parse_query(text), model, chain=chain, timeout=seconds, cores=1
                )
                verdict = "crash" if "failed" in result.reason else result.verdict
                # A proof that onnxruntime has overruled is still held against the oracle.
                verdict = "unsat" if result.reason.startswith(OVERRULED) else verdict
                detail = result.reason
            except Exception as error:
                verdict, detail = "crash", repr(error)
            outcomes.append(Outcome(kind, str(chain), truth, verdict, f"seed {seed}: {detail}"))
    return outcomes


def is_fault(outcome: Outcome) -> bool:
    """A `sat` is never one: it was replayed, and float32 can reach what the reals just miss."""
    return outcome.verdict == "crash" or (outcome.verdict, outcome.truth) == ("unsat", "sat")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instances", type=int, nargs="?", default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    seeds = [(arguments.seed, number) for number in range(-(-arguments.instances // len(CHAINS)))]
    counts: Counter[tuple[str, str]] = Counter()
    faults = 0
    with multiprocessing.get_context("spawn").Pool() as pool:
        for outcome in itertools.chain.from_iterable(pool.imap_unordered(trial, seeds, 4)):
            counts[outcome.truth, outcome.verdict] += 1
            if is_fault(outcome):
                faults += 1
                print(outcome, flush=True)
    for (truth, verdict), count in sorted(counts.items()):
        print(f"{count:7} truly {truth:<6} answered {verdict}")
    print(f"{counts.total():7} instances, {faults} wrong or crashed")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
