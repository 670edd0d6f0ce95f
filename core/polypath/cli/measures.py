"""What the commands on data sets share: their options, and how their findings are shown."""

import functools
import inspect
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from polypath.cli.options import (
    Clip,
    Cluster,
    Cores,
    Device,
    Header,
    Inputs,
    Labels,
    Limit,
    NnetUnits,
    Report,
    Shape,
    White,
    numbers,
)
from polypath.cli.progress import Counter
from polypath.data.classes import read_classes
from polypath.data.resizing import Interpolation
from polypath.version import STARTED
from polypath_specs import InputError
from polypath_specs.files import new_folder

# Of columns. Rows are printed as they come, so these cannot be fitted to them.
_WIDTHS, _NUMBER_WIDTH = {"input": 5, "verdict": 13}, 9
_WIDEST_NAME = 24  # the few class names that are longer push their own row to the right

_Numbers = Annotated[
    str | None,
    typer.Option(
        metavar="X[,Y,Z]", help="The model gets (input - mean) / std. One, or one for each channel."
    ),
]
_Classes = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The name of each output's class: one a line, or JSON."),
]
_Resize = Annotated[
    str | None,
    typer.Option(metavar="256|H,W", help="Scale each image file: its shorter side, or both."),
]
_Crop = Annotated[
    str | None, typer.Option(metavar="224|H,W", help="Then keep this much of its centre.")
]
_Interpolation = Annotated[
    Interpolation | None, typer.Option(help="For --resize. [default: bilinear]")
]


def measure_command(measure: Callable[..., Sequence[Any]]) -> Callable[..., None]:
    """Adds the shared options. `measure` gets them as keywords, and returns its findings."""

    def command(
        *,
        inputs: Inputs = [],  # noqa: B006
        labels: Labels = None,
        classes: _Classes = None,
        resize: _Resize = None,
        crop: _Crop = None,
        interpolation: _Interpolation = None,
        header: Header = None,
        shape: Shape = None,
        argmin: Annotated[bool, typer.Option("--argmin", help="The least output wins.")] = False,
        clip: Clip = None,
        white: White = None,
        mean: _Numbers = None,
        std: _Numbers = None,
        limit: Limit = None,
        nnet_units: NnetUnits = None,
        cores: Cores = None,
        device: Device = "cpu",
        cluster: Cluster = None,
        as_json: Annotated[bool, typer.Option("--json", help="One object a line.")] = False,
        report: Report = None,
        counterexamples: Annotated[
            Path | None, typer.Option(metavar="DIR", help="Save them, as .npy and .png.")
        ] = None,
        **keywords: Any,
    ) -> None:
        from polypath.report import check_report

        if not inputs and not keywords.get("query"):
            raise InputError("--inputs", "this option is required")
        if report:
            check_report(report)
        keywords |= {"labels": labels, "argmin": argmin, "clip": clip, "limit": limit}
        keywords |= {"header": header, "white": white, "shape": shape and numbers("--shape", shape)}
        keywords |= {"cores": cores, "device": device, "cluster": cluster, "nnet_units": nnet_units}
        keywords |= {"mean": mean and numbers("--mean", mean), "std": std and numbers("--std", std)}
        keywords |= {"resize": _sides("--resize", resize), "crop": _sides("--crop", crop)}
        keywords |= {"interpolation": interpolation, "classes": classes and read_classes(classes)}
        with Counter("inputs") as counter:
            printer = _Printer(counter, as_json, counterexamples)
            findings = measure(inputs=inputs, progress=printer, started=STARTED, **keywords)
        printer.finish(findings)
        if report:
            from polypath.report.robustness import write_report

            write_report(report, findings)
        if not any(finding.is_reached for finding in findings):
            advice = "; try a longer --timeout" if "timed out" in findings[0].note else ""
            print(f"error: nothing was measured: {findings[0].note}{advice}", file=sys.stderr)
            raise typer.Exit(1)

    # Typer reads the options off the signature: those of both functions, less their ** keywords.
    listed = [*inspect.signature(measure).parameters.values()][:-1]
    listed += [*inspect.signature(command).parameters.values()][:-1]
    hints = measure.__annotations__ | command.__annotations__
    functools.update_wrapper(command, measure)
    command.__signature__ = inspect.Signature(listed)  # type: ignore[attr-defined]
    command.__annotations__ = hints
    return command


def _sides(option: str, text: str | None) -> list[int] | None:
    """`640x480` is refused, as some mean the width first, and others the height."""
    if text is None:
        return None
    try:
        sides = [int(side) for side in text.strip("([ ])").replace("x", ",").split(",")]
    except ValueError:
        sides = []
    if not sides or ("x" in text and len(set(sides)) > 1):
        raise InputError(option, f"expected a number of pixels, or HEIGHT,WIDTH, not {text!r}")
    return sides


def _columns(header: list[str], class_names: Sequence[str]) -> tuple[list[int], list[bool]]:
    """Each column's width, and whether it holds words."""
    widths, words = dict(_WIDTHS), ["verdict", "note"]
    if class_names:
        longest = min(max(map(len, class_names)), _WIDEST_NAME)
        widths["label"] = widths["predicted"] = max(longest, _NUMBER_WIDTH)
        words += ["label", "predicted"]
    return [widths.get(name, _NUMBER_WIDTH) for name in header], [name in words for name in header]


class _Printer:
    """Prints each finding as soon as it is known, so that an interrupted run loses nothing."""

    def __init__(self, counter: Counter, as_json: bool, folder: Path | None) -> None:
        self.counter, self.as_json, self.folder = counter, as_json, folder and new_folder(folder)
        self.titles: list[str] = []

    def __call__(self, finding: Any, done: int, total: int) -> None:
        from polypath.report import findings as tables
        from polypath.report.table import aligned, printable
        from polypath.robustness.export import save_counterexample

        self.counter.clear()
        is_row = not hasattr(finding, "outputs")
        title = f"{tables.subject(finding)}: {finding.model}" if is_row else ""
        is_new = title not in self.titles
        if is_new:
            self.titles.append(title)
        is_first_table = len(self.titles) == 1
        saved = None
        if self.folder:
            name = str(finding.index) if is_first_table else f"{finding.index}_{len(self.titles)}"
            saved = save_counterexample(finding, self.folder / name)
        if self.as_json:
            file = {"counterexample": saved and str(saved)} if self.folder else {}
            print(json.dumps(finding.as_json() | file), flush=True)
        elif is_row:
            cells = tables.row(finding)
            widths, is_text = _columns(list(cells), finding.class_names)
            if is_new:
                print(printable(title) if is_first_table else f"\n{printable(title)}")
                print(aligned(list(cells), widths, is_text))
            print(aligned(list(cells.values()), widths, is_text), flush=True)
        self.counter.show(done, total)

    def finish(self, findings: Sequence[Any]) -> None:
        from polypath.report import findings as tables
        from polypath.robustness.accuracy import grouped

        if self.as_json:
            return
        if hasattr(findings[0], "outputs"):
            regions = grouped(findings, lambda finding: (finding.model, finding.input))
            print(*map(tables.ranges, regions.values()), sep="\n\n")
        else:
            print("".join(f"\n{table}\n" for table in tables.summaries(findings)), end="")
