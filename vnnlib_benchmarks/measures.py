"""The robustness measures on MNIST, each against an independent check.

python vnnlib_benchmarks/measures.py DATA norms|clever|context [IMAGES]

`clever` needs the packages adversarial-robustness-toolbox and torch.
"""

import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import polypath
from polypath.model.files import read_model
from polypath.model.schema import to_array
from radii import read_mnist

NORMS = {"inf": 0.1, "2": 3.0, "1": 30.0}  # with the radius in which CLEVER samples


def norms(model: Path, images: np.ndarray, labels: np.ndarray) -> None:
    """No certified radius may reach a counterexample."""
    print("norm  inputs  above attack  mean certified  mean attacked  mean Fast-Lip")
    for norm in NORMS:
        options: Any = {"labels": labels, "clip": (0, 1), "white": 255, "norm": norm}
        found: Any = polypath.radius(model, images, timeout=1, **options)
        fast: Any = polypath.lipschitz(model, images, chain="deeppoly", **options)
        rows = np.array(
            [(f.certified, f.attacked, g.certified) for f, g in zip(found, fast, strict=True)]
        )
        above = int((rows[:, ::2] > rows[:, 1:2]).any(1).sum())
        print(f"{norm:<6}{len(rows):6}{above:14}" + "".join(f"{m:15.4f}" for m in rows.mean(0)))


def _toolbox(model: Path) -> Any:
    import torch
    from art.estimators.classification import PyTorchClassifier

    arrays = [
        torch.tensor(to_array(tensor)) for tensor in read_model(model).proto.graph.initializer
    ]
    layers: list[torch.nn.Module] = []
    for weights, bias in zip(arrays[::2], arrays[1::2], strict=True):
        layer = torch.nn.Linear(*weights.shape)
        layer.load_state_dict({"weight": weights.T, "bias": bias})
        layers += [layer, torch.nn.ReLU()]
    network, loss = torch.nn.Sequential(*layers[:-1]), torch.nn.CrossEntropyLoss()
    return PyTorchClassifier(network, loss, (784,), 10, clip_values=(0, 1))


def clever(model: Path, images: np.ndarray, labels: np.ndarray) -> None:
    """Both take 50 batches of 64 points, which is also the size of the toolbox's pool.

    The toolbox's fit has no penalty, and can run off to a score near 0. Those are counted.
    """
    from art.metrics import clever_u

    toolbox, inputs = _toolbox(model), images.reshape(-1, 784).astype(np.float32) / 255
    print("norm  medians: ours, its, ratio  of ratios  ran off  ratio without  seconds: ours, its")
    for norm, radius in NORMS.items():
        np.random.seed(0)
        start = time.perf_counter()
        found = polypath.clever(model, inputs, norm=norm, clip=(0, 1))
        ours, middle = np.array([finding.estimate for finding in found]), time.perf_counter()
        theirs = np.array(
            [clever_u(toolbox, x, 50, 64, radius, float(norm), 1, 50, False) for x in inputs]
        )
        seconds = f"{middle - start:14.1f}{time.perf_counter() - middle:7.1f}"
        a, b, kept = np.median(ours), np.median(theirs), theirs > 1e-4 * radius
        ratios = f"{np.median(ours / theirs):11.2f}{(~kept).sum():9}"
        ratios += f"{np.median(ours[kept]) / np.median(theirs[kept]):15.2f}"
        print(f"{norm:<6}{a:10.4f}{b:8.4f}{a / b:7.2f}{ratios}{seconds}")


def context(model: Path, images: np.ndarray, labels: np.ndarray) -> None:
    """A sweep in steps of 0.0005 may find no failure that is proved away, and must reach ours."""
    session = onnxruntime.InferenceSession(read_model(model).proto.SerializeToString())
    print("perturbation  inputs  contradicted  gap over 0.002  beyond bisection  median seconds")
    for name in ("haze", "contrast", "blur"):
        found: Any = polypath.context(model, images, name, labels=labels, clip=(0, 1), white=255)
        apply, wrong = polypath.Registry().make("perturbations", name).apply, 0
        found = [finding for finding in found if not finding.misclassified]
        for f in found:
            failing = [] if f.failing is None else [f.failing]
            for epsilon in [*np.arange(0, f.proved + 1e-9, 0.0005), *failing]:
                x = apply(f.original.reshape(28, 28, 1).astype(float), epsilon).astype(np.float32)
                keeps = session.run(None, {"X": x.reshape(1, -1)})[0].argmax() == f.label
                wrong += keeps != (epsilon <= f.proved + 1e-9 and epsilon not in failing)
        gaps = sum((f.failing or 1) - f.proved > 0.00201 for f in found)
        missed = sum((f.failing or 1) < (f.bisected or 1) - 0.002 for f in found)
        seconds = statistics.median(f.seconds for f in found)
        print(f"{name:<14}{len(found):6}{wrong:14}{gaps:16}{missed:18}{seconds:16.2f}")


if __name__ == "__main__":
    data, count = Path(sys.argv[1]), int([*sys.argv, "100"][3])
    check = {"norms": norms, "clever": clever, "context": context}[sys.argv[2]]
    check(data / "multipath/mnist_16x50.nnet.gz", *(part[:count] for part in read_mnist(data)))
