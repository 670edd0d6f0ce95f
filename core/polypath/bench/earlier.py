"""Which of a folder's earlier results still stand. Nothing here changes a file."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from polypath.bench import journal
from polypath.bench.instances import Instance
from polypath.bench.journal import Entry
from polypath.bench.runs import Contents, Settings, reader
from polypath.engine.chain import Step
from polypath.plugin.registry import installed_plugins
from polypath.version import __version__
from polypath_specs import InputError

# The results that the user has asked to replace. All but the last mean among the chosen instances.
Redo = Literal["nothing", "changed", "chosen", "all"]

# What a plugin can offer that bears on no verdict, unless the chain names it.
_INERT = ("commands", "perturbations", "presets", "stages")


@dataclass
class Earlier:
    settings: dict[str, Any]  # for the journal's first line
    kept: list[Entry] = field(default_factory=list)
    dropped: list[Entry] = field(default_factory=list)
    is_unreadable: bool = False  # there is a record that is damaged, or another program's

    @property
    def has_losses(self) -> bool:
        return self.is_unreadable or not all(entry.is_failure for entry in self.dropped)


def take_stock(folder: Path, chosen: Iterable[Instance], settings: Settings, redo: Redo) -> Earlier:
    """Raises InputError if going on would mix runs, or lose a result that `redo` does not cover."""
    earlier = Earlier(_described(settings))
    if redo == "all":
        try:
            earlier.dropped += _read(folder, "")[1]
        except InputError:
            earlier.is_unreadable = True
        return earlier
    afresh = "choose another --out, or replace all its results by --overwrite without a filter"
    old, entries = _read(folder, afresh)
    difference = _difference(old, earlier.settings)
    earlier.settings["versions"] = old.get("versions", {}) | earlier.settings["versions"]
    instances, read = {instance.key: instance for instance in chosen}, reader(settings.nnet_units)
    for entry in entries:
        instance = instances.get(entry.key)
        if instance and (redo == "chosen" or entry.is_failure):
            earlier.dropped.append(entry)
        elif difference and not entry.is_failure:
            raise InputError(folder, f"its results had another {difference}; {afresh}")
        elif not instance:
            earlier.kept.append(entry)
        elif not (change := _change(entry, instance, read(instance))):
            earlier.kept.append(replace(entry, expected=instance.expected))
        elif redo == "changed":
            earlier.dropped.append(entry)
        else:
            fix = "add --refresh to run what has changed again, or choose another --out"
            raise InputError(folder, f"{change} has changed for {entry.name}; {fix}")
    return earlier


def _read(folder: Path, fix: str) -> tuple[dict[str, Any], Iterable[Entry]]:
    if (path := folder / journal.NAME).exists():
        return journal.read_settings(path), journal.read_entries(path)
    if (path := folder / "results.csv").exists():
        raise InputError(path, f"it is of an unknown run; {fix}")
    return {}, ()


def _change(entry: Entry, instance: Instance, contents: Contents | InputError) -> str:
    if isinstance(contents, InputError):  # a file that is away for now is no reason to drop it
        source, cause, line = contents.args
        raise InputError(source, f"{cause}; the earlier result for {entry.name} is kept", line)
    if contents.digest != entry.digest:
        return "a file"
    return "the timeout" if instance.timeout != entry.timeout else ""


def _described(settings: Settings) -> dict[str, Any]:
    """All that results depend on. The chain counts by what it does, and not by its name."""
    steps = re.sub(r" at 0x\w+", "", repr(settings.steps)).encode()
    return {
        "polypath version": __version__,
        "--arithmetic": settings.arithmetic,
        "--nnet-units": settings.nnet_units,
        "--jobs": settings.jobs,
        "--cores": settings.cores,
        "--device": settings.device,
        "--chain": hashlib.sha256(steps).hexdigest()[:16],
        "--cluster": bool(settings.cluster),
        "versions": _versions(settings.steps),
    }


def _versions(steps: Sequence[Step]) -> dict[str, str]:
    """Of the runtime that replays witnesses, and of each plugin that could bear on a verdict."""
    import onnxruntime

    named = {("stages", step.name) for step in steps}
    plugins = {
        entry.plugin
        for kind, entries in installed_plugins().entries.items()
        for name, entry in entries.items()
        if kind not in _INERT or (kind, name) in named
    }
    versions = {"onnxruntime": onnxruntime.__version__}
    for point in metadata.entry_points(group="polypath"):
        if point.name in plugins and point.dist and point.dist.name != "polypath":
            versions[f"plugin {point.name}"] = point.dist.version
    return versions


def _difference(old: dict[str, Any], new: dict[str, Any]) -> str:
    """The first one. Units or a plugin that were added since had no part in the results."""
    if old.get("--nnet-units") is None:
        old = old | {"--nnet-units": new["--nnet-units"]}
    for name, value in new.items():
        if name != "versions" and old.get(name) != value:
            return name
    for name, version in new["versions"].items():
        if (before := old.get("versions", {}).get(name, version)) != version:
            return f"version of {name} ({before}, and now {version})"
    return ""
