"""Walking an ONNX graph and handing each node to its lowering rule."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polypath.model import runtime
from polypath.model.files import Model
from polypath.model.fusions import Fusions
from polypath.model.schema import attribute_value, dtype_of, proto, to_array
from polypath.model.tensor import Tensor, Value, check_size
from polypath_specs import InputError

_RANDOM = ("Random", "Bernoulli", "Multinomial")


@dataclass(frozen=True)
class OnnxNode:
    """What a rule is told about its node, apart from the inputs."""

    attributes: Mapping[str, Any]
    opset: int
    outputs: int
    dtype: np.dtype  # of its first input
    run: Callable[..., list[Any]]  # its outputs on constant inputs, from onnxruntime

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)


# Called as rule(node, *inputs). At least one input is a Tensor, and an omitted one is None. A rule
# returns a value or a list of them, and raises ValueError at what it cannot express.
Lowering = Callable[..., Any]


def exact(rules: Mapping[str, Lowering]) -> dict[str, Lowering]:
    """Mark rules whose operators never round, such as those that move or compare elements."""
    for rule in rules.values():
        rule.is_exact = True  # type: ignore[attr-defined]
    return dict(rules)


def describe(node: "proto.NodeProto") -> str:
    return f"node {node.name or next(iter(node.output), '')!r} ({operator_name(node)})"


def operator_name(node: "proto.NodeProto") -> str:
    standard = node.domain in ("", "ai.onnx", "ai.onnx.ml")
    return node.op_type if standard else f"{node.domain}.{node.op_type}"


def needed_nodes(model: Model, tensors: Sequence[str]) -> list["proto.NodeProto"]:
    wanted, nodes = set(tensors), []
    for node in reversed(model.proto.graph.node):
        if wanted.intersection(node.output):
            wanted.update(filter(None, node.input))
            nodes.append(node)
    return nodes[::-1]


def unsupported_nodes(
    model: Model, nodes: Sequence["proto.NodeProto"], rules: Mapping[str, Lowering]
) -> list["proto.NodeProto"]:
    """The nodes that have no rule, although their value varies."""
    varying, missing = {port.name for port in model.inputs}, []
    for node in nodes:
        if node.op_type.startswith(_RANDOM) or varying.intersection(node.input):
            if operator_name(node) not in rules:
                missing.append(node)
            if node.op_type not in ("Shape", "Size"):
                varying.update(filter(None, node.output))
    return missing


def lower(
    model: Model, inputs: Sequence[Tensor], tensors: Sequence[str], rules: Mapping[str, Lowering]
) -> list[Tensor]:
    """The named tensors of the model, as functions of `inputs`."""
    nodes = needed_nodes(model, tensors)
    if missing := unsupported_nodes(model, nodes, rules):
        others = sorted({operator_name(node) for node in missing} - {operator_name(missing[0])})
        also = f"; so are {', '.join(others)}" if others else ""
        raise InputError(model.source, f"{describe(missing[0])}: the operator is unsupported{also}")
    weights = {tensor.name: tensor for tensor in model.proto.graph.initializer}
    values: dict[str, Value] = {p.name: x for p, x in zip(model.inputs, inputs, strict=True)}

    dtypes = {port.name: port.dtype for port in model.inputs}

    def value_of(name: str) -> Value:
        if name in values:
            return values[name]
        if name not in weights:
            raise ValueError(f"no earlier node computes the tensor {name!r}")
        return to_array(weights[name])

    used = {*tensors, *(name for node in nodes for name in node.input if name)}
    place, fusions = "the graph", Fusions(nodes, values)
    try:
        for node in nodes:
            place = describe(node)
            operands = [value_of(name) if name else None for name in node.input]
            given = [
                dtypes.get(name, getattr(v, "dtype", None))
                for name, v in zip(node.input, operands, strict=True)
            ]
            if inputs[0].builder.rounding and _may_stay_in_float32(node, operands, rules):
                operands[0] = inputs[0].builder.constant(operands[0])
            results = _lower_node(model, node, operands, given, rules, fusions)
            if used.intersection(node.output[len(results) :]):
                raise ValueError(f"its output number {len(results) + 1} is unsupported")
            for name, result in zip(node.output, results, strict=False):
                if not name:  # an omitted output keeps its place
                    continue
                values[name] = result
                if isinstance(result, Tensor):
                    dtypes[name] = _result_type(node, given)
        place = "the graph"
        return [inputs[0].builder.constant(_finite(value_of(name), name)) for name in tensors]
    except InputError:
        raise
    except (ValueError, IndexError, KeyError, TypeError, ZeroDivisionError) as error:
        # Shapes and attributes that do not fit together surface in NumPy as any of these.
        cause = f"the attribute {error} is missing" if isinstance(error, KeyError) else error
        raise InputError(model.source, f"{place}: {cause}") from error


def _may_stay_in_float32(
    node: "proto.NodeProto", operands: list[Any], rules: Mapping[str, Lowering]
) -> bool:
    """Whether this is float16 arithmetic on constants, which has no one result to be folded to.

    The runtime may compute it in float32, and hand it on without rounding.
    """
    rule = rules.get(operator_name(node))
    if rule is None or getattr(rule, "is_exact", False) or node.op_type == "Cast":
        return False
    is_constant = not any(isinstance(operand, Tensor) for operand in operands)
    return is_constant and operands[0].dtype == np.float16


def _result_type(node: "proto.NodeProto", inputs: list[Any]) -> np.dtype:
    if node.op_type == "Cast":
        return dtype_of(next(a.i for a in node.attribute if a.name == "to"))
    if node.op_type.startswith(("Equal", "Greater", "Less")):
        return np.dtype(bool)
    if node.op_type == "Scaler":
        return np.dtype(np.float32)
    return inputs[1] if node.op_type == "Where" else inputs[0]


def _finite(value: Any, name: str) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and not np.isfinite(value).all():
        raise ValueError(f"{name!r} holds NaN or an infinity")
    return value


def _lower_node(
    model: Model,
    node: "proto.NodeProto",
    operands: list[Any],
    dtypes: list[Any],
    rules: Mapping[str, Lowering],
    fusions: Fusions,
) -> list[Value]:
    if node.op_type == "Constant" and node.attribute[0].name == "value":
        return [to_array(node.attribute[0].t)]
    named = list(zip(node.input, operands, strict=True))

    def run(*constants: Any) -> list[Any]:
        return runtime.fold(
            model, node, {n: v for n, v in zip(node.input, constants, strict=True) if n}
        )

    if not any(isinstance(operand, Tensor) for operand in operands):
        if node.op_type in ("ConstantOfShape", "Expand"):
            check_size(operands[-1].tolist())
        return [*run(*operands)]
    if node.op_type != "Clip":  # its limits may be infinite
        for name, operand in named:
            _finite(operand, name)
    attributes = {attribute.name: attribute_value(attribute) for attribute in node.attribute}
    if operator_name(node) not in rules:
        raise ValueError("the operator is unsupported")
    rule, tensors = rules[operator_name(node)], [v for v in operands if isinstance(v, Tensor)]
    builder, dtype = tensors[0].builder, _result_type(node, dtypes)
    if builder.rounding and dtype.kind == "f" and not getattr(rule, "is_exact", False):
        operands = [v.settled() if isinstance(v, Tensor) else v for v in operands]
        builder.arithmetic, builder.roundings = dtype, fusions.roundings_before(node)
    result = rule(OnnxNode(attributes, model.opset, len(node.output), dtypes[0], run), *operands)
    fusions.note(node, operands, builder)
    if builder.arithmetic is not None and isinstance(result, Tensor):
        result = fusions.widened(node, operands, result, dtype)
    builder.arithmetic = None
    if dtype.kind in "iu" and isinstance(result, Tensor) and not getattr(rule, "is_exact", False):
        if dtype.kind == "u":
            raise ValueError("arithmetic on unsigned integers is unsupported")
        result = result.limited(min(np.iinfo(dtype).max, 2**53))  # integers wrap around
    return list(result) if isinstance(result, list | tuple) else [result]
