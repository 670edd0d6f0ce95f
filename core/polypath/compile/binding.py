"""Pairing each network of a query with its model, and checking that the two fit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from polypath.model.files import Model, Port
from polypath_specs import Declaration, InputError, Network, Query


@dataclass(frozen=True)
class Binding:
    query: Query
    network: Network
    model: Model

    @property
    def inputs(self) -> list[Declaration]:
        return self.network.declared("input")

    @property
    def computed(self) -> list[Declaration]:
        return self.network.declared("hidden") + self.network.declared("output")

    def _mismatch(self, message: str) -> InputError:
        return InputError(self.query.source, f"{message} in {self.model.source}")

    def _ports(self, role: str, declared: list[Declaration], ports: list[Port]) -> list[Port]:
        if len(declared) != len(ports):
            listed = ", ".join(map(str, ports))
            raise self._mismatch(
                f"{len(declared)} {role} tensor declared, but there are {len(ports)} ({listed})"
            )
        for declaration, port in zip(declared, ports, strict=True):
            if declaration.element_type not in ("real", port.dtype.name) and not self._is_retyped:
                declared_as = f"{declaration.name} is declared {declaration.element_type}"
                raise self._mismatch(f"{declared_as}, but the {role} is {port}")
        return ports

    @property
    def _is_retyped(self) -> bool:
        """An isomorphic network may be declared in a type of its own."""
        return self.network.isomorphic_to is not None

    @cached_property
    def input_ports(self) -> list[tuple[Declaration, Port]]:
        ports = self._ports("input", self.inputs, self.model.inputs)
        return list(zip(self.inputs, ports, strict=True))

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shape in which each input is fed."""
        return [self._shape(*pair) for pair in self.input_ports]

    def _shape(self, declaration: Declaration, port: Port) -> tuple[int, ...]:
        if port.shape is None:
            return declaration.shape
        if self.query.version == "1.0":
            shape = [size or 1 for size in port.shape]
            if None in port.shape[1:]:  # not a batch axis, so the query has to tell its size
                shape[port.shape.index(None, 1)] = declaration.size // math.prod(shape)
            if math.prod(shape) == declaration.size:
                return tuple(shape)
            raise self._mismatch(f"{declaration.size} inputs X_i declared, but the input is {port}")
        pairs = zip(port.shape, declaration.shape, strict=False)
        if len(port.shape) == len(declaration.shape) and all(a in (None, b) for a, b in pairs):
            return declaration.shape
        raise self._mismatch(
            f"{declaration.name} is declared {list(declaration.shape)}, but the input is {port}"
        )

    @cached_property
    def tensors(self) -> list[str]:
        """The model's name for each of `computed`."""
        outputs = self._ports("output", self.network.declared("output"), self.model.outputs)
        return [d.tensor or "" for d in self.network.declared("hidden")] + [p.name for p in outputs]

    def check_result(self, declaration: Declaration, shape: tuple[int, ...]) -> None:
        if self.query.version == "1.0":
            if declaration.size != math.prod(shape):
                declared = f"{declaration.size} outputs Y_j declared"
                raise self._mismatch(f"{declared}, but the output has {math.prod(shape)}")
        elif declaration.shape != shape:
            declared = f"{declaration.name} is declared {list(declaration.shape)}"
            raise self._mismatch(f"{declared}, but its shape is {list(shape)}")


def bind(query: Query, models: Mapping[str | None, Model]) -> list[Binding]:
    """The key None is a model given without a name, which suits a query with one network."""
    with_models = [network.name for network in query.networks if network.equal_to is None]
    if len(with_models) == len(models) == 1 and (query.version == "1.0" or None in models):
        models = {with_models[0]: next(iter(models.values()))}
    names = {network.name for network in query.networks}
    if not set(with_models) <= models.keys() <= names:
        expected = " ".join(f"--network {name or 'NAME'}=MODEL" for name in with_models)
        raise InputError(query.source, f"the query takes exactly these models: {expected}")
    chosen: dict[str, Model] = {}
    for network in query.networks:
        model = chosen[network.equal_to] if network.equal_to else models[network.name]
        if network.equal_to and models.get(network.name, model).proto != model.proto:
            message = f"{network.name} is equal to {network.equal_to}, but their models differ"
            raise InputError(query.source, message)
        if network.isomorphic_to and _outline(model) != _outline(chosen[network.isomorphic_to]):
            message = (
                f"{network.name} is isomorphic to {network.isomorphic_to}, but their graphs differ"
            )
            raise InputError(query.source, message)
        chosen[network.name] = model
    return [Binding(query, network, chosen[network.name]) for network in query.networks]


def _outline(model: Model) -> list[str]:
    return sorted(node.op_type for node in model.proto.graph.node)
