"""Commands that describe the installation or a model, or copy its examples."""

import importlib
import json
import math
import shutil
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from polypath.engine.chain import read_chain
from polypath.model.files import read_model
from polypath.model.lowering import describe, needed_nodes, operator_name, unsupported_nodes
from polypath.options import defaults
from polypath.plugin.registry import installed_plugins
from polypath_specs import InputError
from polypath_specs.declarations import ELEMENT_TYPES
from polypath_specs.files import blaming

_OLDEST_OPSET = 7  # onnxruntime, which replays every witness, lacks many operators before it
_NEWEST_OPSET = 28


def examples(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path("examples")) -> None:
    """Copy the bundled networks, queries and images into a new folder."""
    bundled = next(iter(importlib.import_module("polypath_examples").__path__))
    files = {path.relative_to(bundled): path for path in Path(bundled).rglob("*") if path.is_file()}
    with blaming(folder):
        for name, path in files.items():  # doing it twice is no mistake
            if (folder / name).exists() and (folder / name).read_bytes() != path.read_bytes():
                raise InputError(folder / name, "it exists, and differs; choose another folder")
        shutil.copytree(bundled, folder, dirs_exist_ok=True)
    print(f"{len(files)} files are in {folder}")


def plugins() -> None:
    """List the stages, domains, branching rules, perturbations and presets, with their options."""
    registry = installed_plugins()
    titles = {
        "stages": "Stages",
        "domains": "Domains (each is also a stage)",
        "branching_rules": "Branching rules",
        "perturbations": "Perturbations",
    }
    for kind, title in titles.items():
        print(title)
        for name, entry in registry.entries[kind].items():
            cls = entry.load()
            summary = (cls.__doc__ or "").strip().partition("\n")[0]
            print(f"  {name:<16}{summary} [{entry.plugin}]")
            for option, default in defaults(cls).items():
                print(f"  {'':<18}{option} = {_toml(default)}")
        print()
    print("Presets")
    for name in registry.entries["presets"]:
        print(f"  {name:<16}{', '.join(step.name for step in read_chain(name, registry))}")


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, default=lambda _: "(required)").replace("Infinity", "inf")


def inspect(path: Annotated[str, typer.Argument(metavar="MODEL")]) -> None:
    """Show a model's inputs, outputs and size, and every node that is unsupported."""
    model = read_model(path)
    nodes = needed_nodes(model, [port.name for port in model.outputs])
    for title, ports in (("input", model.inputs), ("output", model.outputs)):
        for port in ports:
            print(f"{title:<12}{port}")
    weights = sum(math.prod(tensor.dims) for tensor in model.proto.graph.initializer)
    counts = Counter(map(operator_name, nodes)).most_common()
    print(f"{'opset':<12}{model.opset}\n{'weights':<12}{weights:,}")
    print(f"{'nodes':<12}{len(nodes):,}: {', '.join(f'{name} {count}' for name, count in counts)}")
    missing = unsupported_nodes(model, nodes, installed_plugins().lowerings)
    for line in list(map(describe, missing)) or ["none"]:
        print(f"{'unsupported':<12}{line}")


def supports(flag: Annotated[str, typer.Argument(metavar="--FLAG")] = "") -> None:
    """Answer one of the VNN-LIB standard's questions, such as --onnx-operators."""
    input_output = ["SIO", "MIO"]
    answers = {
        "--onnx-opset-versions": [str(_OLDEST_OPSET), str(_NEWEST_OPSET)],
        "--vnnlib-versions": ["1.0", "2.0"],
        "--onnx-element-types": list(ELEMENT_TYPES),
        "--onnx-operators": sorted({*installed_plugins().lowerings, "Constant", "ConstantOfShape"}),
        "--hidden-node-theories": ["NH", "H"],
        "--multiple-input-output-theories": input_output,
        "--multiple-inputs-output-theories": input_output,
        "--multiple-network-theories": ["SNET", "MENET", "MINET", "MNET"],
        "--multiple-node-comparison-theories": ["SNC", "MNC"],
        "--arithmetic-complexity-theories": ["BND", "OUTC", "LIN", "POLY"],
        "--optimised-disjunctive-reasoning": ["true"],
        "--serialise-assignments": ["true"],
    }
    if flag not in answers:
        raise InputError("supports", f"expected one of {', '.join(answers)}")
    print("\n".join(answers[flag]))
