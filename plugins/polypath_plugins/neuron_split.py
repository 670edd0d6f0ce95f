"""Branch and bound that splits neurons, with a multiplier for each split."""

import os
from dataclasses import dataclass, fields, replace

import numpy as np

from polypath import rounding
from polypath.bounds import Condensed, Interval, Relaxed
from polypath.bounds.optimise import (
    Lagrangian,
    Schedule,
    conjunction,
    linear_form,
    lower_bounds,
    optimise,
    relaxed_values,
    side_by_side,
)
from polypath.bounds.region import join, split
from polypath.options import component, require
from polypath.resources import Budget
from polypath.search import Frontier, NeuronRule, Outcome, Search, pick, run_search
from polypath.task import Declined, Task
from polypath_plugins.domains import MultiPath

_TERMS = ("column", "sign", "limit", "multiplier", "scale", "knobs")
E=lambda k,d: float(os.environ.get(k,d))

@dataclass(frozen=True)
class NeuronSplit:
    """Complete search over the phases of neurons. It suits any number of inputs."""

    branching: NeuronRule = component("branching_rules", "relaxation-loss")
    steps: int = 8
    candidates: int = 3

    def __post_init__(self) -> None:
        require(hasattr(self.branching, "score_neurons"), "that branching rule does not split neurons")
        require(self.steps >= 0 and self.candidates >= 1, "steps and candidates must be positive")

    def run(self, task: Task) -> None:
        for box, members in task.by_box():
            task.budget.check()
            if (key := f"{self!r} {box}") not in task.memory:
                small = task.condensed(box, fallback=MultiPath(screen=True))
                if not all(np.isfinite(end).all() for end in join(small.graph, small.bounds)):
                    raise Declined("an input or a neuron is unbounded")
                task.memory[key] = Search(_Phases(self, task, small), members[:, None]), members
            run_search(task, *task.memory[key])
            if task.witness:
                return
            if not len(task.memory[key][0]):
                del task.memory[key]


class _Phases:
    """A sub-problem is a disjunct, bounds on the neurons, and the certificate of its parent."""

    def __init__(self, settings: NeuronSplit, task: Task, small: Condensed) -> None:
        self.settings, self.problem, self.small, self.graph = settings, task.problem, small, small.graph
        graph = self.graph
        # Every operand of every activation can be split: its column, and its activation's knob.
        sources = [np.arange(s.start, s.stop) for s in (graph.columns[n.source] for n in graph.activations.values())]
        knobs = [np.tile(np.arange(s.start, s.stop), graph.activations[i].function.arity) for i, s in graph.knobs.items()]
        self.columns, self.knobs = (np.concatenate([np.zeros(0, int), *p]) for p in (sources, knobs))

    def roots(self, disjuncts: np.ndarray) -> Frontier:
        form, limit = (rows[disjuncts[:, 0]] for rows in (self.problem.disjuncts.form, self.problem.disjuncts.limit))
        lower = self.small.bounds[self.graph.output].lower[0, form]
        rows = conjunction(self.small.relaxed(), form, limit, lower)
        below, above = join(self.graph, self.small.bounds)
        ends = {"below": rounding.cast_down(below, np.float32), "above": rounding.cast_up(above, np.float32)}
        frontier = {key: np.repeat(end, len(form), 0) for key, end in ends.items()}
        return frontier | {key: getattr(rows, key) for key in _TERMS} | {"disjunct": disjuncts, "knobs": rows.knobs.astype(np.float32)}

    def _rows(self, batch: Frontier) -> Lagrangian:
        return Lagrangian(*(batch[key] for key in _TERMS), leading=self.problem.disjuncts.form.shape[1])

    def _steering(self, batch: Frontier) -> Relaxed:
        ends = Interval(*(np.asfortranarray(batch[key]) for key in ("below", "above")))
        return Relaxed.steering(self.graph, self.small.region, split(self.graph, ends))

    def _checked(self, batch: Frontier) -> Relaxed:
        ends = Interval(*(batch[key].astype(float) for key in ("below", "above")))
        return Relaxed.of(self.graph, self.small.region, split(self.graph, ends))

    def expand(self, batch: Frontier, room: int, budget: Budget) -> Outcome:
        used = np.flatnonzero(batch["sign"].any(0)).max() + 1
        batch = batch | {key: batch[key][:, :used] for key in _TERMS[:-1]}
        steps = self.settings.steps * (4 if used == self.problem.disjuncts.form.shape[1] else 1)
        schedule = Schedule(steps, E("KR", .2), E("MR", .3), E("DC", .9))
        rows, margin = optimise(self._steering(batch), self._rows(batch), schedule, 0, budget)
        batch = batch | {"multiplier": rows.multiplier, "knobs": rows.knobs}
        alive = margin <= 0
        if len(hopeful := np.flatnonzero(~alive)):
            closing = pick(batch, hopeful)
            alive[hopeful] = ~(lower_bounds(self._checked(closing), self._rows(closing)) > 0)
        order = np.flatnonzero(alive)
        order = order[np.argsort(-margin[order])]
        batch, margin = pick(batch, order), margin[order]
        if not len(order):
            return Outcome(batch)
        relaxed, rows, tape = self._steering(batch), self._rows(batch), {}
        rows = replace(rows, knobs=np.asfortranarray(rows.knobs))
        slope, _ = linear_form(relaxed, rows, tape)
        points = relaxed.region.corner(slope)
        outputs = relaxed.graph.evaluate(points)[-1]
        which, found = self.problem.promising(batch["disjunct"][:, 0], points, outputs)
        z, _ = relaxed_values(relaxed, rows, tape, points)
        values = {i: z[:, self.graph.columns[n.source]] for i, n in self.graph.activations.items()}
        scores = self.settings.branching.score_neurons(relaxed, tape, values)
        a = side_by_side(self.graph, tape, len(margin))
        free = np.hstack([n.function.unstable(*relaxed.bounds[n.source]) for n in self.graph.activations.values()])
        points = np.hstack([n.function.split_point(*relaxed.bounds[n.source]) for n in self.graph.activations.values()])
        stuck = ~free.any(1)
        k = min(self.settings.candidates, free.shape[1])
        taken, cands = ~free, []
        for score in scores:
            top = np.argpartition(np.where(taken, np.inf, -score), k - 1, 1)[:, :k]
            np.put_along_axis(taken, top, True, 1)
            cands.append(top)
        cands = np.hstack(cands)
        parents = np.repeat(np.arange(len(margin)), cands.shape[1])
        trial = self._split(batch, parents, cands.ravel(), a, points)
        if cands.shape[1] > 1:
            _, bound = optimise(self._steering(trial), self._rows(trial), Schedule(int(E("SS", 0)), .2, .3), 0, budget)
            gain = np.minimum(bound, 0).reshape(len(margin), -1, 2) - margin[:, None, None]
            mu = E("MU", 0.2)
            merit = (1 - mu) * gain.min(2) + mu * gain.max(2)
            merit[~np.take_along_axis(free, cands, 1)] = -np.inf
            best = np.arange(len(margin)) * cands.shape[1] + merit.argmax(1)
            if E("DBG", 0): print(len(margin), used, np.median(margin), margin.min(), np.bincount(merit.argmax(1) // k))
        else:
            best = np.arange(len(margin))
        best = best[~stuck]
        children = pick(trial, (2 * best[:, None] + np.arange(2)).ravel())
        return Outcome(children, batch["disjunct"][stuck], (which, self.small.restore(found)))

    def _split(self, batch, parents, operands, a, points) -> Frontier:
        parents, operands = np.repeat(parents, 2), np.repeat(operands, 2)
        children, own = pick(batch, parents), np.arange(len(parents))
        sign = np.tile(np.int8([1, -1]), len(parents) // 2)
        column, knob, point = self.columns[operands], self.knobs[operands], points[parents, operands]
        children["above"][own[::2], column[::2]] = point[::2]
        children["below"][own[1::2], column[1::2]] = point[1::2]
        size, slope = a[parents, knob], children["knobs"][own, knob]
        multiplier = np.maximum(size, 0) * np.where(sign > 0, slope, 1 - slope)
        children["knobs"][own, knob] = sign < 0
        place = (children["sign"] != 0).sum(1)
        scale = np.abs(size) * E("SC", 1) + E("S0", 0.3) * np.sqrt((a * a).mean(1))[parents]
        for key, value in zip(_TERMS, (column, sign, sign * point, multiplier, scale), strict=False):
            children[key] = np.pad(children[key], ((0, 0), (0, 1)))
            children[key][own, place] = value
        return children
