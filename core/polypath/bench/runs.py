"""Running instances, here or on a cluster."""

import functools
import hashlib
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from polypath.api import Arithmetic, verify
from polypath.bench.instances import Instance
from polypath.engine.chain import Step
from polypath.engine.result import Result
from polypath.kernels import HOST
from polypath.machine.budget import Budget, machine_budget
from polypath.machine.executors import Cluster, Executor, Local, Lost
from polypath.model.files import Model, read_model
from polypath.model.nnet import NnetUnits
from polypath_specs import InputError, parse_query, read_text

_MOMENT = 2.0  # seconds, and at most a fifteenth of an instance's limit


def counterexample_text(result: Result) -> str:
    """As the competition's scorer reads it: the values alone."""
    if result.query_version != "1.0":
        return f"{result.assignment()}\n"
    pairs = [f"({v.name}_{i} {x})" for v in result.witness for i, x in enumerate(v.numbers())]
    return "(" + "\n ".join(pairs) + ")\n"


def result_text(result: Result) -> str:
    """The competition's result file."""
    if result.verdict != "sat":
        return result.verdict.replace("timed-out", "timeout") + "\n"
    return "sat\n" + counterexample_text(result)


@dataclass(frozen=True)
class Run:
    verdict: str  # sat, unsat, unknown, timeout or error
    seconds: float
    digest: str  # of the files as they were read
    note: str = ""
    stages: dict[str, float] = field(default_factory=dict)  # seconds by name
    counterexample: str = ""


class Contents(NamedTuple):
    query: str
    models: dict[str, Model]

    @classmethod
    def of(cls, instance: Instance, read: Callable[[Path], Model]) -> "Contents":
        models = {name: read(instance.locate(path)) for name, path in instance.models}
        return cls(read_text(instance.locate(instance.vnnlib)), models)

    @property
    def digest(self) -> str:
        """It covers external weights, and does not change when a file is unpacked or moved."""
        parts = [hashlib.sha256(self.query.encode()).hexdigest()]
        parts += [model.digest for model in self.models.values()]
        return hashlib.sha256("".join(parts).encode()).hexdigest()[:32]


def reader(nnet_units: NnetUnits | None) -> Callable[[Instance], Contents | InputError]:
    """For going through a list, in which neighbours often have the same model."""
    read = functools.lru_cache(8)(lambda path: read_model(path, nnet_units))

    def contents(instance: Instance) -> Contents | InputError:
        try:
            return Contents.of(instance, read)
        except InputError as error:
            return error

    return contents


@dataclass(frozen=True)
class Settings:
    steps: list[Step]
    arithmetic: Arithmetic = "declared"
    jobs: int | None = None
    cores: int | None = None
    device: str = HOST
    cluster: str | None = None
    nnet_units: NnetUnits | None = None

    def __call__(self, item: tuple[int, Instance, Any], budget: Budget) -> Run:
        """The job. An item brings its contents along, or else they are read here."""
        (_, instance, contents), start = item, time.monotonic()
        try:
            contents = contents or reader(self.nnet_units)(instance)
            if isinstance(contents, InputError):
                raise contents
            query = parse_query(contents.query, str(instance.locate(instance.vnnlib)))
            result = verify(
                query,
                contents.models.get("", contents.models),
                timeout=max(0.0, instance.timeout - (time.monotonic() - start)),
                chain=self.steps,
                arithmetic=self.arithmetic,
                cores=budget.cores,
                memory=budget.memory,
                device=budget.device,
            )
        except Exception as error:
            note = str(error) if isinstance(error, InputError) else repr(error)
            return Run("error", time.monotonic() - start, getattr(contents, "digest", ""), note)
        seconds = time.monotonic() - start
        stages = dict.fromkeys((s.name for s in result.stages), 0.0)
        for stage in result.stages:
            stages[stage.name] = round(stages[stage.name] + stage.seconds, 5)
        note = "; ".join(dict.fromkeys(s.failure for s in result.stages if s.failure))
        if result.verdict == "timed-out" or seconds > instance.timeout:
            return Run("timeout", seconds, contents.digest, note, stages)
        if result.verdict == "unknown":
            note = note or result.reason
        text = counterexample_text(result) if result.witness else ""
        return Run(result.verdict, seconds, contents.digest, note, stages, text)


def run_instances(
    instances: Mapping[int, Instance], settings: Settings
) -> Iterator[tuple[int, Run]]:
    """Each instance's number and run, as it ends.

    By default, every instance first gets a moment on one core, side by side with others, as an easy
    one cannot use more. Those that this leaves open start again, alone and with all cores.
    """
    machine, pending = machine_budget(settings.cores, None, settings.device), dict(instances)
    if settings.cluster:
        cluster = Cluster(settings.cluster, replace(machine, cores=settings.cores or 1))
        yield from _run_all(pending, settings, cluster)
        return
    if settings.jobs is None and machine.device == HOST and 1 < machine.cores < len(pending):
        everywhere = Local.dividing(machine, machine.cores)
        for number, run in _run_all(instances, settings, everywhere, brief=True):
            if run.verdict in ("sat", "unsat"):
                del pending[number]
                yield number, run
    yield from _run_all(pending, settings, Local.dividing(machine, settings.jobs or 1))


def _run_all(
    instances: Mapping[int, Instance], settings: Settings, executor: Executor, brief: bool = False
) -> Iterator[tuple[int, Run]]:
    read = reader(settings.nnet_units)

    def items() -> Iterator[tuple[Any, float]]:
        for number, instance in instances.items():
            if brief:
                instance = replace(instance, timeout=min(_MOMENT, instance.timeout / 15))
            yield (number, instance, settings.cluster and read(instance)), instance.timeout

    for (number, instance, _), run in executor.map(settings, items()):
        if isinstance(run, Lost):
            digest = getattr(read(instance), "digest", "")
            run = Run("timeout" if run.hung else "error", run.seconds, digest, run.cause)
        yield number, run
