"""The default chain against every single preset and stage, on generated problems of many shapes.

python vnnlib_benchmarks/shapes.py [--shapes held-out|development] [--seed N] [--seconds 10]

The scheduler was developed on the first set of shapes alone. Each threshold lies between what an
attack reaches and what one pass of bounds proves, or just within the attack's reach.
"""

import argparse
import itertools
import math
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

import polypath

RIVALS = """fast incomplete solver line interval symbolic fastlin deeppoly multipath slopes attack
lp milp exact input-split neuron-split hidden-split"""


class Wired(nn.Module):
    """Some layers, and a function of the input and of those that connects them."""

    def __init__(self, wiring: Callable[..., Any], *layers: nn.Module) -> None:
        super().__init__()
        self.wiring, self.layers = wiring, nn.ModuleList(layers)

    def forward(self, x: Any) -> Any:
        return self.wiring(x, *self.layers)


def dense(*sizes: int, activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Module:
    layers = [
        part for a, b in itertools.pairwise(sizes) for part in (nn.Linear(a, b), activation())
    ]
    return nn.Sequential(*layers[:-1])


def repeated(step: Callable[..., Any], count: int) -> Callable[..., Any]:
    def wiring(x: Any, *layers: nn.Module) -> Any:
        for _ in range(count):
            x = step(x, *layers[:-1])
        return layers[-1](x)

    return wiring


def residual(x: Any, first: nn.Module, *blocks: nn.Module) -> Any:
    x = first(x)
    for block in blocks[:-1]:
        x = x + block(x) / 2
    return blocks[-1](x)


def recurrent(x: Any, cell: nn.Module, head: nn.Module) -> Any:
    state = torch.zeros(1, 8)
    for token in x.unbind(1):
        state = torch.tanh(cell(torch.cat([token, state], 1)) / 2)
    return head(state)


def attention(x: Any, queries: Any, keys: Any, values: Any, head: Any) -> Any:
    weights = torch.softmax(queries(x) @ keys(x).transpose(1, 2) / 4, -1)
    return head((weights @ values(x)).flatten(1))


def image(*layers: nn.Module, features: int) -> nn.Module:
    return nn.Sequential(*layers, nn.Flatten(), dense(features, 24, 1))


Shape = tuple[tuple[int, ...], float, Callable[[], nn.Module]]  # the input, its radius, the network
R = nn.ReLU

SHAPES: dict[str, dict[str, Shape]] = {
    "development": {
        "loop": (
            (3,),
            0.3,
            lambda: Wired(repeated(lambda x, f: x + f(x) / 20, 12), dense(3, 12, 3), dense(3, 1)),
        ),
        "deep": ((30,), 0.06, lambda: dense(30, *[24] * 6, 1)),
        "shallow": ((100,), 0.2, lambda: dense(100, 60, 1)),
        "tanh": ((7,), 0.5, lambda: dense(7, 30, 30, 1, activation=nn.Tanh)),
        "convolution": ((1, 12, 12), 0.05, lambda: image(nn.Conv2d(1, 4, 3, 2), R(), features=100)),
        "few that matter": (
            (60,),
            1.0,
            lambda: Wired(
                lambda x, f, g: f(x[:, :4]) + g(x) / 50, dense(4, 64, 64, 64, 1), dense(60, 1)
            ),
        ),
        "twelve inputs": ((12,), 1.0, lambda: dense(12, 20, 20, 1)),
        "eighteen inputs": ((18,), 0.15, lambda: dense(18, 64, 64, 64, 1)),
        "residual": (
            (40,),
            0.08,
            lambda: Wired(
                residual, dense(40, 16), *(dense(16, 24, 16) for _ in range(4)), dense(16, 1)
            ),
        ),
        "four inputs": ((4,), 1.0, lambda: dense(4, *[100] * 4, 1)),
    },
    "held-out": {
        "gated": (
            (5,),
            0.6,
            lambda: Wired(
                lambda x, f, g, h: h(f(x) * g(x).sigmoid()),
                dense(5, 20),
                dense(5, 20),
                dense(20, 16, 1),
            ),
        ),
        "pooling": (
            (1, 10, 10),
            0.04,
            lambda: image(nn.Conv2d(1, 3, 3), R(), nn.MaxPool2d(2), features=48),
        ),
        "recurrent": ((4, 2), 0.5, lambda: Wired(recurrent, dense(10, 8), dense(8, 1))),
        "attention": (
            (3, 4),
            0.1,
            lambda: Wired(attention, *(dense(4, 4) for _ in range(3)), dense(12, 12, 1)),
        ),
        "sines": (
            (3,),
            1.0,
            lambda: Wired(
                lambda x, f, g, h: h(g((2 * f(x)).sin()).sin()),
                dense(3, 32),
                dense(32, 32),
                dense(32, 1),
            ),
        ),
        "bottleneck": ((50,), 0.15, lambda: nn.Sequential(dense(50, 3), dense(3, 48, 48, 1))),
        "signal": (
            (2, 40),
            0.05,
            lambda: image(
                nn.Conv1d(2, 4, 5, 2), nn.LeakyReLU(0.1), nn.Conv1d(4, 4, 4, 2), R(), features=32
            ),
        ),
        "ensemble": (
            (9,),
            0.5,
            lambda: Wired(
                lambda x, f, g, h: torch.max(f(x), g(x)) - h(x),
                *(dense(9, 16, 12, 1) for _ in range(3)),
            ),
        ),
        "tower": ((22,), 0.1, lambda: dense(22, *[14] * 12, 1)),
        "smooth": ((26,), 0.1, lambda: dense(26, 20, 12, 1, activation=nn.SiLU)),
    },
}


class Instance(NamedTuple):
    name: str
    query: Path
    model: Path


def _attacked(network: nn.Module, lower: Any, upper: Any) -> float:
    """The least output that gradient descent finds from many points."""
    points = (lower + (upper - lower) * torch.rand(200, *lower.shape)).requires_grad_()
    least = math.inf
    for rate in np.geomspace(0.5, 0.003, 120):
        outputs = torch.vmap(network)(points)
        least = min(least, outputs.min().item())
        (gradient,) = torch.autograd.grad(outputs.sum(), points)
        points.data = torch.clamp(
            points.data - rate * (upper - lower) * gradient.sign(), lower, upper
        )
    return least


def instances(shapes: str, seed: int, folder: Path) -> Iterator[Instance]:
    """Two for each shape."""
    for number, (name, (shape, radius, build)) in enumerate(SHAPES[shapes].items()):
        for copy, place in enumerate((0.15, -0.002 if number % 3 == 0 else 0.03)):
            torch.manual_seed(1000 * seed + 10 * number + copy)
            network, centre = build().eval(), torch.randn(1, *shape) / 2
            for weights in network.parameters():
                if weights.ndim > 1:
                    nn.init.kaiming_normal_(weights)
            model, query = (folder / f"{name} {copy}.{kind}" for kind in ("onnx", "vnnlib"))
            with warnings.catch_warnings(action="ignore"):
                torch.onnx.export(network, (centre,), model, dynamo=False)
            lower, upper = centre - radius, centre + radius
            spec = polypath.Property(shape, 1)
            spec.assume(spec.x >= lower.numpy(), spec.x <= upper.numpy())
            bounds = polypath.query_bounds(spec, model, chain="deeppoly").lower
            assert bounds is not None
            reached = _attacked(network, lower, upper)
            gap = min(reached - bounds[0], 3 * (network(centre).item() - reached))
            query.write_text(str(spec.forbid(spec.y[0] <= reached - place * gap)), "utf-8")
            yield Instance(f"{name} {copy}", query, model)


def seconds_of(instance: Instance, chain: str, limit: float) -> float:
    """Infinite if it decides nothing."""
    result = polypath.verify(instance.query, instance.model, chain=chain, timeout=limit)
    return result.seconds if result.verdict in ("sat", "unsat") else math.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", choices=list(SHAPES), default="held-out")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=10, help="for each rival")
    given, within = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for instance in list(instances(given.shapes, given.seed, Path(folder))):
            default = seconds_of(instance, "default", 3 * given.seconds + 1)
            best, winner = math.inf, "none"
            for rival in RIVALS.split():
                # One that takes longer than the default cannot put it in the wrong.
                seconds = seconds_of(instance, rival, min(given.seconds, default, best))
                best, winner = min(
                    (best, winner), (seconds, rival if seconds < math.inf else winner)
                )
            within.append(default <= 3 * best + 1)
            outcome = "ok" if within[-1] else "TOO SLOW"
            print(
                f"{instance.name:<20}{default:7.2f} s{best:7.2f} s  {winner:<14}{outcome}",
                flush=True,
            )
    print(f"{sum(within)} of {len(within)} within three times the best, plus a second")


if __name__ == "__main__":
    main()
