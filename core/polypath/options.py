"""Building a plugin's dataclass from options that a user wrote."""

import dataclasses
import math
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

__all__ = ["component", "require"]


def component(kind: str, default: str | Mapping[str, Any]) -> Any:
    """A field that holds a domain or a rule. Users give its name, or a table."""
    return dataclasses.field(kw_only=True, metadata={"kind": kind, "default": default})


def defaults(cls: type) -> dict[str, Any]:
    """Each option's default."""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return {
        field.name: field.metadata.get("default", field.default) for field in fields if field.init
    }


def configure(cls: type, options: Mapping[str, Any], make: Callable[[str, Any], Any]) -> Any:
    """Raises ValueError at an unknown or mistyped option. `make` builds a kind's component."""
    known = defaults(cls)
    if unknown := options.keys() - known.keys():
        listed = f"the options are {', '.join(known)}" if known else "there are no options"
        raise ValueError(f"unknown option {min(unknown)!r}; {listed}")
    values = {}
    for field in dataclasses.fields(cls) if known else ():
        if "kind" in field.metadata:
            choice = options.get(field.name, field.metadata["default"])
            if not isinstance(choice, str | Mapping):
                raise ValueError(f"{field.name} takes a name or a table, not {choice!r}")
            values[field.name] = make(field.metadata["kind"], choice)
        elif field.name in options:
            hint = (
                typing.get_type_hints(cls)[field.name]
                if isinstance(field.type, str)
                else field.type
            )
            values[field.name] = checked(field.name, options[field.name], hint)
        elif field.init and field.default is field.default_factory:  # both are MISSING
            raise ValueError(f"the option {field.name} is required")
    return cls(**values)


def checked(name: str, value: Any, hint: Any) -> Any:
    if not _fits(value, hint):
        wanted = hint.__name__ if isinstance(hint, type) else str(hint).replace("typing.", "")
        raise ValueError(f"{name} takes {wanted}, not {value!r}")
    return tuple(value) if isinstance(value, list) else value


def _fits(value: Any, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_fits(value, argument) for argument in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin is tuple:
        return isinstance(value, list | tuple) and all(_fits(item, arguments[0]) for item in value)
    if hint in (int, float):
        return type(value) in (int, hint) and not math.isnan(value)
    return hint is Any or isinstance(value, origin or hint)


def require(condition: bool, message: str) -> None:
    """For `__post_init__`, to check what types cannot say."""
    if not condition:
        raise ValueError(message)
