"""The declarations of a query, in either version, and the variable that each name stands for."""

import itertools
import math
import re
from dataclasses import replace
from typing import cast

from polypath_specs.files import InputError
from polypath_specs.query import Declaration, Network, Role
from polypath_specs.scanner import Expression, Scan

MAX_VARIABLES = 2**24
ELEMENT_TYPES = (
    *("real", "float16", "float32", "float64", "bool"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
_SHAPE = re.compile(r"\[\s*(\d{1,9}(?:\s*,\s*\d{1,9})*)?\s*\]", re.ASCII)


def constants_network(scan: Scan, statements: list[Expression]) -> tuple[Network, dict[str, int]]:
    """Version 1.0: `X_i` and `Y_j` are the flattened input and output of one network."""
    names = list(scan.constants)
    for statement in statements:
        match statement:
            case [_, str(name), str(sort)] | ["declare-fun", str(name), [], str(sort)]:
                if sort.lower() != "real":
                    raise scan.error(f"{name} must be declared Real, not {sort}", statement)
                names.append(name)
            case _:
                raise scan.error("expected (declare-const NAME Real)", statement)
    declared = set(names)
    inputs = sum(name[0] == "X" for name in declared)
    outputs = len(declared) - inputs
    expected = [f"X_{i}" for i in range(inputs)] + [f"Y_{j}" for j in range(outputs)]
    variables = dict(zip(expected, itertools.count()))
    if stray := declared - variables.keys():
        name = min(stray, key=names.index)
        raise scan.error(f"{name}: variables are X_0, X_1, ... and Y_0, ... without gaps", name)
    if not inputs:
        raise InputError(scan.source, "the query declares no input")
    declarations = (
        Declaration("X", "input", "real", (inputs,), 0),
        Declaration("Y", "output", "real", (outputs,), inputs),
    )
    return Network("", declarations), variables


def declared_networks(
    scan: Scan, statements: list[Expression]
) -> tuple[list[Network], dict[str, int]]:
    """Version 2.0: one `declare-network` for each network."""
    networks: dict[str, Network] = {}
    variables, count = _Variables(), 0
    for statement in statements:
        if len(statement) < 2 or not isinstance(name := statement[1], str):
            raise scan.error("expected (declare-network NAME ...)", statement)
        if name in networks:
            raise scan.error(f"network {name} is declared twice", statement)
        network = Network(name, ())
        for clause in statement[2:]:
            if not isinstance(clause, Expression):
                raise scan.error(f"network {name} holds something not in brackets", statement)
            match clause:
                case ["equal-to" | "isomorphic-to" as kind, str(target)]:
                    if target not in networks:
                        raise scan.error(f"{target} is not an earlier network", clause)
                    if kind == "equal-to":
                        network = replace(network, equal_to=target)
                    else:
                        network = replace(network, isomorphic_to=target)
                case _:
                    declaration = _tensor(scan, clause, count)
                    if declaration.name in variables.tensors:
                        raise scan.error(f"{declaration.name} is declared twice", clause)
                    variables.tensors[declaration.name] = declaration
                    count += declaration.size
                    network = replace(network, declarations=(*network.declarations, declaration))
        if not (network.declared("input") and network.declared("output")):
            raise scan.error(f"network {name} needs an input and an output", statement)
        networks[name] = network
    if count <= len(scan.text) // 8:  # it may well mention them all, and in bulk they are faster
        for declaration in variables.tensors.values():
            variables.update(zip(_names(declaration), itertools.count(declaration.start)))
    return list(networks.values()), variables


class _Variables(dict[str, int]):
    """The variable for a name such as X[0,1], which is worked out when it is first asked for."""

    def __init__(self) -> None:
        self.tensors: dict[str, Declaration] = {}

    def __missing__(self, name: str) -> int:
        tensor, bracket, rest = name.partition("[")
        declaration, found = self.tensors.get(tensor), _SHAPE.fullmatch(bracket + rest or "[]")
        if not declaration or not found:
            raise KeyError(name)
        index, offset = list(map(int, found[1].split(","))) if found[1] else [], 0
        if len(index) != len(declaration.shape):
            raise KeyError(name)
        for place, size in zip(index, declaration.shape, strict=True):
            if place >= size:
                raise KeyError(name)
            offset = offset * size + place
        return declaration.start + offset


def _tensor(scan: Scan, clause: Expression, start: int) -> Declaration:
    words = [word for word in clause if isinstance(word, str)]
    roles = ("declare-input", "declare-hidden", "declare-output")
    if len(words) != len(clause) or len(words) < 3 or words[0] not in roles:
        raise scan.error("expected (declare-input|hidden|output NAME TYPE [SHAPE])", clause)
    keyword, name, typed_shape, *rest = words
    element_type, bracket, sizes = typed_shape.partition("[")
    element_type, shape_text = element_type.strip(), bracket + sizes or " ".join(rest) or "nothing"
    role = cast(Role, keyword.removeprefix("declare-"))
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise scan.error(f"{name} is not a valid name", clause)
    if element_type.lower() not in ELEMENT_TYPES:
        raise scan.error(f"unsupported element type {element_type}", clause)
    if not (found := _SHAPE.fullmatch(shape_text)):
        raise scan.error(f"expected a shape such as [1,5], found {shape_text}", clause)
    shape = tuple(map(int, found[1].split(","))) if found[1] else ()
    if 0 in shape or start + math.prod(shape) > MAX_VARIABLES:
        raise scan.error(f"a query has from 1 to {MAX_VARIABLES:,} variables", clause)
    if len(rest) != (role == "hidden"):
        raise scan.error('a hidden declaration, and no other, ends in "ONNX tensor"', clause)
    tensor = rest[0].strip('"') if rest else None
    return Declaration(name, role, element_type.lower(), shape, start, tensor)


def _names(declaration: Declaration) -> list[str]:
    if not declaration.shape:
        return [declaration.name]
    axes = [[str(i) for i in range(size)] for size in declaration.shape]
    return [f"{declaration.name}[{','.join(index)}]" for index in itertools.product(*axes)]
