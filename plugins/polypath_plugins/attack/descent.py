"""Projected gradient descent on many starting points at once."""

import math
from dataclasses import dataclass, replace

import numpy as np

from polypath.options import require
from polypath.task import Budget, Declined, Task

_STEP_WORK = 1 << 27  # multiply-adds in one pass over a batch
_SMALL_WORK = 1 << 20  # a pass over a smaller batch is all Python's overhead
_LEAST_BATCH, _LARGEST_BATCH = 12, 512
_MOST_NEURONS = 1 << 25  # in one batch
_REACH = 100.0  # how far an unbounded input is followed
_FEW_INPUTS = 20  # among so many, random samples find better starting points than steps do
_MOST_STEPS, _MOST_SAMPLES = 400, 100  # that a growing attack reaches
_SUITABILITY = 0.15  # most counterexamples are found at once, or else by a search


def _batch_size(task: Task) -> int:
    wanted = int(np.clip(_STEP_WORK // sum(task.graph.costs), _LEAST_BATCH, _LARGEST_BATCH))
    return max(1, min(wanted, _MOST_NEURONS // sum(node.size for node in task.graph.nodes)))


@dataclass(frozen=True)
class Attack:
    """Look for a counterexample by projected gradient descent with restarts."""

    restarts: int = 256
    steps: int = 40
    samples: int = 1
    seed: int = 0
    grow: bool = False  # go on for as long as there is time, with ever longer runs
    only_attacks = True

    def __post_init__(self) -> None:
        require(
            min(self.restarts, self.steps, self.samples) >= 1,
            "restarts, steps and samples must be 1 or more",
        )
        require(self.seed >= 0, "seed may not be negative")

    @property
    def resumes(self) -> bool:
        return self.grow

    def suitability(self, task: Task) -> float:
        """Behind steps, bounds are so loose that an attack is the better hope."""
        has_steps = any(node.function.is_step for node in task.graph.activations.values())
        return 1.0 if has_steps else _SUITABILITY

    def run(self, task: Task) -> None:
        if not self.grow:
            self._restart(task, task.budget)
            return
        if math.isinf(task.budget.deadline):
            raise Declined("with grow it would never end; give it seconds, or a place among turns")
        cost, key = sum(task.graph.costs), f"restarts of {self}"
        first = int(np.clip(_SMALL_WORK // cost, _LEAST_BATCH, _LARGEST_BATCH))
        while not (task.witness or task.budget.expired()):
            done = task.memory.get(key, 0)
            steps = min(round(self.steps * (1 + done / first) ** 0.5), max(_MOST_STEPS, self.steps))
            samples = self.samples
            if task.problem.free_inputs <= _FEW_INPUTS:
                steps = samples = min(steps, _MOST_SAMPLES)
            count = min(max(first, done // 2), _batch_size(task) * task.budget.cores)
            task.memory[key] = done + count
            # A descent that is cut short is of no use, so it may outlast the turn.
            piece = replace(self, restarts=count, steps=steps, samples=samples)
            piece._restart(task, task.overall, done)

    def _restart(self, task: Task, budget: Budget, earlier: int = 0) -> None:
        # Each later attack in a chain goes on with new starting points.
        random = task.memory.setdefault(f"attack {self.seed}", np.random.default_rng(self.seed))
        closest = task.memory.setdefault("closest", np.full(len(task.problem.disjuncts), -np.inf))
        done, batch, cores = 0, _batch_size(task), budget.cores
        offloaded = budget.offloads(self.restarts * sum(task.graph.costs) > 8 * _STEP_WORK)
        if offloaded:
            neurons = sum(node.size for node in task.graph.nodes)
            batch, cores = int(np.clip(_MOST_NEURONS // neurons, batch, 1 << 16)), 1
        while done < self.restarts and not task.witness:
            budget.check()
            count = min(batch * cores if done or earlier else batch, self.restarts - done)
            which = self._choose(task, closest, count, random)
            is_heavy = count * sum(task.graph.costs) > 4 * _STEP_WORK  # enough for every core
            parts = np.array_split(which, min(count, max(-(-count // batch), cores * is_heavy)))
            jobs = list(zip(parts, random.spawn(len(parts)), strict=True))
            results = budget.map(lambda job: self._descend(task, *job, offloaded, budget), jobs)
            points, violation = (np.concatenate(arrays) for arrays in zip(*results, strict=True))
            closest[which[np.isneginf(closest[which])]] = np.inf
            np.fmin.at(closest, which, violation)
            best = np.argsort(violation)[:8]
            done += count
            task.report(f"{earlier + done:,} restarts")
            task.propose(which[best], points[best])

    @staticmethod
    def _choose(
        task: Task, closest: np.ndarray, count: int, random: np.random.Generator
    ) -> np.ndarray:
        """Untried disjuncts first, then mostly those that came closest."""
        is_new = np.isneginf(closest[task.open])
        untried, tried = random.permutation(task.open[is_new]), task.open[~is_new]
        if len(untried) > count and len(task.problem.disjuncts.lower) == 1:
            # Of many rival classes, few are near. So the best so far keep half of the runs.
            outputs = task.graph.evaluate(task.problem.region(np.zeros(1, int)).middle)[-1]
            untried = untried[np.argsort(task.problem.violation(untried, outputs).max(1))]
            untried = untried[: count // 2 if len(tried) else count]
        elif len(untried):
            return np.resize(untried, count)
        if len(untried) == count:
            return untried
        weights = 1 / np.arange(1, len(tried) + 1) ** 1.5
        ranked = tried[np.argsort(closest[tried])]
        again = random.choice(ranked, count - len(untried), p=weights / weights.sum())
        return np.append(untried, again)

    def _starts(
        self,
        task: Task,
        which: np.ndarray,
        origin: np.ndarray,
        width: np.ndarray,
        random: np.random.Generator,
        budget: Budget,
    ) -> np.ndarray:
        """Positions from 0 to 1 across each box. Some hug the centre, and others the faces."""
        spread = np.array([0.1, 1, 1.5, 3], np.float32)[np.arange(len(which)) % 4, None]
        best, least = np.full_like(width, 0.5), np.full(len(which), np.inf, like=width)
        for _ in range(self.samples):
            drawn = np.asarray(random.random(width.shape, np.float32), like=width)
            position = np.clip(0.5 + spread * (drawn - 0.5), 0, 1)
            if self.samples == 1:
                return position
            outputs = task.graph.float32.evaluate(origin + position * width)[-1]
            violation = task.problem.violation(which, outputs).max(1)
            better = violation < least
            best[better], least[better] = position[better], violation[better]
            if budget.expired():
                break
        return best

    def _descend(
        self,
        task: Task,
        which: np.ndarray,
        random: np.random.Generator,
        offloaded: bool,
        budget: Budget,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best point of each run, and its violation."""
        problem, graph = task.problem, task.graph.float32
        region = problem.region(problem.disjuncts.box[which])
        region = region.map(task.budget.put) if offloaded else region
        lower = np.where(np.isinf(region.lower), np.minimum(region.upper, 0) - _REACH, region.lower)
        upper = np.where(np.isinf(region.upper), np.maximum(lower, 0) + _REACH, region.upper)
        origin, width = lower.astype(np.float32), (upper - lower).astype(np.float32)
        ball = problem.ball and region.map(lambda array: array.astype(np.float32))

        def lowest(gradient: np.ndarray) -> np.ndarray:
            """The position in the ball where a linear function of the position is least."""
            assert ball
            return (ball.corner(gradient / (width + 1e-30)) - origin) / (width + 1e-30)

        if ball:
            position = (ball.middle - origin) / (width + 1e-30)
            aside = lowest(random.standard_normal(width.shape, np.float32)) - position
            position += aside * np.minimum(2 * random.random((len(which), 1), np.float32), 1) ** 2
        else:
            position = self._starts(task, which, origin, width, random, budget)
        best, least = position.copy(), np.full(len(which), np.inf, like=width)
        rates = np.geomspace(1, 1 / max(3, self.steps), self.steps, dtype=np.float32)
        # Runs differ in their stride, and in how many of a conjunction's rows they chase at once.
        shortest, longest = (0.2, 2) if self.samples == 1 else (0.02, 0.3)
        stride = shortest * (longest / shortest) ** random.random((len(which), 1), np.float32)
        focus = np.arange(len(which)) % 2 / 2
        cells = (np.arange(len(which))[:, None], problem.disjuncts.form[which])
        momentum, successes = np.zeros_like(position), 0
        for rate in (*rates, 0):
            values = graph.evaluate(origin + position * width)
            rows = problem.violation(which, values[-1])
            violation = rows.max(1)
            better = violation < least
            best[better], least[better] = position[better], violation[better]
            successes += bool(least.min() <= 0)  # a few more steps give the witness some margin
            if not rate or successes > 2 or budget.expired():
                break
            weights = np.zeros_like(values[-1])
            np.add.at(weights, cells, rows >= np.minimum(violation, violation * focus)[:, None])
            gradient = graph.gradient(values, weights) * width
            momentum *= 0.5
            momentum += gradient / (np.abs(gradient).mean(1, keepdims=True) + 1e-30)
            if ball:  # a step towards a point of it needs no projection (Frank and Wolfe)
                position += np.minimum(rate * stride, 1) * (lowest(momentum) - position)
            else:
                position -= rate * stride * np.sign(momentum)
            np.clip(position, 0, 1, out=position)
        points = np.where(best == 1, upper, lower + best * (upper - lower))
        return np.asarray(points), np.asarray(least)
