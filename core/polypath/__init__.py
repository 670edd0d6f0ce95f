"""polypath proves properties of neural networks, or finds counterexamples."""

import importlib
from typing import TYPE_CHECKING, Any

from polypath.version import __version__

if TYPE_CHECKING:
    from polypath.api import load_problem, verify
    from polypath.engine.result import NearestMiss, Result, StageReport, Variable
    from polypath.machine.calls import in_this_process
    from polypath.plugin.hooks import API_VERSION, hookimpl
    from polypath.plugin.registry import PluginError, Registry
    from polypath.report.robustness import add_findings, write_report
    from polypath.robustness.accuracy import accuracy, best_models
    from polypath.robustness.contextual import context
    from polypath.robustness.fast_lip import lipschitz
    from polypath.robustness.radii import Decision, certify, radius
    from polypath.robustness.ranges import input_bounds, query_bounds
    from polypath.robustness.scores import clever
    from polypath_specs import InputError, Property, parse_query

_HOMES = {
    "polypath.api": "load_problem verify",
    "polypath.machine.calls": "in_this_process",
    "polypath.plugin.hooks": "API_VERSION hookimpl",
    "polypath.plugin.registry": "PluginError Registry",
    "polypath.report.robustness": "add_findings write_report",
    "polypath.engine.result": "NearestMiss Result StageReport Variable",
    "polypath.robustness.accuracy": "accuracy best_models",
    "polypath.robustness.contextual": "context",
    "polypath.robustness.fast_lip": "lipschitz",
    "polypath.robustness.radii": "Decision certify radius",
    "polypath.robustness.ranges": "input_bounds query_bounds",
    "polypath.robustness.scores": "clever",
    "polypath_specs": "InputError Property parse_query",
}

__all__ = [
    "API_VERSION",
    "Decision",
    "InputError",
    "NearestMiss",
    "PluginError",
    "Property",
    "Registry",
    "Result",
    "StageReport",
    "Variable",
    "__version__",
    "accuracy",
    "add_findings",
    "best_models",
    "certify",
    "clever",
    "context",
    "hookimpl",
    "in_this_process",
    "input_bounds",
    "lipschitz",
    "load_problem",
    "parse_query",
    "query_bounds",
    "radius",
    "verify",
    "write_report",
]


def __getattr__(name: str) -> Any:
    """Names are imported on first use, so that the command line can arrange its own start."""
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'polypath' has no attribute {name!r}")
