"""Files that a measure leaves: VNN-COMP instances, and counterexamples."""

import csv
from pathlib import Path

import numpy as np

from polypath.data import Dataset
from polypath.data.images import encode_png
from polypath.robustness.classifier import Classifier
from polypath.robustness.finding import Finding
from polypath_specs import Property
from polypath_specs.files import FilePath, blaming, new_folder


def export_instances(
    path: FilePath,
    prepared: list[tuple[Classifier, Dataset]],
    epsilon: float,
    clip: tuple[float, float] | None,
    target: int | None,
    timeout: float,
) -> None:
    """The models go along, as they have any normalisation built in."""
    folder, rows = new_folder(path), []
    with blaming(folder):
        for number, (classifier, dataset) in enumerate(prepared):
            model = f"model{number}.onnx"
            (folder / model).write_bytes(classifier.model.proto.SerializeToString())
            for index, values in enumerate(dataset.values):
                point, labels = values.astype(classifier.dtype).astype(float), dataset.labels
                label = classifier.scores(point).argmax() if labels is None else labels[index]
                if target == label:
                    continue
                lower, upper = point - epsilon, point + epsilon
                if clip:
                    lower, upper = lower.clip(*clip), upper.clip(*clip)
                name = f"model{number}_input{index}.vnnlib"
                query = _label_lost(classifier, lower, upper, int(label), target)
                (folder / name).write_text(str(query), "utf-8")
                rows.append([model, name, f"{timeout:g}"])
        with (folder / "instances.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)


def _label_lost(
    classifier: Classifier, lower: np.ndarray, upper: np.ndarray, label: int, target: int | None
) -> Property:
    """The query whether some rival catches up with the label within a box."""
    classes = classifier.graph.outputs
    query = Property(len(lower), classes)
    rivals = query.y[[k for k in range(classes) if k != label and target in (None, k)]]
    catches_up = rivals <= query.y[label] if classifier.argmin else rivals >= query.y[label]
    query.assume(query.x >= lower, query.x <= upper)
    query.forbid(catches_up.any())
    return query


def save_counterexample(finding: Finding, stem: Path) -> Path | None:
    """The array is the counterexample. A PNG beside it is for looking at, as it is rounded."""
    if finding.counterexample is None:
        return None
    with blaming(stem):
        np.save(stem.with_suffix(".npy"), finding.counterexample)
        if finding.picture:
            image = finding.picture.image(finding.counterexample)
            stem.with_suffix(".png").write_bytes(encode_png(image))
    return stem.with_suffix(".npy")
