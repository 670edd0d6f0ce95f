"""Finding the installed plugins, and looking up what they offer."""

import difflib
import functools
import pkgutil
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import entry_points
from typing import Any

import pluggy

from polypath.machine.budget import OutOfTime
from polypath.options import configure
from polypath.plugin import hooks
from polypath_specs import InputError

BUILT_IN = "builtin"
KINDS = [name.removeprefix("polypath_") for name in vars(hooks) if name.startswith("polypath_")]


class PluginError(InputError):
    def __init__(self, plugin: object, message: str, line: int | None = None) -> None:
        super().__init__(plugin, message)

    def __str__(self) -> str:
        return f"plugin {super().__str__()}"


@dataclass(frozen=True)
class Entry:
    plugin: str
    target: Any

    def load(self) -> Any:
        try:
            return (
                pkgutil.resolve_name(self.target) if isinstance(self.target, str) else self.target
            )
        except Exception as error:
            raise PluginError(self.plugin, f"cannot load {self.target}: {error!r}") from error


class Registry:
    """The installed plugins, and any `extra` ones: modules or objects with hooks, by name."""

    def __init__(self, extra: Mapping[str, object] | None = None) -> None:
        manager = pluggy.PluginManager("polypath")
        manager.add_hookspecs(hooks)
        for point in entry_points(group="polypath"):
            self._register(manager, point.name, Entry(point.name, point.value).load())
        for name, plugin in (extra or {}).items():
            self._register(manager, name, plugin)
        self.entries: dict[str, dict[str, Entry]] = {kind: {} for kind in KINDS}
        for kind in KINDS:
            for hook in getattr(manager.hook, f"polypath_{kind}").get_hookimpls():
                self._collect(kind, hook)

    @staticmethod
    def _register(manager: pluggy.PluginManager, name: str, plugin: object) -> None:
        if (version := getattr(plugin, "POLYPATH_API", None)) != hooks.API_VERSION:
            raise PluginError(name, f"its POLYPATH_API is {version}; this is {hooks.API_VERSION}")
        try:
            manager.register(plugin, name)
            manager.check_pending()
        except (pluggy.PluginValidationError, ValueError) as error:
            raise PluginError(name, str(error)) from None

    def _collect(self, kind: str, hook: pluggy.HookImpl) -> None:
        try:
            offered = dict(hook.function())  # type: ignore[call-overload]
        except Exception as error:
            raise PluginError(hook.plugin_name, f"polypath_{kind} failed: {error!r}") from error
        # Names that are looked up together must differ.
        groups = (("domains", "stages", "presets"), ("lowerings", "activations"), (kind,))
        rivals = next(group for group in groups if kind in group)
        for name, target in offered.items():
            for rival in rivals:
                if taken := self.entries[rival].get(name):
                    raise PluginError(
                        hook.plugin_name, f"{name!r} is taken by plugin {taken.plugin}"
                    )
            self.entries[kind][name] = Entry(hook.plugin_name, target)

    def find(self, name: str, *kinds: str) -> tuple[str, Entry]:
        for kind in kinds:
            if name in self.entries[kind]:
                return kind, self.entries[kind][name]
        names = sorted(other for kind in kinds for other in self.entries[kind])
        close = difflib.get_close_matches(name, names, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(names)}"
        raise ValueError(f"{name!r} is not among the {kinds[0].replace('_', ' ')}; {hint}")

    def make(self, kind: str, choice: str | Mapping[str, Any]) -> Any:
        """A domain or rule, from its name or from a table of its `name` and options."""
        options = {"name": choice} if isinstance(choice, str) else dict(choice)
        _, entry = self.find(str(options.pop("name", "")), kind)
        return configure(entry.load(), options, self.make)

    @cached_property
    def lowerings(self) -> dict[str, Any]:
        rules = {}
        for name, entry in self.entries["lowerings"].items():
            rules[name] = _blamed(entry.target, name, entry.plugin)
        for name, entry in self.entries["activations"].items():
            rules[name] = _blamed(functools.partial(_apply, entry.target), name, entry.plugin)
        return rules


installed_plugins = functools.cache(Registry)


def _apply(make: Callable[..., Any], node: Any, x: Any) -> Any:
    return x.apply(make(**node.attributes))


def _blamed(rule: Callable[..., Any], operator: str, plugin: str) -> Callable[..., Any]:
    """A ValueError says that the model is at fault. Any other exception is the rule's own."""
    if plugin == BUILT_IN:  # these leave it to NumPy to notice shapes that do not fit
        return rule

    @functools.wraps(rule)
    def guarded(*arguments: Any) -> Any:
        try:
            return rule(*arguments)
        except (ValueError, MemoryError, OutOfTime):
            raise
        except Exception as error:
            message = f"its rule for {operator} failed: {error!r} at {origin_of(error)}"
            raise PluginError(plugin, message) from error

    return guarded


def origin_of(error: BaseException) -> str:
    """The file and line at which an exception left the code of a third party, or else arose."""
    frames = list(traceback.walk_tb(error.__traceback__))
    ours = ("polypath", "polypath_plugins", "polypath_specs", "numpy")
    theirs = [f for f in frames if f[0].f_globals.get("__name__", "").split(".")[0] not in ours]
    frame, line = (theirs or frames)[-1]
    return f"{frame.f_code.co_filename}:{line}"
