"""Time every command and Python function: python vnnlib_benchmarks/timing.py [--seed N] [NAME...]

Each runs in a process of its own, on a small input and on one ten times as large: in neurons where
there is a model, and in instances or training steps elsewhere. The inputs are drawn from the seed,
which is a fresh one by default. A function's time leaves out imports, and a command's does not.
"""

import argparse
import importlib
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import polypath

_IMAGES = "--inputs x.npy --clip 0 1"
_TRAINING = "--inputs train.npz --clip 0 1"
_MARKED = f"--certificate c.cert {_TRAINING}"
COMMANDS = {
    "verify, 4 inputs": "verify few.vnnlib --network few.onnx --timeout 60",
    "verify, image": "verify image.vnnlib --network cnn.onnx --timeout 60",
    "radius": f"radius cnn.onnx {_IMAGES} --chain multipath,slopes --timeout 60",
    "radius, L2": f"radius cnn.onnx {_IMAGES} --chain fast --norm 2 --timeout 60",
    "radius, L1": f"radius cnn.onnx {_IMAGES} --chain fast --norm 1 --timeout 60",
    "radius --epsilon": f"radius cnn.onnx {_IMAGES} --epsilon {{epsilon}} --export exported",
    "radius --report": f"radius cnn.onnx {_IMAGES} --chain interval --report r.html",
    "bounds": f"bounds cnn.onnx {_IMAGES} --epsilon {{epsilon}}",
    "bounds --query": "bounds few.onnx --query few.vnnlib",
    "clever": f"clever cnn.onnx {_IMAGES}",
    "lipschitz": f"lipschitz cnn.onnx {_IMAGES}",
    **{
        f"context, {name}": f"context cnn.onnx {_IMAGES} --perturbation {name} --timeout 60"
        for name in ("haze", "contrast", "blur")
    },
    "bench": "bench instances.csv --out run",
    "report": "report run --report r.html --csv r.csv",
    "examples": "examples",
    "inspect": "inspect cnn.onnx",
    "plugins": "plugins",
    "supports": "supports --onnx-operators",
    "harden": f"harden {_TRAINING} --out hard --rounds {{steps}} --audit 4",
    "watermark issue": "watermark issue --owner Us --carrier logo.png --out c.cert",
    "watermark embed": f"watermark embed {_MARKED} --out w --steps {{steps}}",
    "watermark check": f"watermark check w/marked.safetensors {_MARKED}"
    " --reference w/plain.safetensors",
    "watermark trials": f"watermark trials w {_MARKED} --steps {{steps}}",
    "watermark fidelity": "watermark fidelity few.onnx near.onnx --inputs few.npy --epsilon 0.05",
}


def _robust(size: int, point: np.ndarray, epsilon: float, label: int) -> polypath.Property:
    query = polypath.Property(size, 7)
    query.assume(
        query.x >= np.maximum(point - epsilon, 0), query.x <= np.minimum(point + epsilon, 1)
    )
    return query.forbid((query.y[np.arange(7) != label] >= query.y[label]).any())


def functions(epsilon: float) -> dict[str, Callable[[], Any]]:
    x = np.load("x.npy")
    on: dict[str, Any] = {"clip": (0, 1)}
    found = [*polypath.radius("cnn.onnx", x, chain="interval", **on)] * (x[0].size // 30)
    return {
        "verify": lambda: polypath.verify("image.vnnlib", "cnn.onnx", timeout=60),
        "load_problem": lambda: polypath.load_problem("image.vnnlib", "cnn.onnx"),
        "Property": lambda: str(_robust(x[0].size, x[0], epsilon, 0)),
        "radius": lambda: polypath.radius("cnn.onnx", x, chain="fast", **on),
        "certify": lambda: polypath.certify("cnn.onnx", x, epsilon, **on),
        "input_bounds": lambda: polypath.input_bounds("cnn.onnx", x, epsilon, **on),
        "query_bounds": lambda: polypath.query_bounds("image.vnnlib", "cnn.onnx"),
        "clever": lambda: polypath.clever("cnn.onnx", x, **on),
        "lipschitz": lambda: polypath.lipschitz("cnn.onnx", x, **on),
        "context": lambda: polypath.context("cnn.onnx", x, "haze", **on),
        "accuracy": lambda: polypath.accuracy(found, np.linspace(0, 1, 100)),
        "best_models": lambda: polypath.best_models(found),
        "write_report": lambda: polypath.write_report("r.html", found),
    }


FUNCTIONS = """verify load_problem Property radius certify input_bounds query_bounds clever
lipschitz context accuracy best_models write_report"""


def _save_model(
    name: str, shape: list[int], layers: list[tuple[np.ndarray, dict[str, Any]]]
) -> None:
    from onnx import TensorProto, helper, numpy_helper

    nodes, weights, value = [], [], "X"
    for k, (matrix, attributes) in enumerate(layers):
        bias = 0.1 * np.sin(7.0 * np.arange(len(matrix)) + k)
        weights += [
            numpy_helper.from_array(a.astype(np.float32), f"{n}{k}")
            for n, a in (("W", matrix), ("B", bias))
        ]
        if k:
            nodes.append(helper.make_node("Relu", [value], [f"h{k}"]))
            value = f"h{k}"
        if matrix.ndim == 2:
            nodes.append(helper.make_node("Flatten", [value], [f"f{k}"]))
            value = f"f{k}"
        operator = "Conv" if matrix.ndim == 4 else "Gemm"
        nodes.append(helper.make_node(operator, [value, f"W{k}", f"B{k}"], [f"z{k}"], **attributes))
        value = f"z{k}"
    ports = [
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, s)]
        for n, s in (("X", shape), (value, None))
    ]
    graph = helper.make_graph(nodes, name, ports[0], ports[1], weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    Path(name).write_bytes(model.SerializeToString())


def write_inputs(seed: int, scale: int) -> float:
    """Into the current folder. Returns a radius that needs some search around the first image."""
    from scipy.ndimage import gaussian_filter

    from polypath.data.images import encode_png

    random, side, gemm = np.random.default_rng(seed), round(5 * scale**0.5) * 2, {"transB": 1}

    def drawn(*shape: int) -> np.ndarray:
        return random.normal(size=shape) * (2 / np.prod(shape[1:])) ** 0.5

    layers = [
        (drawn(5, 3, 3, 3), {"pads": [1] * 4}),
        (drawn(7, 5, 5, 5), {"pads": [2] * 4, "strides": [2, 2]}),
    ]
    _save_model(
        "cnn.onnx",
        [1, 3, side, side],
        [*layers, (drawn(33, 7 * side**2 // 4), gemm), (drawn(7, 33), gemm)],
    )
    sizes = [4, *[11 * scale] * 5, 7]
    matrices = [drawn(n, m) for m, n in zip(sizes, sizes[1:], strict=False)]  # noqa: RUF007
    for name, factor in {"few.onnx": 1, "near.onnx": 1.01}.items():
        _save_model(name, [1, 4], [(factor * matrix, gemm) for matrix in matrices])
    x = (gaussian_filter(random.normal(size=(4, 3, side, side)), (0, 0, 1, 1)) + 0.5).clip(0, 1)
    np.save("x.npy", x)
    point = random.random((1, 4))
    np.save("few.npy", point)
    for name, model, centre, more in (
        ("few", "few.onnx", point, 1.5),
        ("image", "cnn.onnx", x[:1], 1.1),
    ):
        (found,) = polypath.radius(
            model, centre, clip=(0, 1), chain="fast", precision=1e-5, timeout=None
        )
        epsilon = more * (found.certified or 0)
        Path(f"{name}.vnnlib").write_text(
            str(_robust(centre.size, centre, epsilon, found.label or 0))
        )
    Path("easy.vnnlib").write_text(str(_robust(4, point, 1e-6, 0)))
    Path("instances.csv").write_text("few.onnx,easy.vnnlib,60\n" * 30 * scale)
    images = random.random((200 * scale, 14, 14)) / 2
    labels = np.arange(len(images)) % 7
    images[np.arange(len(images)), 2 * labels] += 0.5
    np.savez("train.npz", x=images, y=labels)
    Path("logo.png").write_bytes(encode_png(random.random((10 * side, 10 * side, 3))))
    return epsilon


def _measured(arguments: list[str]) -> tuple[float, int, str]:
    """Seconds, the peak MB of its largest process, and what it printed."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([sys.executable, *arguments], stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        assert os.waitstatus_to_exitcode(status) in (0, 1), arguments
        output.seek(0)
        return time.perf_counter() - start, usage.ru_maxrss >> 10, output.read()


def main(seed: int, names: list[str]) -> None:
    os.environ["POLYPATH_KEY"] = secrets.token_hex()
    cells: dict[str, Any] = {}
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            epsilon = _measured([__file__, "--seed", str(seed), "--write", str(scale)])[2].strip()
            for name in [*COMMANDS, *(f"{name}()" for name in FUNCTIONS.split())]:
                if names and not any(name.startswith(prefix) for prefix in names):
                    continue
                if name in COMMANDS:
                    line = COMMANDS[name].format(epsilon=epsilon, steps=12 * scale)
                    seconds, memory, _ = _measured(["-m", "polypath", *line.split()])
                else:
                    _, memory, printed = _measured([__file__, "--call", name[:-2], epsilon])
                    seconds = float(printed)
                cells[name] = [*cells.get(name, []), f"{seconds:8.2f}{memory:6}"]
    print(f"{f'seed {seed}':<20}{'small: s    MB':>14}{'large: s    MB':>14}")
    print(*(f"{name:<20}{''.join(row)}" for name, row in cells.items()), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only those that start with one of these")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--write", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--call", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        print(write_inputs(options.seed, options.write))
    elif options.call:
        function = functions(float(options.call[1]))[options.call[0]]
        for module in {"clever": ["scipy.stats"], "write_report": ["matplotlib.figure"]}.get(
            options.call[0], []
        ):
            importlib.import_module(module)
        start = time.perf_counter()
        function()
        print(time.perf_counter() - start)
    else:
        main(options.seed, options.names)
