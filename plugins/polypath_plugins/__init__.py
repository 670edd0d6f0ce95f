"""The built-in methods. They are registered like any other plugin, and use only what one may."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from polypath import hookimpl

POLYPATH_API = 1


def _lazily(names: dict[str, str]) -> dict[str, str]:
    return {name: f"{__name__}.{target}" for name, target in names.items()}


@hookimpl
def polypath_domains() -> dict[str, str]:
    return _lazily(
        {
            "interval": "domains.paths:IntervalDomain",
            "symbolic": "domains.paths:Symbolic",
            "fastlin": "domains.paths:FastLin",
            "generators": "domains.large:Generators",
            "early-stop": "domains.large:EarlyStop",
            "deeppoly": "domains.paths:DeepPoly",
            "crown": "domains.paths:DeepPoly",
            "multipath": "domains.paths:MultiPath",
            "slopes": "domains.slopes:Slopes",
        }
    )


@hookimpl
def polypath_stages() -> dict[str, str]:
    return _lazily(
        {
            "attack": "attack.descent:Attack",
            "lp": "solvers.lp:Lp",
            "exact": "solvers.exact:Exact",
            "milp": "solvers.milp:Milp",
            "input-split": "branch.input_split:InputSplit",
            "hidden-split": "branch.hidden_split:HiddenSplit",
            "neuron-split": "branch.neuron_split:NeuronSplit",
            "two-level": "branch.two_level:TwoLevel",
        }
    )


@hookimpl
def polypath_branching_rules() -> dict[str, str]:
    return _lazily(
        {
            "widest": "branch.rules:Widest",
            "influence": "branch.rules:Influence",
            "relaxation-loss": "branch.rules:RelaxationLoss",
        }
    )


@hookimpl
def polypath_lowerings() -> dict[str, Callable[..., Any]]:
    from polypath_plugins.lowerings import RULES

    return RULES


@hookimpl
def polypath_activations() -> dict[str, Callable[..., Any]]:
    from polypath_plugins.lowerings.activations import ACTIVATIONS

    return ACTIVATIONS


@hookimpl
def polypath_perturbations() -> dict[str, str]:
    return _lazily({name.lower(): f"perturbations:{name}" for name in ("Haze", "Contrast", "Blur")})


@hookimpl
def polypath_commands() -> dict[str, str]:
    return _lazily({name: f"training.{name}:{name}" for name in ("harden", "watermark")})


@hookimpl
def polypath_presets() -> dict[str, str]:
    files = sorted(Path(__file__).with_name("presets").glob("*.toml"))
    return {file.stem: file.read_text("utf-8") for file in files}
