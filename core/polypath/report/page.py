"""One HTML page that needs no other file. Whatever is given to it stays text."""

import base64
import os
from collections.abc import Sequence
from html import escape
from pathlib import Path

import numpy as np

from polypath.data.images import encode_png
from polypath.extras import require_extra
from polypath.report.chart import Chart
from polypath.report.table import Table, printable
from polypath.version import __version__
from polypath_specs import InputError
from polypath_specs.files import FilePath, blaming

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def check_report(path: FilePath) -> None:
    """Before the work, so that it is not lost for want of a place to put it."""
    require_extra("report", "matplotlib")
    file = Path(path)
    if file.suffix.lower() not in (".html", ".htm") or file.is_dir():
        raise InputError(path, "expected the name of an .html file")
    with blaming(path):
        file.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(file if file.exists() else file.parent, os.W_OK):
        raise InputError(path, "Permission denied")


def _text(value: object) -> str:
    return escape(printable(value))


def _image(kind: str, data: bytes, description: str) -> str:
    source = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return f'<img alt="{_text(description)}" src="{source}">'


class Page:
    def __init__(self, title: str) -> None:
        self.title, self.parts = title, [f"<h1>{_text(title)}</h1>"]

    def heading(self, text: str, level: int = 2) -> None:
        self.parts.append(f"<h{level}>{_text(text)}</h{level}>")

    def paragraph(self, text: str) -> None:
        self.parts.append(f"<p>{_text(text)}</p>")

    def table(self, table: Table, folded: bool = False) -> None:
        classes = ["" if is_text else ' class="n"' for is_text in table.is_text]

        def row(tag: str, cells: Sequence[object]) -> str:
            pairs = zip(classes, cells, strict=True)
            return f"<tr>{''.join(f'<{tag}{c}>{_text(cell)}</{tag}>' for c, cell in pairs)}</tr>"

        rows = row("th", table.header) + "".join(row("td", cells) for cells in table.rows)
        body, title = f'<div class="scroll"><table>{rows}</table></div>', _text(table.title)
        if folded:
            self.parts.append(f"<details><summary>{title}</summary>{body}</details>")
        else:
            self.parts.append(f"<h3>{title}</h3>{body}" if title else body)

    def chart(self, chart: Chart) -> None:
        looks = {"-": "solid", "--": "dashed", "o": "dotted"}
        keys = "".join(
            f'<li><i style="border-top:3px {looks[s.style]} {s.colour}"></i>{_text(s.name)}</li>'
            for s in chart.series
        )
        content = f"<h3>{_text(chart.title)}</h3>{_image('svg+xml', chart.svg(), chart.title)}"
        self.parts.append(f'<figure class="chart">{content}<ul>{keys}</ul></figure>')

    def pictures(self, caption: str, images: Sequence[tuple[str, np.ndarray]]) -> None:
        """Side by side, each with a few words. Pixels are from 0 to 1."""
        cells = "".join(
            f"<div>{_image('png', encode_png(image), words)}{_text(words)}</div>"
            for words, image in images
        )
        caption = f"<figcaption>{_text(caption)}</figcaption>"
        self.parts.append(f'<figure class="pictures">{cells}{caption}</figure>')

    def write(self, path: FilePath) -> None:
        style = Path(__file__).with_name("page.css").read_text("utf-8")
        head = (
            '<!doctype html><html lang="en"><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
            f"<title>{_text(self.title)}</title><style>{style}</style>"
        )
        body = "\n".join([*self.parts, f"<footer>polypath {__version__}</footer>"])
        with blaming(path):
            Path(path).write_text(f"{head}\n<main>\n{body}\n</main></html>\n", "utf-8")
