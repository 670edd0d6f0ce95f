"""Packages that only some features need."""

from importlib.util import find_spec

from polypath_specs import InputError


def require_extra(extra: str, *modules: str) -> None:
    """Imports nothing."""
    if missing := [module for module in modules if not find_spec(module)]:
        fix = f'in a clone of polypath, run pip install ".[{extra}]"'
        raise InputError(f"the extra {extra}", f"this needs {', '.join(missing)}; {fix}")
