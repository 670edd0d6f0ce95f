"""A chart, which Matplotlib draws for a page and which a terminal shows in characters."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polypath.report.table import printable

# Okabe and Ito's colours, which colour-blind readers can tell apart, and three more.
_COLOURS = [
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#000",
    "#825",
    "#993",
    "#888",
]
_MARKS = "*ox+#@%&=."
_WIDTH, _HEIGHT = 60, 14  # in characters; with its labels it fits a terminal of 80 by 24


@dataclass(frozen=True)
class Series:
    name: str
    x: Any
    y: Any
    kind: int = 0  # which colour or mark it gets
    style: str = "-"  # "-", "--", or "o" for points

    @property
    def colour(self) -> str:
        return _COLOURS[self.kind % len(_COLOURS)]


@dataclass(frozen=True)
class Chart:
    title: str
    series: Sequence[Series]
    xlabel: str
    ylabel: str
    logarithmic: str = ""  # which of the axes x and y are

    def svg(self) -> bytes:
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        file = io.BytesIO()
        with rc_context({"font.size": 10, "svg.hashsalt": "polypath"}):
            figure = Figure((4.6, 3.3), layout="constrained")
            plot = figure.add_subplot()
            for line in self.series:
                plot.plot(line.x, line.y, line.style, color=line.colour, markersize=3, alpha=0.9)
            plot.set(**{f"{axis}scale": "log" for axis in self.logarithmic})
            plot.set_xlabel(printable(self.xlabel)[-48:], parse_math=False)
            plot.set_ylabel(printable(self.ylabel)[-36:], parse_math=False)
            plot.grid(color="#e5e5e5")
            plot.spines[["top", "right"]].set_visible(False)
            figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
        return file.getvalue()

    def _cells(self, axis: str, count: int) -> tuple[list[np.ndarray], list[str]]:
        """Each series' places along an axis, and the values at its two ends."""
        values = [np.asarray(getattr(line, axis), float) for line in self.series]
        ends = np.array([function(np.concatenate(values)) for function in (np.min, np.max)])
        scale: Any = np.log if axis in self.logarithmic else np.asarray
        low, high = scale(ends)
        places = [(scale(series) - low) / (high - low or 1) * (count - 1) for series in values]
        return places, [f"{end:.4g}" for end in ends]

    def __str__(self) -> str:
        columns, (left, right) = self._cells("x", _WIDTH)
        rows, (bottom, top) = self._cells("y", _HEIGHT)
        grid, keys = np.full((_HEIGHT, _WIDTH), " "), []
        for line, x, y in zip(self.series, columns, rows, strict=True):
            if line.style != "o" and len(x):
                between = np.linspace(x[0], x[-1], 2 * _WIDTH)
                x, y = between, np.interp(between, x, y)
            mark = _MARKS[line.kind % len(_MARKS)]
            grid[np.rint(y).astype(int), np.rint(x).astype(int)] = mark
            keys.append(f"{mark} {printable(line.name)}")
        labels = [top, *[""] * (_HEIGHT - 2), bottom]
        lines = [f"{a:>8} |{''.join(b)}".rstrip() for a, b in zip(labels, grid[::-1], strict=True)]
        scale = f" (logarithmic in {' and '.join(self.logarithmic)})" if self.logarithmic else ""
        title = printable(f"{self.title}: {self.ylabel} against {self.xlabel}{scale}")
        axis = [f"{'':9}+{'-' * _WIDTH}", f"{'':10}{left}{right:>{_WIDTH - len(left)}}"]
        return "\n".join([title, *lines, *axis, f"{'':10}{'   '.join(keys)}"])
