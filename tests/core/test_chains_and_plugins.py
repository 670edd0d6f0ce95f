import ast
from dataclasses import dataclass

import numpy as np
import pytest

import polypath
from polypath import InputError, PluginError, Registry
from polypath.bounds import Estimate, Forms, Interval
from polypath.graph import Curve
from polypath.task import Trusted
from polypath.testing import check_domain
from polypath_plugins.domains.paths import IntervalDomain
from support import RELU, ROOT, SUITE, model, node, plugin, query

SAT = query([(-1, 1)], "(>= Y_0 0.5)")
PENDULUM = (SUITE / "vnnlib/pendulum_wide_unsat.vnnlib", SUITE / "onnx/pendulum.onnx")
CHAIN = """[[stage]]
name = "multipath"
paths = ["area", 0.5]

[[stage]]
name = "input-split"
domain = {name = "fastlin"}
"""


@pytest.mark.parametrize("text", [CHAIN, "\ufeff\r\n" + CHAIN.replace("\n", "  \r\n\r\n")])
def test_chain_files(files, text):
    result = polypath.verify(*PENDULUM, chain=str(files.write(text, "my chain.toml")))
    assert (result.verdict, result.decided_by) == ("unsat", "input-split")
    assert [(stage.name, stage.open_disjuncts) for stage in result.stages] == [
        ("multipath", 1),
        ("input-split", 0),
    ]


@pytest.mark.parametrize(
    "preset", ["default", "fast", "incomplete", "solver", " interval, crown, "]
)
def test_presets_and_lists(files, preset):
    assert files.verify(query([(-1, 1)], "(>= Y_0 2)"), RELU, chain=preset).verdict == "unsat"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            CHAIN.replace("paths", "path"),
            "stage 1: unknown option 'path'; the options are paths, screen",
        ),
        (CHAIN.replace("0.5", "2"), "stage 1: each path is"),
        (
            CHAIN.replace("fastlin", "fastlim"),
            "stage 2: 'fastlim' is not among the domains; did you mean 'fastlin'",
        ),
        (CHAIN + 'steps = "3"', "stage 2: steps takes int, not '3'"),
        (CHAIN + "share = 2", "stage 2: share must be"),
        (CHAIN + 'branching = "relaxation-loss"', "does not split inputs"),
        (CHAIN + "steps = ", "line 8|end of document"),
        ("[stage]\nname = 'lp'", r"\[\[stage\]\] tables"),
    ],
)
def test_mistakes_in_chain_files(files, text, message):
    with pytest.raises(InputError, match=rf"chain\.toml: .*({message})"):
        files.verify(SAT, RELU, chain=files.write(text, "chain.toml"))


def test_bounds_flow_to_later_stages():
    widths = []

    class Spy:
        def bound(self, graph, batch):
            widths.append(sum((upper - lower).sum() for lower, upper in batch.known.values()))
            return IntervalDomain().bound(graph, batch)

    registry = Registry({"spy": plugin(domains={"spy": Spy})})
    polypath.verify(*PENDULUM, chain="spy,spy,multipath,spy,slopes,spy", registry=registry)
    assert widths[0] == 0
    assert widths[1] > widths[2] > widths[3] > 0


def constant(lower, upper, forms=None):
    class Constant:
        def bound(self, graph, batch):
            shape = (len(batch.region), graph.outputs)
            own = forms and Forms(
                np.zeros((1, 1, *batch.region.lower.shape)), np.full((1, 1, shape[0]), forms)
            )
            return Estimate(
                {graph.output: Interval(np.full(shape, lower), np.full(shape, upper))}, own
            )

    return Constant


class Raises:
    def bound(self, graph, batch):
        raise RuntimeError("broken")


@pytest.mark.parametrize("chain", [["bad"], [{"name": "input-split", "domain": "bad"}]])
@pytest.mark.parametrize(
    "domain", [Raises, constant(np.nan, np.nan), constant(5.0, -5.0), constant(np.inf, np.inf)]
)
def test_a_broken_domain_proves_nothing(files, domain, chain):
    registry = Registry({"mine": plugin(domains={"bad": domain})})
    result = files.verify(SAT, RELU, chain=chain, registry=registry)
    assert result.verdict == "unknown"
    assert "failed" in result.reason
    assert files.verify(SAT, RELU, chain=[*chain, "attack"], registry=registry).verdict == "sat"


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_broken_forms_prove_nothing(files, value):
    registry = Registry({"mine": plugin(domains={"bad": constant(-9.0, 9.0, value)})})
    assert (
        files.verify(
            SAT, RELU, chain=[{"name": "input-split", "domain": "bad"}], registry=registry
        ).verdict
        == "sat"
    )


def test_a_stage_that_fails_takes_back_what_it_closed_and_cannot_forge_a_witness(files):
    class Hasty:
        def run(self, task):
            assert not task.propose(task.open, np.array([[-1.0]]))
            task.close(task.open, Trusted("haste"))
            raise MemoryError

    result = files.verify(
        SAT, RELU, chain="hasty", registry=Registry({"mine": plugin(stages={"hasty": Hasty})})
    )
    assert result.verdict == "unknown"
    assert "stage hasty of plugin mine ran out of memory" in result.reason


def test_sat_needs_the_query_as_written(files):
    """The normal form keeps strict bounds on inputs as closed ones."""
    assert (
        files.verify(query([(0, 1)], "(and (< X_0 1) (>= Y_0 1))"), RELU, chain="attack").verdict
        == "unknown"
    )


def test_activations_lowerings_and_branching_rules_from_a_plugin(files):
    @dataclass
    class First:
        def score_inputs(self, relaxed, rows):
            return np.ones_like(relaxed.region.lower)

    sinh = Curve("sinh", np.sinh, np.cosh, knots=(0,))
    hooks = {"activations": {"Sinh": lambda: sinh}, "branching_rules": {"first": First}}
    registry = Registry({"mine": plugin(lowerings={"CastLike": lambda node, x, like: x}, **hooks)})
    network = model(
        [node("Sinh", "X", "a"), node("CastLike", "a,X", "b"), node("Sub", "b,X")], [1, 1]
    )
    chain = [{"name": "input-split", "branching": "first"}]
    for limit, verdict in ((0.175, "sat"), (0.176, "unsat")):  # sinh(1) - 1 = 0.1752
        assert (
            files.verify(
                query([(-2, 1)], f"(>= Y_0 {limit})"), network, chain=chain, registry=registry
            ).verdict
            == verdict
        )


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (object(), "its POLYPATH_API is None"),
        (plugin(domain={}), "unknown hook 'polypath_domain'"),
        (plugin(stages={"interval": Raises}), "'interval' is taken by plugin builtin"),
        (plugin(stages=3), "polypath_stages failed"),
        (plugin(stages={"mine": "no_such_module:Stage"}), "cannot load no_such_module:Stage"),
        (plugin(stages={"mine": Raises}), "'mine' has no method run"),
    ],
)
def test_a_broken_plugin_is_named(files, broken, message):
    with pytest.raises(PluginError, match=f"^plugin odd: .*{message}"):
        files.verify(SAT, RELU, chain="mine", registry=Registry({"odd": broken}))


def test_check_domain_catches_an_unsound_domain():
    class Narrow:
        def bound(self, graph, batch):
            lower, upper = IntervalDomain().bound(graph, batch).bounds[graph.output]
            return Estimate({graph.output: Interval(lower + 0.45 * (upper - lower), upper)})

    with pytest.raises(AssertionError, match="too high"):
        check_domain(Narrow())


@pytest.mark.parametrize(
    ("root", "forbidden"),
    [("specs", {"polypath", "polypath_plugins"}), ("core", {"polypath_plugins"})],
)
def test_imports_run_one_way(root, forbidden):
    for path in (ROOT / root).rglob("*.py"):
        for statement in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                names = [
                    getattr(statement, "module", None) or alias.name for alias in statement.names
                ]
                assert not {name.split(".")[0] for name in names} & forbidden, path
