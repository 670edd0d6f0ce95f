"""Running a search for a task: here at first, and on a device or all cores once it lasts."""

import math
import time
from dataclasses import replace

import numpy as np

from polypath.engine.task import Task
from polypath.kernels import HOST
from polypath.machine.budget import OutOfTime
from polypath.machine.worker import can_fork
from polypath.search.frontier import Search

_ALONE_SECONDS = 0.06  # a shorter search does not repay starting workers
_DEVICE_LEAST = 96  # open sub-problems; fewer would leave a device waiting for Python


def run_search(task: Task, search: Search, disjuncts: np.ndarray, trial: float = math.inf) -> None:
    """Search until time runs out, and close those of its `disjuncts` that it has finished.

    A `trial` of so many sub-problems ends sooner if hardly any are being refuted, and later if few
    are left. The search can be taken up again afterwards.
    """
    search.keep(task.open)
    budget, start, before = task.budget, time.monotonic(), search.visited

    def going_on(left: int) -> bool:
        task.report(f"{search.visited:,} sub-problems" + (f", {left:,} open" if left else ""))
        used, backlog = (search.visited - before) / trial, left / max(1, search.visited)
        patience = 0.25 if backlog > 0.7 else 1 if backlog > 0.1 else 3
        return used < patience and not budget.expired()

    try:
        while going_on(len(search)) and len(search) and not task.witness:
            lasting = time.monotonic() - start > _ALONE_SECONDS and len(search) >= 4 * budget.cores
            if not search.on_device and budget.offloads(lasting and len(search) >= _DEVICE_LEAST):
                search.offload()
            forks = budget.device == HOST and budget.cores > 1
            if lasting and forks and budget.remaining() > 0.1 and can_fork():
                from polypath.search.workers import Team

                each = replace(task.overall, cores=1, memory=budget.memory // budget.cores)
                with Team(search, each) as team:
                    team.run(budget.cores, task.propose, going_on, task.overall)
            else:
                # A step, once begun, is finished if the whole chain has the time.
                proposals = search.step(replace(budget, deadline=task.overall.deadline))
                if len(proposals[0]):
                    task.propose(*proposals)
    except OutOfTime:
        pass
    task.stuck |= bool(search.stuck) and not budget.expired()
    task.close(np.setdiff1d(disjuncts, search.unfinished()))
