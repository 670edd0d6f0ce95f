"""Complete checking by mixed-integer programming, with a binary for each unstable ReLU."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from polypath.bounds import Relaxed
from polypath.options import require
from polypath.task import Task, Trusted
from polypath_plugins.solvers.encoding import Encoding, Solution
from polypath_plugins.solvers.lp import encodable

_LICENCE_ERRORS = {10009: "has no valid licence", 10010: "has a licence too small for the model"}


@dataclass(frozen=True)
class Milp:
    """Mixed-integer programming with Gurobi, or with HiGHS where its licence will not do.

    A solver gives no certificate. So a disjunct is closed only if it fails by `margin`, a fraction
    of its violation's range that lies well above the solvers' tolerances of 1e-7.
    """

    solver: Literal["gurobi", "highs"] = "gurobi"
    margin: float = 1e-5
    max_weights: int = 10_000_000

    def __post_init__(self) -> None:
        require(self.margin >= 1e-6, "margin must be at least 1e-6")

    def run(self, task: Task) -> None:
        for box, members in task.by_box():
            small = encodable(task, box, self.max_weights)
            for disjunct in np.intersect1d(members, task.open):
                task.budget.check()
                which = np.array([disjunct])
                answer, solver = self._decide(task, small.relaxed(), disjunct)
                task.report(solver)
                if answer.bound > 0:
                    task.close(which, Trusted(f"the MILP solver {solver}"))
                elif answer.point is not None:
                    if task.propose(which, small.restore(answer.point[None, : small.graph.inputs])):
                        return
                    if task.graph.is_piecewise_linear and not task.budget.expired():
                        task.stuck.add(int(disjunct))

    def _decide(self, task: Task, relaxed: Relaxed, disjunct: int) -> tuple[Solution, str]:
        from polypath_plugins.solvers.programs import Program, solve_gurobi, solve_highs

        disjuncts, output = task.problem.disjuncts, relaxed.graph.output
        encoding = Encoding().extend(relaxed, output, exact=True)
        outputs = encoding.variables[output][disjuncts.form[disjunct]]
        violation = encoding.add_violation(outputs, disjuncts.limit[disjunct])
        least, most = encoding.lower[violation], encoding.upper[violation]
        margin = self.margin * max(most - least, 1e-3 * abs(encoding.upper[outputs]).max())
        encoding.lower[violation] = min(least, 0)
        encoding.upper[violation] = min(most, margin) if most > 0 else 0
        program = Program(encoding, task.budget)
        program.set_objective(violation)
        target = float((-10 * margin - program.origin[violation]) / program.width[violation])
        why = ""
        if self.solver == "gurobi":
            from gurobipy import GurobiError

            try:
                return solve_gurobi(program, target, task.budget), "Gurobi"
            except GurobiError as error:
                why = f", as Gurobi {_LICENCE_ERRORS.get(error.errno, f'failed: {error}')}"
        return solve_highs(program, target, task.budget), f"HiGHS{why}"
