from dataclasses import dataclass, replace

import numpy as np
import pytest

import polypath
from polypath.bounds import Batch, Box
from polypath.graph import RELU, Curve, Graph, Linear
from polypath.graph.activations.product import PRODUCT
from polypath.graph.curves import EXP, LOG, power
from polypath.graph.pairing import pair_networks
from polypath.machine.numerics import numerics
from polypath.model.tensor import Builder
from polypath.testing import check_domain, random_graph
from polypath_plugins.domains.large import EarlyStop, Generators
from polypath_plugins.domains.paths import DeepPoly, FastLin, IntervalDomain, MultiPath, Symbolic
from polypath_plugins.domains.slopes import Slopes
from polypath_plugins.lowerings import activations
from support import SUITE, random_layers

DOMAINS = [
    IntervalDomain(),
    Symbolic(),
    FastLin(),
    DeepPoly(),
    MultiPath(),
    MultiPath(("parallel", 0.3), True),
    Slopes(5),
    Generators(),
    EarlyStop(),
    MultiPath(screen=True, widest=3),
]
CURVES = [curve for curve in vars(activations).values() if isinstance(curve, Curve)]
CURVES += [EXP, LOG, *map(power, (2, 3, 4, -1, -2, 0.5, -0.5, 1.5))]
CURVES += [
    activations.ACTIVATIONS[name](alpha=alpha)
    for name in ("Elu", "Celu", "Selu")
    for alpha in (0.5, 2.0)
]
MIXED = [
    RELU,
    PRODUCT,
    activations.TANH,
    activations.SIN,
    activations.GELU,
    activations.SIGN,
    power(2),
]


@pytest.mark.parametrize("functions", [[RELU], MIXED], ids=["relu", "mixed"])
@pytest.mark.parametrize("domain", DOMAINS, ids=repr)
def test_domains_are_sound(domain, functions):
    check_domain(domain, functions)


@dataclass
class Careless:
    """Interval arithmetic that drops the rounding terms in one type, or only the declared ones."""

    dtype: type | None
    single_precision = True

    def bound(self, graph, batch):
        if self.dtype is None:
            plain = [
                replace(n, error=0 * n.error, drift=0.0) if isinstance(n, Linear) else n
                for n in graph.nodes
            ]
            graph = Graph(plain) if batch.region.lower.dtype == float else graph
        estimate = IntervalDomain().bound(graph, batch)
        if batch.region.lower.dtype == self.dtype:
            is_point = (batch.region.lower == batch.region.upper).all(1, keepdims=True)
            value = graph.evaluate(batch.region.lower)[-1]
            ends = estimate.bounds[graph.output]
            estimate.bounds[graph.output] = ends.map(lambda end: np.where(is_point, value, end))
        return estimate


@pytest.mark.parametrize("dtype", [np.float64, np.float32, None])
def test_the_check_finds_a_missing_rounding_term(dtype):
    with pytest.raises(AssertionError, match=f"in {np.dtype(dtype)}"):
        check_domain(Careless(dtype))


def test_the_example_plugin():
    check_domain(pytest.importorskip("polypath_zonotope").Zonotope(new_generators=3), MIXED)
    easy, hard = (
        (SUITE / f"vnnlib/{q}.vnnlib", SUITE / f"onnx/{q.split('_')[0]}.onnx")
        for q in ("bars_image0_eps0.02", "pendulum_wide_unsat")
    )
    assert polypath.verify(*easy, chain="interval,zonotope").decided_by == "zonotope"
    assert polypath.verify(*hard, chain="zonotope").verdict == "unknown"
    assert (
        polypath.verify(
            *hard, chain=[{"name": "input-split", "domain": "zonotope"}], timeout=60
        ).verdict
        == "unsat"
    )


@pytest.mark.parametrize(
    ("domain", "least"), [(DeepPoly(), -2), (FastLin(), -1.5), (MultiPath(), -1), (Slopes(), -1)]
)
def test_lower_bounds_of_one_relu(domain, least):
    """relu(x) - 1 on [-1, 1 + a little], with the lower slopes 1, 1/2 and 0."""
    builder = Builder(1)
    x = builder.tensor(0)
    graph = builder.graph(x.apply(RELU) - 1.0)
    with numerics():
        bounds = domain.bound(
            graph, Batch(Box(np.array([[-1.0]]), np.array([[1.0 + 1e-9]])), np.array([[0]]))
        ).bounds
    assert bounds[graph.output].lower.item() == pytest.approx(least)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("curve", CURVES, ids=lambda curve: curve.name)
def test_lines_enclose_their_curve(curve, dtype):
    random = np.random.default_rng(0)
    lower = np.append(
        random.normal(size=300) * 10 ** random.uniform(-2, 1.3, 300), np.arange(-4, 4, 0.5)
    )
    upper = np.append(
        lower[:300] + 10 ** random.uniform(-6, 1.3, 300), lower[300:] + np.tile([0, 0.5, 1, 3], 4)
    )
    lower, upper = lower[None].astype(dtype), upper[None].astype(dtype)
    with numerics():
        z = np.clip(np.linspace(lower[0], upper[0], 401, dtype=float), lower, upper)
        z = np.vstack([z, np.clip(np.arange(-8, 8, 0.5)[:, None], lower, upper)])
        f, relaxation = curve.value(z), curve.relax(lower, upper)
        defined = np.isfinite(f).all(0) & ~(curve.pole & (lower[0] <= 0) & (upper[0] >= 0))
        slope, low, high = relaxation.band(lower, upper)
        pairs = [curve.image(lower, upper), (slope * z + low, slope * z + high)]
        for alpha in (0, 0.5, 1):
            lines = relaxation.lines(relaxation.least + alpha)
            pairs.append((lines[0] * z + lines[1], lines[2] * z + lines[3]))
        for below, above in pairs:
            assert ((below <= f) & (f <= above))[:, defined].all()
        assert not np.isfinite(relaxation.offsets[..., ~defined]).any()
        if not (curve.sharp or curve.pole or curve.positive):  # and closely, where it is smooth
            narrow = (upper - lower)[0] < 1e-2
            assert (relaxation.gap[0] <= 2e-3 * (1 + abs(f).max(0)))[narrow].all()


def test_paired_networks_compute_the_same_and_are_bounded_soundly():
    for seed in range(20):
        random, builder = np.random.default_rng(seed), Builder(4)
        x = builder.tensor(0)
        outputs = []
        for h, change in ((x[:3], 0), (x[:3] + x[3:], 0.02)):
            for weight, bias in random_layers(seed, [3, 6, 6]):
                h = (h.dot(weight * (1 + change)) + bias).apply(RELU)
            outputs.append(h)
        plain = builder.graph(outputs[0] - outputs[1])
        lower, upper = np.array([[-1, -1, -1, -0.05 * (seed % 2)], [1, 1, 1, 0.05]])
        paired, points = pair_networks(plain, lower, upper), random.uniform(lower, upper, (3000, 4))
        values, bounds = plain.evaluate(points)[-1], []
        np.testing.assert_allclose(paired.evaluate(points)[-1], values, atol=1e-12)
        for graph, domain in (
            (plain, Slopes()),
            (paired, Slopes()),
            (paired, IntervalDomain()),
            (paired, Symbolic()),
        ):
            with numerics():
                batch = Batch(Box(lower[None], upper[None]), np.arange(6)[None])
                bounds.append(domain.bound(graph, batch).bounds[graph.output])
            assert (bounds[-1].lower <= values).all() and (values <= bounds[-1].upper).all()
        assert bounds[1].lower.sum() > 0.5 * bounds[0].lower.sum()


@pytest.mark.parametrize("name", ["fastlin", "deeppoly", "multipath"])
def test_the_published_methods_bound_curves_and_products_too(name):
    for seed in range(10):
        graph = random_graph(np.random.default_rng(seed), [activations.TANH, PRODUCT])
        point = np.ones((1, graph.inputs))
        batch = Batch(Box(point - 1e-4, point + 1e-4), np.arange(graph.outputs)[None])
        with numerics():
            lower = (
                polypath.Registry()
                .make("domains", name)
                .bound(graph, batch)
                .bounds[graph.output]
                .lower
            )
        assert lower == pytest.approx(graph.evaluate(point)[-1], rel=0.05, abs=0.05)
