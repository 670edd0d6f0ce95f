"""A small residual network, for the methods that are meant for large ones."""

import numpy as np

from polypath.graph import Graph
from support import model, node, query

SHAPE = [1, 2, 10, 10]
PIXELS = int(np.prod(SHAPE))


def resnet(seed):
    """With a stride, a skip, a branch that has ReLUs on both sides, and both kinds of pooling."""
    random = np.random.default_rng(seed)
    shapes = {"A": (6, 2, 3, 3), "B": (6, 6, 3, 3), "C": (6, 6, 3, 3), "D": (8, 6, 3, 3)}
    shapes |= {"E": (8, 6, 1, 1), "W": (3, 32)}
    weights = {k: random.normal(size=s) / np.sqrt(np.prod(s[1:])) for k, s in shapes.items()}
    same, halved = {"pads": [1] * 4}, {"strides": [2, 2]}
    nodes = [
        node("Conv", "X,A", "a", **same),
        node("Relu", "a", "b"),
        node("Conv", "b,B", "c", **same),
        node("Relu", "c", "d"),
        node("Conv", "d,C", "e", **same),
        node("Add", "e,b", "f"),
        node("Conv", "f,D", "g", **same, **halved),
        node("Conv", "f,E", "h", **halved),
        node("Relu", "g", "i"),
        node("Relu", "h", "j"),
        node("Sub", "i,j", "k"),
        node("MaxPool", "k", "l", kernel_shape=[2, 2]),
        node("AveragePool", "l", "m", kernel_shape=[2, 2], **halved),
        node("Flatten", "m", "n"),
        node("Gemm", "n,W", transB=1),
    ]
    return model(nodes, SHAPE, weights)


def around(seed, radius):
    centre = np.random.default_rng(seed).normal(size=PIXELS).astype(np.float32)
    return centre, [(x - radius, x + radius) for x in centre.tolist()]


def problem_around(files, seed, radius):
    text = query(around(seed, radius)[1], "(or (>= Y_0 Y_1) (>= Y_2 Y_1))", 3)
    problem = files.problem(text, resnet(seed))
    return problem.graph, problem.region(np.array([0]))


def assert_bounds_hold(graph, region, bounds):
    """At the corners down and up each neuron's gradient."""
    for index, (lower, upper) in bounds.items():
        part, size = Graph(graph.nodes[: index + 1]), graph.nodes[index].size
        gradients = part.gradient(part.evaluate(np.repeat(region.middle, size, 0)), np.eye(size))
        corners = np.where(np.vstack([gradients, -gradients]) > 0, region.upper, region.lower)
        values = part.evaluate(corners)[-1]
        assert (lower <= values).all()
        assert (values <= upper).all()
