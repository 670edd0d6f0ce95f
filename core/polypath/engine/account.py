"""The account of a task that was not decided: how far it got, and what to try next."""

from collections.abc import Sequence

import numpy as np

from polypath.engine.chain import Step
from polypath.engine.result import NearestMiss, Result, StageReport
from polypath.engine.task import Task

VACUOUS = "vacuous: no input satisfies the query's own constraints"

_DESCRIBED = 20  # disjuncts, the furthest from a proof first
_NEARLY_PROVED = 0.9  # of the region
_NEAR_MISS = 0.01  # of the way from the nearest point to the bound
_HOPELESS = 0.05  # of the region proved; searches slow down, so less than this will not be finished


def undecided(
    task: Task, steps: Sequence[Step], stages: tuple[StageReport, ...], is_out_of_time: bool
) -> Result:
    left = np.union1d(task.open, np.array(list(task.abandoned), int))
    bounds = np.fmax(task.margins, task.searched_margins)[left]
    share = 1 - (1 - task.proved_shares[left]).sum() / len(task.problem.disjuncts)
    nearest = None
    if miss := task.nearest_miss:
        inputs = task.problem.inputs_at(miss.disjunct, miss.point)
        nearest = NearestMiss(miss.disjunct, miss.violation, inputs)
    described = left[np.argsort(bounds)[:_DESCRIBED]].tolist() + ([miss.disjunct] if miss else [])
    if len(task.open):
        count = f"{len(left):,} of {len(task.problem.disjuncts):,} disjuncts are still open"
        count = "the one disjunct is still open" if len(task.problem.disjuncts) == 1 else count
        cause = count + _advice(task, steps, float(bounds.min()), share, is_out_of_time)
    else:
        cause = next(iter(task.abandoned.values()), "every disjunct is closed")
    failures = dict.fromkeys(stage.failure for stage in stages if stage.failure)
    return Result(
        "timed-out" if is_out_of_time else "unknown",
        reason="; ".join([*failures, cause]),
        stages=stages,
        open_bounds=dict(zip(left.tolist(), bounds.tolist(), strict=True)),
        share_proved=float(share),
        nearest_miss=nearest,
        conditions={disjunct: task.problem.describe(disjunct) for disjunct in sorted(described)},
    )


def _advice(
    task: Task, steps: Sequence[Step], bound: float, share: float, is_out_of_time: bool
) -> str:
    """It goes on from "... are still open"."""
    problem, miss = task.problem, task.nearest_miss
    region = problem.region(np.unique(problem.disjuncts.box[task.open]))
    if len(unbounded := np.flatnonzero(np.isinf(region.upper - region.lower).any(0))):
        return f": {problem.name_of(unbounded[0])} is unbounded; bound it on both sides"
    if task.is_tied:
        return ": the property is within rounding error of failing; try a small margin"
    if not is_out_of_time:
        if not any(step.takes_turns for step in steps):
            return " after the last stage; try --chain default, which goes on to a complete search"
        if np.isinf(bound):
            return ": the model may overflow, or be undefined, somewhere in the region"
        return ": no stage can get further; try a small margin, or a smaller region"
    if share >= _NEARLY_PROVED:
        return ", but little of the region is left; try a longer --timeout"
    if np.isinf(bound):
        return ", and there is no bound yet; try a longer --timeout"
    if miss and miss.violation < _NEAR_MISS * (miss.violation - bound) and share > _HOPELESS:
        return ", and a point comes very close to failing; try a longer --timeout, or a margin"
    if share <= _HOPELESS:
        return ", and the bounds are far from a proof; try a smaller region, or a longer --timeout"
    return "; try a longer --timeout, or more --cores"
