"""Running a search for a task: here at first, and in one process a core once it lasts."""

import os
import time
from dataclasses import replace

import numpy as np

from polypath.resources import OutOfTime
from polypath.search.frontier import Search
from polypath.task import Task

_ALONE_SECONDS = 0.12  # starting workers costs about a tenth of this


def run_search(task: Task, search: Search, disjuncts: np.ndarray) -> None:
    """Search until time runs out, and close those of its `disjuncts` that it has finished."""
    search.keep(task.open)
    budget, start = task.budget, time.monotonic()

    def report(visited: int, left: int) -> None:
        task.report(f"{visited:,} sub-problems" + (f", {left:,} open" if left else ""))

    try:
        while len(search) and not budget.expired():
            lasting = time.monotonic() - start > _ALONE_SECONDS and len(search) >= 2 * budget.cores
            if lasting and budget.cores > 1 and budget.remaining() > 0.1 and hasattr(os, "fork"):
                from polypath.search.workers import Team

                with Team(
                    search, replace(budget, cores=1, memory=budget.memory // budget.cores)
                ) as team:
                    team.run(budget.cores, task.propose, report)
            else:
                proposals = search.step(budget)
                if len(proposals[0]):
                    task.propose(*proposals)
            report(search.visited, len(search))
            if task.witness:
                return
    except OutOfTime:
        pass
    task.stuck |= bool(search.stuck)
    task.close(np.setdiff1d(disjuncts, search.unfinished()))
