"""A PyTorch module is verified as the function that it computes, or refused."""

import numpy as np
import pytest

import polypath
from polypath import InputError
from polypath_specs import parse_query
from support import query, query2

torch = pytest.importorskip("torch")
nn = torch.nn

POINTS = np.random.default_rng(0).random((2, 3, 4))


class Around(nn.Module):
    """`function` of a dense layer and the input."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.function = nn.Linear(12, 3), function

    def forward(self, x):
        return self.function(self.layer, x)


def plain():
    return Around(lambda layer, x: layer(x.flatten(1)))


def pruned():
    from torch.nn.utils import prune

    prune.l1_unstructured((module := plain()).layer, "weight", 0.5)
    return module


def normalised(method):
    method((module := plain()).layer)
    return module


def hooked():
    (module := plain()).register_forward_pre_hook(lambda _, inputs: (inputs[0] * 2,))
    module.layer.register_forward_hook(lambda _, inputs, output: output + 1)
    return module


def transformer():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(12, 3))


MODULES = {
    "transposed": lambda: Around(lambda layer, x: layer(x.transpose(1, 2).flatten(1))),
    "in place": lambda: Around(lambda layer, x: layer(x.mul_(2).flatten(1))),
    "branch on a shape": lambda: Around(lambda f, x: f(x.flatten(1) if x.shape[1] == 3 else x)),
    "branch on a weight": lambda: Around(lambda f, x: f(x.flatten(1)) * f.bias[0].item()),
    "pruned": pruned,
    "weight norm": lambda: normalised(nn.utils.weight_norm),
    "parametrised": lambda: normalised(nn.utils.parametrizations.weight_norm),
    "spectral norm": lambda: normalised(nn.utils.spectral_norm),
    "hooked": hooked,
    "training": lambda: nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), plain()),
    "double": lambda: plain().double(),
    "transformer": transformer,
    "frozen transformer": lambda: transformer().requires_grad_(False),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", MODULES)
def test_bounds_are_of_the_module_itself_which_is_left_as_it_was(name):
    module = MODULES[name]()
    before = {key: value.clone() for key, value in module.state_dict().items()}
    with torch.no_grad():
        findings = polypath.input_bounds(module, POINTS, 0, chain="interval", cores=1)
    assert all(part.training for part in module.modules())
    assert all(torch.equal(value, before[key]) for key, value in module.state_dict().items())
    x = torch.tensor(POINTS, dtype=next(module.parameters()).dtype)
    for found, expected in zip(findings, module.eval()(x).detach().numpy(), strict=True):
        assert found.lower == pytest.approx(expected, abs=1e-4)
        assert found.upper == pytest.approx(expected, abs=1e-4)


def counting():
    calls = iter(range(100))
    return lambda layer, x: layer(x.flatten(1)) + next(calls)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        # No sample takes these branches.
        (lambda f, x: f(x.flatten(1)) * (-1 if x.sum() > 99 else 1), "depend on the input's"),
        (lambda f, x: f(x.flatten(1)) * (1 + len(x[x > 99])), "depend on the input's"),
        (lambda f, x: f(x.flatten(1)) * max(x.max().item(), 99), "depend on the input's"),
        (lambda f, x: f(torch.from_numpy(x.numpy().copy()).flatten(1)), "depend on the input's"),
        (lambda f, x: f(x.flatten(1)) + 1e-5 * x.data.sum(), "depend on the input's"),
        (lambda f, x: f(x.flatten(1)) + 1e-5 * torch.tensor([x.sum()]), "depend on the input's"),
        (counting(), "another function: it gives"),
        (lambda f, x: f(nn.functional.dropout(x).flatten(1)), "another function"),
        (lambda f, x: f(x), r"fails on inputs of shape \[1, 3, 4\].*shape="),
        (lambda f, x: {}["oops"], "fails on inputs of shape.*oops"),
        (lambda f, x: torch.fft.fft(f(x.flatten(1))).real, "cannot be exported"),
    ],
)
def test_a_module_that_cannot_be_exported_as_it_is_gets_one_line(function, message):
    with pytest.raises(InputError, match=message):
        polypath.input_bounds(Around(function), POINTS, 0, cores=1)


def test_a_query_gives_the_shape():
    module = MODULES["transposed"]()
    y = module(torch.tensor(POINTS[:1], dtype=torch.float32))[0, 0].item()
    near = polypath.Property((3, 4), 3)
    near.assume(near.x >= POINTS[0] - 1e-4, near.x <= POINTS[0] + 1e-4)
    near.prove(near.y[0] > y - 0.01, near.y[0] < y + 0.01)
    assert polypath.verify(near, module).verdict == "unsat"
    with pytest.raises(InputError, match=r"shape \[1, 12\].*Property\(inputs=SHAPE\)"):
        polypath.verify(parse_query(str(near), "flat"), module)


class Unfaithful(torch.autograd.Function):
    """Its export lacks the cap."""

    @staticmethod
    def forward(_, x):
        return x.clamp(max=50)

    @staticmethod
    def symbolic(graph, x):
        return graph.op("Identity", x)


@pytest.mark.parametrize("version", [1, 2])
def test_the_export_is_compared_within_the_querys_region(files, version):
    module = Around(lambda _, x: Unfaithful.apply(x))
    text = query([(100, 101)], "(<= Y_0 60)")
    if version == 2:
        ports = "(declare-network f (declare-input X float32 [1]) (declare-output Y float32 [1]))"
        text = query2(ports, "(>= X[0] 100.0)", "(<= X[0] 101.0)", "(<= Y[0] 60.0)")
    with pytest.raises(InputError, match="where the module gives 50"):
        polypath.verify(files.write(text), module)
