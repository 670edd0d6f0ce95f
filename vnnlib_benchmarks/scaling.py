"""How costs grow with size: python vnnlib_benchmarks/scaling.py

Root bounds on a convolutional network as its image grows, and parsing as a query grows.
"""

import tempfile
import time
import tracemalloc
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import polypath
from generate import to_vnnlib
from polypath_specs import Query, normal_form, parse_query


def convolutional(side: int, random: np.random.Generator) -> tuple[onnx.ModelProto, int]:
    """The shape of oval21's base network, which has a side of 32, and its number of ReLUs."""
    flat = 16 * (side // 4) ** 2
    shapes = {"A": (8, 3, 4, 4), "B": (16, 8, 4, 4), "C": (100, flat), "D": (1, 100)}
    weights = [
        numpy_helper.from_array(
            (random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32), name
        )
        for name, shape in shapes.items()
    ]
    halving = {"strides": [2, 2], "pads": [1] * 4}
    steps: list[tuple[str, str, dict[str, Any]]] = [
        ("Conv", "A", halving),
        ("Relu", "", {}),
        ("Conv", "B", halving),
        ("Relu", "", {}),
        ("Flatten", "", {}),
        ("Gemm", "C", {"transB": 1}),
        ("Relu", "", {}),
        ("Gemm", "D", {"transB": 1}),
    ]
    nodes = [
        helper.make_node(op, [f"v{k}", *weight], [f"v{k + 1}"], **attributes)
        for k, (op, weight, attributes) in enumerate(steps)
    ]
    x = helper.make_tensor_value_info("v0", onnx.TensorProto.FLOAT, [1, 3, side, side])
    y = helper.make_tensor_value_info(f"v{len(steps)}", onnx.TensorProto.FLOAT, [1, 1])
    graph = helper.make_graph(nodes, "convolutional", [x], [y], weights)
    return helper.make_model(
        graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]
    ), 3 * flat + 100


def bounding_time(query: Query, model: Path) -> float:
    result = polypath.verify(query, model, chain=[{"name": "deeppoly", "screen": True}])
    return result.stages[0].seconds


def root_bounds() -> None:
    print("  side    ReLUs  seconds  peak MB")
    for side in (32, 104, 208):
        random = np.random.default_rng(0)
        model, neurons = convolutional(side, random)
        centre = random.normal(size=3 * side * side)
        query = parse_query(to_vnnlib(centre - 0.05, centre + 0.05, 1, "(>= Y_0 0)"))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            onnx.save(model, path)

            seconds = min(bounding_time(query, path) for _ in range(3))
            tracemalloc.start()
            bounding_time(query, path)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        print(f"{side:6}{neurons:9}{seconds:9.3f}{peak / 1e6:9.0f}")


def parsing() -> None:
    print("query        MB  parsing MB/s  with normal form MB/s")
    random = np.random.default_rng(0)
    texts = [
        ("box", to_vnnlib(x, x + 0.1, 1, "(>= Y_0 0)")) for x in map(random.random, (3072, 150_528))
    ]
    for count in (12_000, 120_000):
        bounds = (
            " ".join(f"(>= X_{i} {x}) (<= X_{i} {x + 1})" for i, x in enumerate(random.random(14)))
            for _ in range(count)
        )
        choices = "\n".join(f"(and {box} (>= Y_0 1))" for box in bounds)
        texts.append(("disjuncts", to_vnnlib(np.zeros(14), np.full(14, 2), 1, f"(or {choices})")))
    for name, text in texts:
        start = time.perf_counter()
        query = parse_query(text)
        middle = time.perf_counter()
        normal_form(query)
        size = len(text) / 1e6
        rates = size / (middle - start), size / (time.perf_counter() - start)
        print(f"{name:<10}{size:5.1f}{rates[0]:14.0f}{rates[1]:23.0f}")


if __name__ == "__main__":
    root_bounds()
    parsing()
