"""polypath proves properties of neural networks, or finds counterexamples."""

import importlib
from typing import TYPE_CHECKING, Any

from polypath.version import __version__

if TYPE_CHECKING:
    from polypath.api import load_problem, verify
    from polypath.hooks import API_VERSION, hookimpl
    from polypath.registry import PluginError, Registry
    from polypath.result import Result, StageReport, Variable
    from polypath_specs import InputError

__all__ = [
    "API_VERSION",
    "InputError",
    "PluginError",
    "Registry",
    "Result",
    "StageReport",
    "Variable",
    "__version__",
    "hookimpl",
    "load_problem",
    "verify",
]


def __getattr__(name: str) -> Any:
    """Names are imported on first use, so that the command line can arrange its own start."""
    for module in ("hooks", "result", "registry", "api") if name in __all__ else ():
        if hasattr(found := importlib.import_module(f"polypath.{module}"), name):
            return getattr(found, name)
    raise AttributeError(f"module 'polypath' has no attribute {name!r}")
