"""What the shape of a problem says about which kind of splitting will pay."""

import numpy as np

from polypath.bounds import is_large
from polypath.task import Task

_EVEN_INPUTS = 24  # that matter, at which splitting inputs and splitting neurons suit equally
_HOPELESS = 0.01  # a suitability below this is not worth a turn
_LEAST_FOR_NEURONS = 0.05
_SAMPLES = 4  # points at which the gradient is taken


def input_split_suitability(task: Task) -> float:
    """Near 1 for a few inputs that matter. It falls steeply, as each more doubles the boxes."""
    if "input suitability" not in task.memory:
        suitability = 1 / (1 + (inputs_that_matter(task) / _EVEN_INPUTS) ** 4)
        task.memory["input suitability"] = suitability if suitability > _HOPELESS else 0.0
    return task.memory["input suitability"]


def _neuron_suitability(task: Task) -> float:
    """The rest, and some even where inputs are few, as neurons may be fewer still."""
    return max(1 - input_split_suitability(task), _LEAST_FOR_NEURONS)


def neuron_split_suitability(task: Task) -> float:
    return 0.0 if two_level_suitability(task) else _neuron_suitability(task)


def two_level_suitability(task: Task) -> float:
    """It takes the place of `neuron-split` on a large network of ReLUs."""
    if task.problem.ball or not task.graph.is_piecewise_linear or not is_large_here(task):
        return 0.0
    return _neuron_suitability(task)


def is_large_here(task: Task) -> bool:
    """By the bounds that are known on the first open box."""
    boxes = task.problem.disjuncts.box[task.open[:1]]
    return bool(len(boxes)) and is_large(task.graph, task.known(boxes))


def tightening_suitability(task: Task) -> float:
    """Better bounds on hidden neurons serve the splitting of neurons. The first layer has them."""
    return _neuron_suitability(task) if len(task.graph.activations) > 1 else 0.0


def hidden_split_suitability(task: Task) -> float:
    """A large network has too many unstable neurons to give each a search."""
    return 0.0 if is_large_here(task) else tightening_suitability(task)


def inputs_that_matter(task: Task) -> float:
    """The free inputs, or fewer if only some of them move the outputs much."""
    problem, graph = task.problem, task.graph.float32
    if (free := problem.free_inputs) <= _EVEN_INPUTS / 3:
        return free
    region, random = problem.region(problem.disjuncts.box[task.open[:1]]), np.random.default_rng(0)
    width = np.nan_to_num(region.upper - region.lower, posinf=0)
    points = region.middle + width * random.uniform(-0.5, 0.5, (_SAMPLES, graph.inputs))
    rows = random.standard_normal((_SAMPLES, graph.outputs), np.float32)
    gradients = graph.gradient(graph.evaluate(points.astype(np.float32)), rows)
    influence = np.abs(gradients * width).sum(0)
    # For n inputs of equal influence, and others of none, this ratio is n.
    effective = influence.sum() ** 2 / np.square(influence).sum()
    return min(free, 1.5 * effective) if effective > 0 else free
