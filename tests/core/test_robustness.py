"""Radii, bounds, CLEVER and Fast-Lip, on networks whose answers are known."""

import json
import re

import numpy as np
import pytest
from scipy import stats

import polypath
from polypath.data import Picture
from polypath.robustness import weibull
from polypath.robustness.scores import sample_ball
from polypath.robustness.transforms import read_transform
from support import dense, model, node, outputs_of, random_layers, run

DUAL = {"inf": 1, "2": 2, "1": np.inf}
WEIGHTS = np.array([[1, 0, -1], [0.5, -1, 0.25], [0, 2, 1], [0.25, 0.5, 0]])
LINEAR, X = dense([(WEIGHTS, [1, 0, 0])]), np.array([0.5, 0.25, 0.125, 0.75])
SMALL = dense(random_layers(3, [2, 8, 8, 3]))
POINTS = np.array([[0.3, 0.6], [-1.0, 0.25]])


def distance_to(rival, norm):
    slope = WEIGHTS[:, 0] - WEIGHTS[:, rival]
    return (slope @ X + 1) / np.linalg.norm(slope, DUAL[norm])


@pytest.mark.parametrize("norm", DUAL)
@pytest.mark.parametrize("target", [None, 1, 2])
def test_all_measures_find_a_linear_classifiers_distance(norm, target):
    truth = min(distance_to(k, norm) for k in ([target] if target else [1, 2]))
    (found,) = polypath.radius(LINEAR, X, norm=norm, target=target)
    assert truth - 0.001 <= found.certified < truth <= found.attacked + 1e-6 <= truth + 0.002
    assert np.linalg.norm(found.counterexample[0] - X, float(norm)) == pytest.approx(found.attacked)
    (y,) = outputs_of(LINEAR, found.counterexample)
    assert y[found.counterexample_class] >= y[0]
    (fast,) = polypath.lipschitz(LINEAR, X, norm=norm, target=target)
    assert 0.995 * truth < fast.certified <= truth
    (score,) = polypath.clever(LINEAR, X, norm=norm, target=target, radius=5, batches=5)
    assert score.estimate == pytest.approx(truth, 1e-5)


def nearest_on_a_grid(point, norm):
    axis = np.linspace(-2, 2, 1201)
    steps = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    values = np.vstack([point, point + steps])
    for k, (matrix, bias) in enumerate(random_layers(3, [2, 8, 8, 3])):
        values = (np.maximum(values, 0) if k else values) @ matrix + bias
    classes = values.argmax(1)
    return np.linalg.norm(steps[classes[1:] != classes[0]], float(norm), 1).min()


@pytest.mark.parametrize("norm", DUAL)
def test_complete_chains_meet_brute_force_and_the_others_stay_below(norm):
    truths = [nearest_on_a_grid(point, norm) for point in POINTS]
    for chain in ("default", "input-split", "neuron-split", "milp", "interval", "slopes", "lp"):
        findings = polypath.radius(SMALL, POINTS, norm=norm, chain=chain, precision=0.01)
        for found, truth in zip(findings, truths, strict=True):
            assert found.certified < truth and found.certified < found.attacked
            if chain in ("default", "input-split", "neuron-split", "milp"):
                assert found.attacked - found.certified < 0.0201, chain
    for found, truth in zip(polypath.lipschitz(SMALL, POINTS, norm=norm), truths, strict=True):
        assert 0 < found.certified < truth


@pytest.mark.parametrize("norm", DUAL)
@pytest.mark.parametrize("chain", ["input-split", "neuron-split", "milp", "lp", "hidden-split"])
def test_no_stage_certifies_a_counterexample_that_no_attack_finds(norm, chain):
    """The rival wins only on a spike of width 0.002 around (0.3, 0), and it is flat elsewhere."""
    spike = [([[1, -1, 0, 0], [0, 0, 1, -1]], [-0.3, 0.3, 0, 0]), (-np.ones((4, 1)), [0.002])]
    network = dense([*spike, ([[0, 1000]], [1, 0])])
    (found,) = polypath.radius(network, np.zeros(2), norm=norm, chain=chain, precision=0.01)
    assert found.certified < 0.299


def test_clipping_normalisation_argmin_and_softmax():
    network = dense([([[1, -1]], [0, 0])], last="Softmax")  # the sign of x
    assert polypath.radius(network, [0.5])[0].certified == 0.499
    assert polypath.radius(network, [0.5], clip=(0.25, 1))[0].attacked is None
    assert polypath.radius(network, [0.5], mean=0.3, std=7)[0].certified == 0.199
    found = polypath.radius(network, [[0.5], [0.5]], argmin=True, labels=[1, 0])
    assert [(f.certified, f.misclassified) for f in found] == [(0.499, False), (0, True)]


def test_certified_accuracy_and_its_instances_agree(files):
    inputs, folder = np.random.default_rng(0).random((12, 2)) * 4 - 2, files.folder / "set"
    labels = outputs_of(SMALL, (inputs - 0.1) / 0.5).argmax(1)
    labels[0] = (labels[0] + 1) % 3
    found = polypath.certify(SMALL, inputs, 0.3, labels=labels, mean=0.1, std=0.5, export=folder)
    verdicts = [finding.verdict for finding in found]
    assert set(verdicts) == {"misclassified", "certified", "attacked"}
    for k, verdict in enumerate(verdicts):
        result = polypath.verify(folder / f"model0_input{k}.vnnlib", folder / "model0.onnx")
        assert result.verdict == ("unsat" if verdict == "certified" else "sat")
    certified, attacked = polypath.accuracy(found, [0.3])
    assert certified == attacked == verdicts.count("certified") / 12
    with pytest.raises(polypath.InputError, match="not empty"):
        polypath.certify(SMALL, inputs, 0.3, export=folder)


@pytest.mark.parametrize("chain", ["interval", "multipath,slopes", "lp", "default"])
def test_output_bounds_hold_and_a_complete_chain_makes_them_tight(chain):
    axis = np.linspace(-0.5, 0.5, 41)
    values = outputs_of(SMALL, POINTS[0] + np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2))
    query = polypath.Property(2, 3)
    query.assume(query.x >= POINTS[0] - 0.5, query.x <= POINTS[0] + 0.5).prove(query.y[0] < 0)
    (near,) = polypath.input_bounds(SMALL, POINTS[0], 0.5, chain=chain)
    for found in (near, polypath.query_bounds(query, SMALL, chain=chain)):
        gaps = np.append(values.min(0) - found.lower, found.upper - values.max(0))
        assert gaps.min() > -1e-6 and gaps.max() < (0.01 if chain == "default" else 5)


def test_bounds_cover_every_box_of_a_query():
    query = polypath.Property(4, 3)
    query.assume((query.x >= 0) & (query.x <= 1) | (query.x >= 2) & (query.x <= 3))
    found = polypath.query_bounds(query, LINEAR)
    assert found.lower == pytest.approx([1, -1, -1]) and found.upper == pytest.approx(
        [6.25, 5.5, 1.75]
    )


@pytest.mark.parametrize("norm", DUAL)
def test_samples_fill_the_ball_evenly(norm):
    points = sample_ball(4000, 3, norm, np.random.default_rng(0))
    assert stats.kstest(np.linalg.norm(points, float(norm), 1) ** 3, "uniform").pvalue > 0.01
    assert abs(points.mean(0)).max() < 0.03


def test_the_weibull_fit_finds_a_known_end_point():
    maxima = stats.weibull_max(3, 10, 2).rvs((1, 2000), np.random.default_rng(0))
    found = weibull.fit(maxima[0], weibull.survey(maxima)[:, 0])
    assert found.end == pytest.approx(10, abs=0.1) and found.p_value > 0.05
    clumps = np.repeat([[1.0, 2.0]], 100, 1)
    assert weibull.fit(clumps[0], weibull.survey(clumps)[:, 0]).end == 2


def test_the_second_order_score_is_exact_on_a_parabola():
    """The lead is 1 - 2 x^2 - y^2, so from the origin the rival is sqrt(1/2) away."""
    nodes = [node("Mul", "X,X", "s"), node("Gemm", "s,W,B")]
    network = model(nodes, [1, 2], {"W": [[0.0, 2], [0, 1]], "B": [1.0, 0]})
    (found,) = polypath.clever(network, np.zeros(2), norm=2, order=2, batches=5, samples=8)
    assert found.estimate == pytest.approx(0.5**0.5, 1e-3)
    with pytest.raises(polypath.InputError, match="smooth"):
        polypath.clever(SMALL, POINTS, norm=2, order=2)


def test_an_estimate_beyond_a_counterexample_is_flagged():
    """Only a thin sliver is steep, and the samples miss it."""
    network = dense([([[1, 1, 1]], [9, -0.2, -0.20001]), ([[0, 0.1], [0, 5e5], [0, -5e5]], [2, 0])])
    (found,) = polypath.clever(network, [0.0], radius=1, batches=5, samples=8)
    assert found.exceeds_counterexample and found.attacked < 0.21 < found.estimate


def test_a_transformation_moves_the_margin_and_the_counterexample():
    network = dense([([[1, 0]], [0, 0.3])])
    (found,) = polypath.clever(network, [0.6], clip=(0, 1), radius=1, transform="bits=1")
    assert found.estimate == pytest.approx(0.7) and found.counterexample < 0.5
    (same,) = polypath.clever(network, [0.6], clip=(0, 1), radius=1, transform=np.rint)
    assert same.estimate == found.estimate


def test_jpeg_acts_on_the_picture_and_keeps_the_layout():
    places = np.arange(192).reshape(3, 8, 8).transpose(1, 2, 0)  # channels first
    colour = np.repeat([1.0, 5.0, 9.0], 64)
    noisy = colour + np.random.default_rng(0).uniform(-0.3, 0.3, (2, 192))
    smooth = read_transform("jpeg=10", (0, 10))(noisy, Picture(places, 0, 10))
    assert smooth.reshape(2, 3, 64).std(2).max() < 0.05
    assert smooth == pytest.approx(np.tile(colour, (2, 1)), abs=0.4)


def test_a_torch_module_serves_as_a_model():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(1, 2, 3), torch.nn.ReLU(), torch.nn.Dropout(), torch.nn.Flatten()]
    module, images = torch.nn.Sequential(*layers, torch.nn.Linear(8, 3)), torch.rand(2, 4, 4)
    found = polypath.radius(module, images, clip=(0, 1), shape=(1, 4, 4), chain="fast")
    assert module.training
    assert [f.predicted for f in found] == module.eval()(images[:, None]).argmax(1).tolist()
    query = polypath.Property((1, 4, 4), 3)
    query.assume(query.x >= 0, query.x <= 1).prove(query.y <= 100)
    assert polypath.verify(query, module).verdict == "unsat"


def test_the_property_builder():
    def verdict(claim):
        query = polypath.Property(4, 3)
        query.assume(query.x >= 0, np.ones(4) >= query.x, query.x.sum() <= 1)
        return polypath.verify(query.prove(claim(query.x, query.y)), LINEAR).verdict

    assert verdict(lambda x, y: y[0] <= 2.01) == "unsat"
    assert verdict(lambda x, y: y[0] <= 1.99) == "sat"
    assert verdict(lambda x, y: (y[1:] < y[0]) | (x[2] > 0.4)) == "unsat"
    assert verdict(lambda x, y: (y[1:] < y[0]) | (x[2] > 0.6)) == "sat"
    assert verdict(lambda x, y: 1 - 2 * y[0] + (x * WEIGHTS[:, 0]).sum() < -0.9) == "unsat"
    with pytest.raises(TypeError):
        verdict(lambda x, y: 0 <= y[0] <= 1)


def test_the_commands_print_tables_json_and_a_report_in_which_names_stay_text(files):
    network = files.write(LINEAR, "<script>$x$.onnx")
    inputs = files.write("a,b,c,d,label\n0.5,0.25,0.125,0.75,0\n0.5,0.25,0.125,0.75,1\n", "x.csv")
    page, saved = files.folder / "r.html", files.folder / "found"
    extra = ("--json", "--report", page, "--counterexamples", saved)
    done = run("radius", network, files.write(LINEAR), "--inputs", inputs, *extra)
    rows = list(map(json.loads, done.stdout.splitlines()))
    assert [(row["certified"], row["misclassified"]) for row in rows] == [
        (0.302, False),
        (0, True),
    ] * 2
    assert outputs_of(LINEAR, np.load(rows[0]["counterexample"]))[0].argmax() == 1
    text = page.read_text("utf-8")
    assert (
        "<script" not in text
        and "&lt;script&gt;" in text
        and "http" not in text.replace("http-equiv", "")
    )
    for arguments, expected in {
        ("radius", "--epsilon", 0.1): "50.0%",
        (
            "clever",
            "--radius",
            1,
            "--report",
            page,
        ): r"not a certificate.*0\.3026.*misclassified as 0",
        ("lipschitz", "--epsilon", 1): r"4\.751 +0\.3026",
        ("bounds", "--epsilon", 0, "--chain", "interval", "--chain", "lp"): r"lp lower.*1\.81249",
    }.items():
        done = run(arguments[0], network, "--inputs", inputs, *arguments[1:])
        assert re.search(expected, done.stdout, re.DOTALL), done.stdout + done.stderr


def test_without_labels_nothing_is_called_accuracy(files):
    network, page = files.write(LINEAR), files.folder / "r.html"
    arguments = ("radius", network, "--inputs", files.write("0.5,0.25,0.125,0.75\n", "x.csv"))
    done = run(*arguments, "--epsilon", 0.1, "--report", page)
    for text in (done.stdout, page.read_text("utf-8")):
        assert "own predictions" in text and "accuracy" not in text.lower()
    (found,) = polypath.certify(LINEAR, X, 0.1)
    assert found.as_json()["is_labelled"] is False


def test_the_options_that_settle_a_data_set_reach_it_from_the_command_line(files):
    inputs = files.write("0,1,2,3\n8,4,2,12\n", "x.csv")
    options = ("--header", "--white", 16, "--clip", 0, 1, "--shape", "2,2", "--labels", 0)
    done = run(
        "bounds", files.write(LINEAR), "--inputs", inputs, "--epsilon", 0, *options, "--json"
    )
    assert json.loads(done.stdout)["lower"] == pytest.approx(X @ WEIGHTS + [1, 0, 0], abs=1e-6)
