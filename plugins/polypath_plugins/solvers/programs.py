"""An encoding as a PuLP model, and the solvers behind it."""

import contextvars
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

import highspy
import numpy as np
import pulp

from polypath.task import Budget
from polypath_plugins.solvers.encoding import Encoding, Solution

# From pairs of a variable and its weight. PuLP 4 renamed this, and Python 3.11 only gets PuLP 3.
_expression = getattr(pulp, "lpSum_vars_coefs", pulp.LpAffineExpression)

_LEAST_SECONDS = 1e-3  # PuLP reads a limit of 0 as no limit
_MOST_SECONDS = 1e9

Arguments = ParamSpec("Arguments")
Outcome = TypeVar("Outcome")


def in_own_thread(function: Callable[Arguments, Outcome]) -> Callable[Arguments, Outcome]:
    """For work that uses HiGHS.

    A thread's first solve fixes how many threads all its later ones must ask for. In the caller's
    thread, our solves would fail after the user's own, or theirs after ours.
    """

    @functools.wraps(function)
    def wrapped(*arguments: Arguments.args, **options: Arguments.kwargs) -> Outcome:
        outcome: Future[Outcome] = Future()

        def run() -> None:
            try:
                outcome.set_result(function(*arguments, **options))
            except BaseException as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True)
        thread.start()
        thread.join()
        return outcome.result()

    return wrapped


def _time_limit(budget: Budget) -> float:
    budget.check()
    return min(max(budget.remaining(), _LEAST_SECONDS), _MOST_SECONDS)


class Program:
    """Variables are shifted and scaled to run from 0 to 1, and rows to a largest weight of 1.

    The solvers' tolerances are absolute, and mean the same for every network only that way.
    """

    def __init__(self, encoding: Encoding, budget: Budget) -> None:
        self.encoding, self.problem = encoding, pulp.LpProblem("polypath")
        self.origin, width = encoding.lower, encoding.upper - encoding.lower
        self.width = np.where(width > 0, width, 1)
        rows, columns, weights = encoding.matrix()
        count, binary = len(encoding.least), set(encoding.binary)
        shift = np.bincount(rows, weights * self.origin[columns], count)
        cells, same = np.unique(rows * len(width) + columns, return_inverse=True)
        (rows, columns), weights = np.divmod(cells, len(width)), np.bincount(same, weights)
        weights = weights * width[columns]
        self.scale = np.full(count, 1e-30)
        np.maximum.at(self.scale, rows, np.abs(weights))
        self.scale = np.maximum(self.scale, 1e6 * (encoding.error + 1e-15 * np.abs(shift)))
        weights /= self.scale[rows]
        # Names sort in this order, and a solver's columns follow the names.
        self.variables = [
            self.problem.add_variable(
                f"v{i:08}", 0, 1, pulp.LpInteger if i in binary else pulp.LpContinuous
            )
            for i in range(len(width))
        ]
        terms = list(
            zip(map(self.variables.__getitem__, columns.tolist()), weights.tolist(), strict=True)
        )
        edges = np.searchsorted(rows, np.arange(count + 1)).tolist()
        least, most = ((limit - shift) / self.scale for limit in (encoding.least, encoding.most))
        for row in range(count):
            budget.check()
            total = _expression(terms[edges[row] : edges[row + 1]])
            if least[row] == most[row]:
                self.problem += total == float(most[row]), f"r{row:08}"
            elif np.isfinite(most[row]):
                self.problem += total <= float(most[row]), f"r{row:08}"
            else:
                self.problem += total >= float(least[row]), f"r{row:08}"

    def set_objective(self, variable: int | None) -> None:
        """Every variable is mentioned, so that none is left out of the solver's model."""
        terms = [(column, float(i == variable)) for i, column in enumerate(self.variables)]
        self.problem.setObjective(_expression(terms))

    def point(self, scaled: Any) -> np.ndarray:
        return self.origin + np.asarray(scaled) * self.width


class WarmLp:
    """One LP in HiGHS, solved for many objectives, each from the basis of the last.

    Make it and use it within `in_own_thread`.
    """

    def __init__(self, encoding: Encoding, budget: Budget) -> None:
        self.program, self.budget = Program(encoding, budget), budget
        self.program.set_objective(None)
        self.program.problem.solve(
            pulp.HiGHS(msg=False, threads=1, presolve="off", simplex_iteration_limit=0)
        )
        self.highs = self.program.problem.solverModel
        self.highs.setOptionValue("simplex_iteration_limit", 2**31 - 1)

    def minimise(self, variable: int, sign: int = 1) -> Solution:
        program, encoding, highs = self.program, self.program.encoding, self.highs
        highs.setOptionValue("time_limit", highs.getRunTime() + self.budget.remaining())
        highs.changeColCost(variable, sign)
        highs.run()
        status, solution = highs.getModelStatus(), highs.getSolution()
        cost = np.zeros(len(encoding.lower))
        if status == highspy.HighsModelStatus.kInfeasible:
            ray = np.asarray(highs.getDualRay()[2]) / program.scale
            refuted = max(encoding.minimum(cost, ray), encoding.minimum(cost, -ray)) > 0
            result = Solution(np.inf if refuted else -np.inf, duals=ray)
        else:
            cost[variable] = sign
            duals = np.asarray(solution.row_dual) / program.scale * program.width[variable]
            solved = status == highspy.HighsModelStatus.kOptimal
            point = program.point(solution.col_value) if solved else None
            result = Solution(encoding.minimum(cost, duals), point, duals)
        highs.changeColCost(variable, 0)
        return result


def solve_gurobi(program: Program, target: float, budget: Budget) -> Solution:
    """Stops early at an objective of `target`. Raises GurobiError if the licence will not do."""
    import gurobipy

    with gurobipy.Env(params={"OutputFlag": 0}) as environment:
        options = {
            "BestObjStop": target,
            "Threads": budget.cores,
            "IntFeasTol": 1e-7,
            "FeasibilityTol": 1e-7,
        }
        solver = pulp.GUROBI(msg=False, timeLimit=_time_limit(budget), env=environment, **options)
        try:
            program.problem.solve(solver)
            model = program.problem.solverModel
            point = program.point(model.getAttr("X", model.getVars())) if model.SolCount else None
            infeasible = model.Status in (gurobipy.GRB.INFEASIBLE, gurobipy.GRB.INF_OR_UNBD)
            return Solution(np.inf if infeasible else -np.inf, point)
        finally:
            solver.close()


@in_own_thread
def solve_highs(program: Program, target: float, budget: Budget) -> Solution:
    options = {"objective_target": target, "mip_feasibility_tolerance": 1e-7}
    program.problem.solve(
        pulp.HiGHS(msg=False, timeLimit=_time_limit(budget), threads=1, **options)
    )
    highs = program.problem.solverModel
    solution = highs.getSolution()
    point = program.point(solution.col_value) if solution.value_valid else None
    infeasible = highs.getModelStatus() == highspy.HighsModelStatus.kInfeasible
    return Solution(np.inf if infeasible else -np.inf, point)
