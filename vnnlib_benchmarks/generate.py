"""Write the bundled suite: python vnnlib_benchmarks/generate.py [FOLDER] [--seed N]

Two small networks are trained, and each threshold is put just to one side of the true optimum.
SciPy's MILP solver finds that optimum, so the expected verdicts owe nothing to polypath.
"""

import argparse
import csv
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image
from scipy.optimize import Bounds, LinearConstraint, milp

Layers = list[tuple[np.ndarray, np.ndarray]]  # weights (inputs, outputs) and biases
Case = tuple[str, np.ndarray, np.ndarray, str, str]  # name, box, condition on outputs, verdict


def run(layers: Layers, x: np.ndarray) -> list[np.ndarray]:
    values = [x]
    for weight, bias in layers[:-1]:
        values.append(np.maximum(values[-1] @ weight + bias, 0))
    return [*values, values[-1] @ layers[-1][0] + layers[-1][1]]


def train(random: np.random.Generator, x: np.ndarray, y: np.ndarray, hidden: list[int]) -> Layers:
    """Least squares, by gradient descent with momentum."""
    sizes = itertools.pairwise([x.shape[1], *hidden, y.shape[1]])
    layers = [(random.normal(size=(m, n)) * np.sqrt(2 / m), np.zeros(n)) for m, n in sizes]
    speeds = [[np.zeros_like(part) for part in layer] for layer in layers]
    for _ in range(4000):
        batch = random.integers(len(x), size=64)
        values = run(layers, x[batch])
        error = (values.pop() - y[batch]) / len(batch)
        for layer, speed, value in reversed(list(zip(layers, speeds, values, strict=True))):
            gradients = (value.T @ error, error.sum(0))
            error = error @ layer[0].T * (value > 0)
            for part, velocity, gradient in zip(layer, speed, gradients, strict=True):
                velocity[...] = 0.9 * velocity - 0.01 * gradient
                part += velocity
    return [
        (w.astype(np.float32).astype(float), b.astype(np.float32).astype(float)) for w, b in layers
    ]


def maximum(layers: Layers, lower: np.ndarray, upper: np.ndarray, row: np.ndarray) -> float:
    """The largest value of row @ output over the box. Each layer adds h and binaries."""
    blocks, least, most = [], [], []
    ends, integral = [(lower, upper)], [np.zeros(len(lower))]
    start = 0
    for weight, bias in layers[:-1]:
        centre, radius = (lower + upper) / 2 @ weight + bias, (upper - lower) / 2 @ np.abs(weight)
        below, above = np.minimum(centre - radius, 0), np.maximum(centre + radius, 0)
        size, total = len(bias), sum(map(len, integral))
        z = np.zeros((size, total))
        z[:, start : start + len(weight)] = weight.T
        eye = np.eye(size)
        blocks.append(
            np.block(
                [[-z, eye, 0 * eye], [-z, eye, np.diag(-below)], [0 * z, eye, np.diag(-above)]]
            )
        )
        least += [bias, np.full(2 * size, -np.inf)]
        most += [np.full(size, np.inf), bias - below, np.zeros(size)]
        lower, upper, start = np.maximum(centre - radius, 0), above, total
        ends += [(lower, upper), (np.zeros(size), np.ones(size))]
        integral += [np.zeros(size), np.ones(size)]
    total = sum(map(len, integral))
    matrix = np.vstack([np.pad(block, ((0, 0), (0, total - block.shape[1]))) for block in blocks])
    cost = np.zeros(total)
    cost[start : start + len(lower)] = -layers[-1][0] @ row
    result = milp(
        cost,
        constraints=LinearConstraint(matrix, np.concatenate(least), np.concatenate(most)),
        integrality=np.concatenate(integral),
        bounds=Bounds(*map(np.concatenate, zip(*ends, strict=True))),
    )
    return -result.fun + layers[-1][1] @ row


def pendulum(random: np.random.Generator) -> tuple[Layers, Iterator[Case]]:
    """A controller: angle, speed, mass and length to torque. Does the torque reach a limit?"""
    x = random.uniform(-1, 1, (4000, 4))
    torque = -np.sin(2 * x[:, :1]) * (1 + x[:, 2:3] / 3) * (1 + x[:, 3:] / 3) - x[:, 1:2] / 2
    layers = train(random, x, torque, [16, 16, 16])

    def cases() -> Iterator[Case]:
        for name, radius in (("near", 0.1), ("wide", 0.5), ("all", 1.0)):
            box = (np.full(4, -radius), np.full(4, radius))
            peak = maximum(layers, *box, np.ones(1))
            for verdict, shift in (("unsat", 0.002), ("sat", -0.002)):
                yield f"{name}_{verdict}", *box, f"(>= Y_0 {peak + shift:.4f})", verdict

    return layers, cases()


def bar_images(random: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """8 x 8 images of a row, a column or a diagonal, flat, and their labels."""
    labels = random.integers(3, size=count)
    i, j = np.indices((8, 8)).reshape(2, 1, -1)
    place = random.integers(1, 7, (len(labels), 1))
    shapes = np.choose(labels[:, None], [i == place, j == place, i - j == place - 3])
    return np.clip(0.8 * shapes + random.uniform(0, 0.2, shapes.shape), 0, 1).round(3), labels


def bars(random: np.random.Generator) -> tuple[Layers, Iterator[Case]]:
    """A classifier of those. Can a rival class win?"""
    x, labels = bar_images(random, 4000)
    layers = train(random, x, np.eye(3)[labels], [20, 12])

    def cases() -> Iterator[Case]:
        for number, radius in itertools.product(range(2), (0.02, 0.07, 0.1)):
            box = tuple(np.clip(x[number] + step, 0, 1).round(3) for step in (-radius, radius))
            label, unit = labels[number], np.eye(3)
            rivals = [k for k in range(3) if k != label]
            lead = max(maximum(layers, box[0], box[1], unit[k] - unit[label]) for k in rivals)
            if abs(lead) > 1e-3:
                condition = " ".join(f"(and (>= Y_{k} Y_{label}))" for k in rivals)
                verdict = "sat" if lead > 0 else "unsat"
                yield f"image{number}_eps{radius}", box[0], box[1], f"(or {condition})", verdict

    return layers, cases()


def to_onnx(layers: Layers) -> onnx.ModelProto:
    nodes, weights, value = [], [], "X"
    for k, layer in enumerate(layers):
        names = [f"W{k}", f"B{k}"]
        weights += [
            numpy_helper.from_array(a.astype(np.float32), n)
            for a, n in zip(layer, names, strict=True)
        ]
        last = k == len(layers) - 1
        nodes.append(helper.make_node("Gemm", [value, *names], ["Y" if last else f"Z{k}"]))
        if not last:
            value = f"H{k}"
            nodes.append(helper.make_node("Relu", [f"Z{k}"], [value]))
    sizes = {"X": len(layers[0][0]), "Y": len(layers[-1][1])}
    x, y = (
        helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [1, s]) for n, s in sizes.items()
    )
    graph = helper.make_graph(nodes, "network", [x], [y], weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def to_vnnlib(lower: np.ndarray, upper: np.ndarray, outputs: int, condition: str) -> str:
    lines = [f"(declare-const X_{i} Real)" for i in range(len(lower))]
    lines += [f"(declare-const Y_{j} Real)" for j in range(outputs)]
    for i, (least, most) in enumerate(zip(lower, upper, strict=True)):
        lines += [f"(assert (>= X_{i} {least}))", f"(assert (<= X_{i} {most}))"]
    return "\n".join([*lines, f"(assert {condition})", ""])


def generate(folder: Path, seed: int) -> None:
    for part in ("onnx", "vnnlib"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    rows = []
    for number, family in enumerate((pendulum, bars)):
        layers, cases = family(np.random.default_rng([seed, number]))
        model = f"onnx/{family.__name__}.onnx"
        onnx.save(to_onnx(layers), folder / model)
        for name, lower, upper, condition, verdict in cases:
            query = f"vnnlib/{family.__name__}_{name}.vnnlib"
            (folder / query).write_text(to_vnnlib(lower, upper, len(layers[-1][1]), condition))
            rows.append((model, query, verdict))
    tables = {
        "instances.csv": [(model, query, "30") for model, query, _ in rows],
        "expected.csv": [("onnx", "vnnlib", "verdict"), *rows],
    }
    for name, table in tables.items():
        with (folder / name).open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(table)
    write_images(folder, seed)


def write_images(folder: Path, seed: int) -> None:
    """For the docs' examples: a data set, and a picture to hide a watermark's owner in."""
    x, labels = bar_images(np.random.default_rng([seed, 2]), 120)
    header = ",".join(["label", *(f"pixel{k}" for k in range(64))])
    np.savetxt(folder / "bars.csv", np.c_[labels, x], "%g", ",", header=header, comments="")
    rings = np.cos(np.hypot(*np.indices((48, 48)) - 23.5) / 2)
    Image.fromarray((127 + 100 * rings).astype(np.uint8)).save(folder / "carrier.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).with_name("suite"))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    generate(arguments.folder, arguments.seed)
