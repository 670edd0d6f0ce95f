"""Which unstable neurons cost a bound most."""

from collections.abc import Mapping

import numpy as np

from polypath.bounds import Relaxed

# A neuron on its lower line costs little now. But splits and clipping may turn its sign.
_OTHER_SIGN = 0.3


def count_unstable(relaxed: Relaxed) -> int:
    return sum(
        int(node.function.unstable(*relaxed.bounds[node.source]).sum())
        for node in relaxed.graph.activations.values()
    )


def costliest(
    relaxed: Relaxed, coefficients: Mapping[int, np.ndarray], count: int
) -> dict[int, np.ndarray]:
    """By activation, its part of the `count` unstable neurons whose lines lose most.

    `coefficients` (rows, neurons) are those that walks over one region brought to each activation.
    """
    graph, losses = relaxed.graph, [np.zeros(0)]
    for index, node in graph.activations.items():
        lines, a = relaxed.relaxations[index], coefficients.get(index, np.zeros((1, node.size)))
        loss = np.nan_to_num(lines.loss(a) + _OTHER_SIGN * lines.loss(-a)).sum(0)
        is_unstable = node.function.unstable(*relaxed.bounds[node.source])
        losses.append(np.where(is_unstable.reshape(-1, node.size).any(0), loss, -1))
    joined = np.concatenate(losses)
    unstable = np.flatnonzero(joined >= 0)
    is_chosen = np.zeros(len(joined), bool)
    is_chosen[unstable[np.argsort(-joined[unstable], kind="stable")[:count]]] = True
    return {index: np.flatnonzero(is_chosen[part]) for index, part in graph.alphas.items()}
