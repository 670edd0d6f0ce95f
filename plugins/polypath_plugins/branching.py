"""Rules for where to split."""

from dataclasses import dataclass

import numpy as np

from polypath.bounds import Relaxed, substitute
from polypath.bounds.optimise import side_by_side
from polypath.graph import Activation, Linear
from polypath.graph.nodes import accumulate


@dataclass(frozen=True)
class Widest:
    """Split the widest input."""

    def score_inputs(self, relaxed: Relaxed, rows: np.ndarray) -> np.ndarray:
        return relaxed.region.upper - relaxed.region.lower


def _normalised(scores: np.ndarray) -> np.ndarray:
    return scores / (scores.sum(1, keepdims=True) + 1e-300)


@dataclass(frozen=True)
class Influence:
    """Split the input that contributes most to the bound's slope and to the relaxations' gaps."""

    def score_inputs(self, relaxed: Relaxed, rows: np.ndarray) -> np.ndarray:
        import os

        graph, width = relaxed.graph, relaxed.region.upper - relaxed.region.lower
        knobs = {index: part.knob("area") for index, part in relaxed.relaxations.items()}
        tape: dict[int, np.ndarray] = {}
        walk = substitute(relaxed, {graph.output: rows.copy()}, knobs, tape)
        slope = np.abs(walk.coefficients.get(0, 0)) * width
        mode = os.environ.get("MODE", "g")
        if mode == "g":
            pending = {graph.output: rows}
            for index in range(graph.output, 0, -1):
                node = graph.nodes[index]
                if (a := pending.pop(index, None)) is None:
                    continue
                if isinstance(node, Linear):
                    for source, operator in node.terms:
                        accumulate(pending, source, operator.absolute.T(a))
                elif isinstance(node, Activation):
                    accumulate(pending, node.source, a * relaxed.relaxations[index].most)
            return _normalised(slope) + _normalised(pending.get(0, 0) * width)
        values = [np.eye(graph.inputs)[:, None, :] * width]
        total = np.zeros_like(width)
        for index, node in enumerate(graph.nodes[1:-1], 1):
            if isinstance(node, Linear):
                values.append(node.combine(values))
            elif isinstance(node, Activation):
                part, g = relaxed.relaxations[index], values[node.source]
                values.append(g * part.slope)
                size = np.abs(g)
                if "2" in mode:
                    size = size * size
                loss = part.loss(tape[index]) if index in tape else 0
                if "n" in mode:
                    loss = loss * np.where(tape[index] < 0, 1, 0.3)
                total += np.einsum("kbn,bn->bk", size, loss / (size.sum(0) + 1e-300))
        w = float(os.environ.get("W", 0.5))
        if "N" in mode:
            return _normalised(total) + w * _normalised(slope)
        return total + w * slope
