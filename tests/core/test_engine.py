"""Evidence, the search loop, the scheduler, and what is known without an answer."""

import json
import time
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import polypath
from generate import maximum, to_onnx
from polypath import Registry
from polypath.bounds import Estimate, Interval
from polypath.engine.chain import read_chain
from polypath.engine.run import run_chain
from polypath.machine.numerics import numerics
from polypath.search import Outcome, Search, Subproblems, run_search
from polypath.search.subproblems import Stored
from polypath.task import Budget, ByBounds, BySearch, Task, Trusted
from support import RELU, install, model, node, outputs_of, plugin, query, random_layers, run

SAT = query([(-1, 1)], "(>= Y_0 0.5)")
UNSAT = query([(-1, 1)], "(>= Y_0 2)")
LAYERS = random_layers(5, [5, 14, 14, 1])
BOX = [(-1, 1)] * 5


@pytest.fixture(scope="module")
def peak():
    return maximum(LAYERS, -np.ones(5), np.ones(5), np.ones(1))


def output_bounds(task, lower, upper):
    return Estimate({task.graph.output: Interval(np.array(lower), np.array(upper))})


def test_an_estimate_for_steering_is_no_evidence(files):
    task = Task(files.problem(SAT, RELU), Budget())
    steering = task.relaxed(0).steering()
    for misuse in (
        lambda: ByBounds([0], steering),
        lambda: Estimate(steering.bounds, relaxed=steering),
        lambda: task.close(task.open, steering),
        lambda: task.learn(steering.bounds),
        lambda: task.learn(Trusted("me")),
    ):
        with pytest.raises(TypeError):
            misuse()
    assert len(task.open) == 1


@pytest.mark.parametrize(
    ("lower", "upper"), [([[5.0]], [[-5.0]]), ([[np.inf]], [[np.inf]]), ([[np.nan]], [[1.0]])]
)
def test_malformed_bounds_are_no_evidence(files, lower, upper):
    task = Task(files.problem(SAT, RELU), Budget())
    evidence = ByBounds([0], output_bounds(task, lower, upper))
    for use in (lambda: task.close(task.open, evidence), lambda: task.learn(evidence)):
        with pytest.raises(ValueError, match="the bounds for node"):
            use()
    assert len(task.open) == 1
    assert not task.known(np.array([0]))


def test_evidence_closes_only_what_it_is_about(files):
    boxes = "(or (and (>= X_0 -1) (<= X_0 0)) (and (>= X_0 0.25) (<= X_0 1)))"
    text = query([(None, None)], f"(and {boxes} (>= Y_0 0.5))")
    task = Task(files.problem(text, RELU), Budget())
    table = task.problem.disjuncts
    negative = int(table.upper[:, 0].argmin())
    task.close(task.open, ByBounds([negative], task.relaxed(negative)))
    assert table.box[task.open].tolist() == [1 - negative]
    task.close(task.open, BySearch(np.array([], int)))
    assert len(task.open) == 1


def test_kept_lemmas_prove_their_bounds_again(files, peak):
    problem = files.problem(query(BOX, f"(>= Y_0 {peak + 0.01})"), to_onnx(LAYERS))
    task = Task(problem, Budget(), evidence=[])
    with numerics():
        assert run_chain(task, read_chain("neuron-split", Registry())).verdict == "unsat"
        graph = task.condensed(0).graph
        (search,) = [item for item in task.evidence if isinstance(item, BySearch)]
        lower = np.concatenate([lemma.lower(graph) for lemma in search.lemmas if lemma.rows])
    assert len(lower) > 1
    assert (lower > 0).all()


@dataclass(frozen=True, kw_only=True)
class Wide(Subproblems):
    values: np.ndarray


@given(st.integers(0, 1000), st.floats(0, 1))
def test_stored_sub_problems_come_back_the_same(seed, share):
    random = np.random.default_rng(seed)
    root = Wide.roots(np.zeros((1, 1), int), values=random.normal(size=(1, 2000)))
    changed = (random.random(2000) < share) & (random.random((8, 2000)) < 0.5)
    batch = replace(root[np.zeros(8, int)], values=root.values + changed)
    stored = Stored.of(batch, root)
    assert np.array_equal(stored.restored(root).values, batch.values)
    assert np.array_equal(stored[2:5].restored(root).values, batch.values[2:5])
    assert share > 0.5 or stored.batch.nbytes < 0.6 * batch.nbytes


def test_a_goal_that_is_stuck_stays_open(files):
    class GivesUp:
        roots = Subproblems.roots

        def expand(self, batch, room, budget):
            return Outcome(batch[:0], stuck=[1])

    task = Task(files.problem(query([(-1, 1)], "(or (>= Y_0 2) (<= Y_0 -1))"), RELU), Budget())
    run_search(task, Search(GivesUp(), task.open[:, None]))
    assert task.open.tolist() == [1]
    assert task.proved_shares.tolist() == [1, 0]


def worker(log, name, needs=np.inf, pace=0.0, **traits):
    """A stage that uses up its turns, and closes everything in its turn number `needs`."""

    def work(self, task):
        log.append((name, task.budget.remaining()))
        if sum(entry[0] == name for entry in log) >= needs:
            task.close(task.open, Trusted(name))
            return
        time.sleep(max(task.budget.remaining(), 0))
        task.report_pace(pace)

    return type(name, (), {"run": work, **traits})


def take_turns(files, *stages, timeout=30):
    registry = Registry({"mine": plugin(stages={stage.__name__: stage for stage in stages})})
    chain = [{"turns": [stage.__name__ for stage in stages]}]
    return files.verify(UNSAT, RELU, chain=chain, registry=registry, timeout=timeout)


@pytest.mark.parametrize("resumes", [True, False])
def test_a_stage_that_never_ends_starves_no_other(files, resumes):
    log = []
    last = worker(log, "last", needs=2, suitability=lambda self, task: 0.1)
    result = take_turns(files, worker(log, "endless", resumes=resumes), last)
    assert (result.verdict, result.decided_by, result.rests_on) == ("unsat", "last", ("last",))
    assert [stage.name for stage in result.stages] == ["endless", "last"]


def test_progress_earns_time_and_an_unsuited_stage_gets_none(files):
    log = []
    take_turns(
        files,
        worker(log, "idle", resumes=True),
        worker(log, "unsuited", suitability=lambda self, task: 0),
        worker(log, "busy", needs=5, pace=0.6, resumes=True),
    )
    granted = {name: sum(t for n, t in log if n == name) for name, _ in log}
    assert granted.keys() == {"idle", "busy"}
    assert granted["busy"] > 2 * granted["idle"]


def test_attacks_alone_end_without_a_time_limit(files):
    result = take_turns(files, worker([], "hope", resumes=True, only_attacks=True), timeout=None)
    assert result.verdict == "unknown"


def test_turns_in_a_chain_file(files, peak):
    chain = files.write('stage = ["interval"]\nturns = ["lp", "milp"]\n', "turns.toml")
    result = files.verify(query(BOX, f"(>= Y_0 {peak + 0.01})"), to_onnx(LAYERS), chain=str(chain))
    assert (result.verdict, result.decided_by) == ("unsat", "milp")


def test_screening_loses_nothing_on_a_loop(files):
    """The state passes each step by a skip, which forward bounds must not turn into a box."""
    (first, bias), (second, _) = random_layers(0, [2, 8, 2])
    nodes = [node("Identity", "X", "x0")]
    for k in range(20):
        nodes += [
            node("Gemm", f"x{k},A,b", f"z{k}"),
            node("Relu", f"z{k}", f"h{k}"),
            node("MatMul", f"h{k},B", f"u{k}"),
            node("Add", f"x{k},u{k}", f"x{k + 1}"),
        ]
    loop = files.write(model(nodes, [1, 2], {"A": first, "b": bias, "B": second / 5}, "x20"))
    text = files.write(query([(0.2, 0.3)] * 2, "", 2))
    screened, full = (
        polypath.query_bounds(text, loop, chain=[{"name": "deeppoly", "screen": screen}])
        for screen in (True, False)
    )
    assert (screened.upper - screened.lower < 1.2 * (full.upper - full.lower)).all()


POOR_SEARCH = {"name": "input-split", "domain": "interval", "steps": 0, "trial": 300}


def test_an_open_result_brackets_the_truth(files, peak):
    network, limit = to_onnx(LAYERS), peak + 0.05
    chain = [{"name": "attack", "restarts": 2, "steps": 2}, "interval", POOR_SEARCH]
    result = files.verify(query(BOX, f"(>= Y_0 {limit})"), network, chain=chain, cores=1)
    root = files.verify(query(BOX, f"(>= Y_0 {limit})"), network, chain="interval")
    miss = result.nearest_miss
    assert result.verdict == "unknown"
    assert root.open_bounds[0] < result.open_bounds[0] <= limit - peak <= miss.violation + 1e-6
    reached = outputs_of(network, [miss.inputs[0].value])[0, 0]
    assert miss.violation == pytest.approx(limit - reached, abs=1e-5)
    assert root.share_proved == 0 < result.share_proved < 1
    assert "Y_0" in result.conditions[0]


HANGS = """
import time
class Hangs:
    def run(self, task):
        time.sleep(600)
@polypath.hookimpl
def polypath_stages():
    return {"hangs": Hangs}
"""


def test_a_stage_that_has_to_be_killed_loses_nothing_before_it(files, tmp_path, peak):
    paths = files.write(query(BOX, f"(>= Y_0 {peak + 0.05})")), files.write(to_onnx(LAYERS))
    arguments = ["verify", paths[0], "--network", paths[1], "--timeout", 4]
    arguments += ["--chain", "attack,deeppoly,hangs"]
    environment = install(tmp_path, HANGS)
    answer = json.loads(run(*arguments, "--json", env=environment).stdout)
    assert answer["verdict"] == "timed-out"
    assert [stage["name"] for stage in answer["stages"]] == ["attack", "deeppoly", "hangs"]
    assert answer["open_bounds"]["0"] < 0.05 <= answer["nearest_miss"]["violation"] + 1e-6
    done = run(*arguments, env=environment)
    assert done.stdout == "timed-out\n"
    for words in ("stages: attack", "disjunct 0: ", "proved: 0%", "nearest miss: by 0.0"):
        assert words in done.stderr
