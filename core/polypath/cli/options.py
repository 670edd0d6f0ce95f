"""Options that several commands share, plugins' commands among them."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from polypath import api
from polypath.model import nnet
from polypath_specs import InputError


def _number(text: str | float) -> float:
    """Such as 0.03 or 8/255. Raises ValueError."""
    above, slash, below = str(text).partition("/")
    if not slash:
        return float(above)
    if float(below) == 0:
        raise ValueError(text)
    return float(above) / float(below)


def amount(text: str | float) -> float:
    """The parser of an option in the inputs' units, where fractions are the custom."""
    try:
        return _number(text)
    except ValueError:
        raise typer.BadParameter(f"expected a number such as 0.03 or 8/255, not {text!r}") from None


Chain = Annotated[
    str, typer.Option(metavar="PRESET|FILE.toml|a,b,c", help="The stages to run, in order.")
]
Arithmetic = Annotated[
    api.Arithmetic,
    typer.Option(
        help="declared: a float32 query's proof covers the model's rounding. real: it need not."
    ),
]
NnetUnits = Annotated[
    nnet.NnetUnits | None,
    typer.Option(help="For a .nnet file whose header normalises. raw: the header is applied."),
]
Cores = Annotated[int | None, typer.Option(metavar="N", min=1, help="[default: all]")]
Device = Annotated[str, typer.Option(metavar="cpu|cuda[:N]", help="Where large work runs.")]
Cluster = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
]
Report = Annotated[
    Path | None, typer.Option(metavar="FILE.html", help="Also write one self-contained page.")
]
Inputs = Annotated[
    list[Path],
    typer.Option(
        metavar="FILE|FOLDER",
        help=".npy, .npz[:ARRAY], CSV, IDX, an image, or a folder of images or of class folders.",
    ),
]
Labels = Annotated[
    str | None,
    typer.Option(
        metavar="FILE[:NAME]|NAME|first|last|none|7,2,1",
        help="NAME is a column or an array. [default: the inputs' own, or else the predictions]",
    ),
]
Clip = Annotated[
    tuple[float, float] | None,
    typer.Option(
        metavar="LOW HIGH",
        parser=amount,
        help="The range of an input; for images, black and white.",
    ),
]
White = Annotated[
    float | None,
    typer.Option(
        metavar="LEVEL", parser=amount, help="Scale an array's levels from 0 to this into --clip."
    ),
]
Header = Annotated[
    bool | None,
    typer.Option("--header/--no-header", help="Whether a table's first numbers name its columns."),
]
Shape = Annotated[
    str | None,
    typer.Option(metavar="3,32,32", help="Of one input, where the model's is flat or open."),
]
Limit = Annotated[int | None, typer.Option(metavar="N", min=1, help="Only the first N inputs.")]
Norm = Annotated[Literal["inf", "2", "1"], typer.Option(help="How distance is measured.")]


def numbers(option: str, text: str) -> list[float]:
    try:
        return [_number(part) for part in text.strip("([ ])").split(",")]
    except ValueError:
        raise InputError(option, f"expected numbers with commas between, not {text!r}") from None
