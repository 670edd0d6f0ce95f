"""Running a chain on a task, and keeping an account of it that is good at any time."""

import itertools
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from polypath.engine.account import VACUOUS, undecided
from polypath.engine.chain import Step
from polypath.engine.result import Result, StageReport
from polypath.engine.scheduler import share_time
from polypath.engine.task import Abandoned, Declined, Task
from polypath.kernels import is_out_of_memory
from polypath.machine.budget import Budget, OutOfTime
from polypath.plugin.registry import origin_of
from polypath_specs import InputError

# Told a stage's name and a note on its progress, and then its report when it ends.
Progress = Callable[[str, str | StageReport], None]

_INTERIM_SECONDS = 0.1  # between two interim results
_INTERIM_COST = 50  # and they take at most one part in so many of the time


def run_chain(
    task: Task,
    steps: Sequence[Step],
    progress: Progress | None = None,
    interim: Callable[[Result], None] | None = None,
) -> Result:
    """`interim` is given now and then the result that would stand if time were up."""
    if task.decided:
        return Result("unsat", reason=VACUOUS)
    run, start = _Run(task, steps, progress or (lambda name, news: None), interim), time.monotonic()
    admitted = (step for step in steps if step.admits(task))
    for takes_turns, group in itertools.groupby(admitted, lambda step: step.takes_turns):
        if not takes_turns:
            run.in_order(group)
        elif not run.is_over:
            share_time(task, list(group), time.monotonic() - start, run.turn)
            run.end_reports()
    return run.result()


class _Run:
    def __init__(
        self,
        task: Task,
        steps: Sequence[Step],
        progress: Progress,
        interim: Callable[[Result], None] | None,
    ) -> None:
        self.task, self.steps, self.progress, self.interim = task, steps, progress, interim
        self.ended: list[StageReport] = []
        self.current: dict[int, StageReport] = {}  # by step; the turns of one add up
        self.last = ""  # the name of the stage that ran last
        self.next_interim = 0.0

    @property
    def is_over(self) -> bool:
        return self.task.decided or self.task.overall.expired()

    def in_order(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if not self.is_over:
                self.turn(step, step.limits.allot(self.task.overall))
                self.end_reports()

    def turn(self, step: Step, budget: Budget) -> None:
        task, key, start = self.task, id(step), time.monotonic()
        earlier = self.current.setdefault(key, StageReport(step.name, 0.0, len(task.open)))

        def update(**changes: str) -> None:
            seconds = earlier.seconds + time.monotonic() - start
            state = {"seconds": seconds, "open_disjuncts": len(task.open), **changes}
            self.current[key] = replace(self.current[key], **state)  # type: ignore[arg-type]

        def report(note: str) -> None:
            update(note=note)
            self.progress(step.name, note)
            self._give_interim(is_due=not note)  # the next stage may never report back

        self.last, task.budget, task.report = step.name, budget, report
        report("")
        failure, trace = _run_stage(step, task)
        update(failure=failure or earlier.failure, traceback=trace or earlier.traceback)

    def end_reports(self) -> None:
        for report in self.current.values():
            self.ended.append(replace(report, open_disjuncts=len(self.task.open)))
            self.progress(report.name, self.ended[-1])
        self.current = {}

    def _give_interim(self, is_due: bool) -> None:
        start = time.monotonic()
        if self.interim and (is_due or start >= self.next_interim):
            stages = (*self.ended, *self.current.values())
            self.interim(undecided(self.task, self.steps, stages, is_out_of_time=True))
            pause = max(_INTERIM_SECONDS, _INTERIM_COST * (time.monotonic() - start))
            self.next_interim = start + pause

    def result(self) -> Result:
        task, stages = self.task, tuple(self.ended)
        if task.witness:
            return Result("sat", task.witness, self.last, stages=stages)
        if task.decided and not task.abandoned:
            return Result("unsat", (), self.last, tuple(sorted(task.rests_on)), stages=stages)
        return undecided(task, self.steps, stages, task.overall.expired())


def _run_stage(step: Step, task: Task) -> tuple[str, str]:
    """Any failure, and its traceback. A stage that fails has proved nothing."""
    take_back = task.checkpoint()
    try:
        while len(task.open):
            try:
                step.stage.run(task)
                break
            except Abandoned:  # it starts again on the other disjuncts
                task.memory.clear()
    except OutOfTime:
        pass
    except Declined as reason:
        task.report(f"declined: {reason}")
    except InputError:
        raise
    except Exception as error:
        take_back()
        cause = "ran out of memory" if is_out_of_memory(error) else f"failed: {error!r}"
        task.report(cause)
        place = f"at {origin_of(error)} (verify --json shows the traceback)"
        return f"stage {step.name} of plugin {step.plugin} {cause} {place}", traceback.format_exc()
    return "", ""
