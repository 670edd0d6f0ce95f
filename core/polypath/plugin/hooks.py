"""Everything that a plugin can add. docs/plugins.md has examples, and docs/api.md the API.

A plugin is a module named by an entry point in the group `polypath`. It sets `POLYPATH_API` to the
version it was written for, and marks its functions with `hookimpl`.

Domains, stages, branching rules and perturbations are given as dataclasses. Their fields are their
options, which polypath checks, and the first line of the docstring is their summary. In place of a
class a plugin may give "module:Class", which is then imported only when it is used.
"""

from collections.abc import Callable, Mapping
from typing import Any

import pluggy

API_VERSION = 1

hookspec = pluggy.HookspecMarker("polypath")
hookimpl = pluggy.HookimplMarker("polypath")


@hookspec
def polypath_domains() -> Mapping[str, type | str]:  # type: ignore[empty-body]
    """Classes that follow `polypath.bounds.Domain`. Each is also a stage of the same name."""


@hookspec
def polypath_stages() -> Mapping[str, type | str]:  # type: ignore[empty-body]
    """Classes that follow `polypath.task.Stage`."""


@hookspec
def polypath_branching_rules() -> Mapping[str, type | str]:  # type: ignore[empty-body]
    """Classes that follow `polypath.search.InputRule` or `polypath.search.NeuronRule`."""


@hookspec
def polypath_lowerings() -> Mapping[str, Callable[..., Any]]:  # type: ignore[empty-body]
    """A `polypath.lowering.Lowering` for each ONNX operator.

    An operator outside ONNX's own domains is named "domain.Operator".
    """


@hookspec
def polypath_activations() -> Mapping[str, Callable[..., Any]]:  # type: ignore[empty-body]
    """Elementwise ONNX operators. Called with the node's attributes, each gives a `Function`."""


@hookspec
def polypath_perturbations() -> Mapping[str, type | str]:  # type: ignore[empty-body]
    """Classes with `apply(image, epsilon)`, and for proofs `encode(image, epsilon)`."""


@hookspec
def polypath_presets() -> Mapping[str, str]:  # type: ignore[empty-body]
    """Chains, as the text of a chain file."""


@hookspec
def polypath_commands() -> Mapping[str, Callable[..., Any] | str]:  # type: ignore[empty-body]
    """Sub-commands of `polypath`: functions that Typer accepts, `Typer` groups, or their names."""
