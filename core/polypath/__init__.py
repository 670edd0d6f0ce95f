"""polypath proves properties of neural networks, or finds counterexamples."""

from polypath.version import __version__  # isort: skip  (first, as it starts the clock)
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
