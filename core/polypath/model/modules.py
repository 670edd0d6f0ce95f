"""Exporting a `torch.nn.Module`, and making sure that the export computes what the module does.

Import this only when there is a module, as it imports PyTorch.
"""

import copy
import io
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from polypath.model.files import Model, checked_model
from polypath.model.runtime import Runtime
from polypath.model.schema import proto
from polypath_specs import InputError

Example = Sequence[np.ndarray]  # a value for each input of the module

_EXPORTING = threading.Lock()  # the exporter keeps its state in globals

# How far the export may be off, as a share of the outputs' size. PyTorch and onnxruntime add up in
# different orders, which costs up to some hundreds of roundings in a deep network.
_TOLERANCE = 1e-4
_HALF_TOLERANCE = 1e-2  # in float16
_LEAST_SIZE = 1e-2  # of outputs, since those near zero have cancelled out of larger numbers

# These turn a tensor's values into something that a trace takes for a constant: a Python value,
# or a shape.
_ESCAPES = frozenset(
    """__array__ __bool__ __complex__ __contains__ __dlpack__ __float__ __index__ __int__ allclose
    argwhere data equal is_nonzero item masked_select nonzero numpy tolist unique
    unique_consecutive""".split()  # noqa: SIM905
)


def export(module: torch.nn.Module, examples: Sequence[Example], advice: str) -> Model:
    """The module in evaluation mode, at the shapes of the `examples`, on which the two must agree.

    Float64 examples take the module's own float type. `advice` says how to give another shape.
    """
    name = type(module).__name__
    shapes = ", ".join(str(list(value.shape)) for value in examples[0])
    with (
        _EXPORTING,
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        with _refusing(name, "it cannot be copied for export"):
            reference, traced = _copied(module), _copied(module)
        inputs = [_as_tensors(example, reference) for example in examples]
        with _refusing(name, f"it fails on inputs of shape {shapes}", advice):
            expected = [_run(reference, tensors, name) for tensors in inputs]
        with _refusing(name, "it cannot be exported to ONNX"):
            model = checked_model(name, _traced(traced, inputs[0]))
            _compare(model, inputs, expected)
    return model


@contextmanager
def _refusing(name: str, what: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # a module is the user's code, and may raise anything
        cause = str(error).strip().partition("\n")[0][:300] or type(error).__name__
        raise InputError(name, "; ".join(filter(None, [f"{what}: {cause}", advice]))) from error


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    """All that are in it, through lists, tuples and dicts."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(part)


def _copied(module: torch.nn.Module) -> torch.nn.Module:
    # Pruning and weight normalisation keep computed weights, which deepcopy would refuse.
    kept = (tensor for part in module.modules() for tensor in _tensors(vars(part)))
    copies = {id(tensor): tensor.detach().clone() for tensor in kept if not tensor.is_leaf}
    duplicate = copy.deepcopy(module, copies)
    duplicate.cpu()
    duplicate.eval()  # an overridden `train` need not return the module
    return duplicate


def _as_tensors(example: Example, module: torch.nn.Module) -> list[torch.Tensor]:
    weights = (*module.parameters(), *module.buffers())
    dtype = next((w.dtype for w in weights if w.is_floating_point()), torch.float32)
    return [torch.tensor(v, dtype=dtype if v.dtype == np.float64 else None) for v in example]


class _Watch(torch.overrides.TorchFunctionMode):
    """Follows what is computed from the inputs, and refuses to let Python read its values.

    A trace has only the branches that one input took. No number of samples could rule out another.
    """

    def __init__(self, inputs: Sequence[torch.Tensor], name: str) -> None:
        super().__init__()
        self.name = name
        # By their memory, which views share. They are kept so that it is not used again.
        self.derived = {_memory(tensor): tensor for tensor in inputs}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if not any(map(self._is_derived, _tensors([args, kwargs]))):
            return result
        called = getattr(function, "__name__", "")
        if called == "__get__":  # a property
            called = getattr(getattr(function, "__self__", None), "__name__", "")
        if self._escapes(called, args, result):
            raise InputError(
                self.name,
                f"its control flow or constants depend on the input's values (through {called}),"
                " which an export would freeze; use tensor operations such as torch.where",
            )
        written = args[0] if called == "__setitem__" else result
        self.derived.update({_memory(tensor): tensor for tensor in _tensors(written)})
        return result

    def _escapes(self, called: str, args: Any, result: Any) -> bool:
        if called == "__getitem__":  # a mask makes the shape depend on values
            masks = (index for index in _tensors(args[1:]) if index.dtype == torch.bool)
            return any(map(self._is_derived, masks))
        if called == "where":  # with one argument it is `nonzero`
            return isinstance(result, tuple)
        if called in ("tensor", "as_tensor", "new_tensor"):  # a list's items are read as numbers
            return any(isinstance(argument, list | tuple) for argument in args)
        return called in _ESCAPES

    def _is_derived(self, tensor: torch.Tensor) -> bool:
        return tensor.numel() > 0 and _memory(tensor) in self.derived


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _run(module: torch.nn.Module, inputs: list[torch.Tensor], name: str) -> list[np.ndarray]:
    clones = [tensor.clone() for tensor in inputs]  # a module may work in place
    with _Watch(clones, name):
        outputs = module(*clones)
    return [tensor.detach().double().numpy().copy() for tensor in _tensors(outputs)]


def _traced(module: torch.nn.Module, inputs: list[torch.Tensor]) -> "proto.ModelProto":
    # Attention layers have a fused path that cannot be exported. Gradients keep them off it.
    for weights in module.parameters():
        weights.requires_grad_(weights.is_floating_point())
    file = io.BytesIO()
    with torch.enable_grad():  # the newer exporter takes seconds, and more packages
        clones = tuple(tensor.clone() for tensor in inputs)
        torch.onnx.export(module, clones, file, dynamo=False)
    return proto.ModelProto.FromString(file.getvalue())


def _compare(
    model: Model, inputs: list[list[torch.Tensor]], expected: list[list[np.ndarray]]
) -> None:
    def refusal(difference: str) -> InputError:
        causes = "it may be random, keep state, or compute outside PyTorch's tracing"
        return InputError(model.source, f"its export is another function: {difference}; {causes}")

    if len(model.inputs) != len(inputs[0]):
        raise refusal(f"it uses {len(model.inputs)} of {len(inputs[0])} inputs")
    runtime = Runtime(model, [port.name for port in model.outputs])
    found = [runtime([tensor.numpy() for tensor in tensors]) for tensors in inputs]
    for ours, theirs in zip(found, expected, strict=True):
        shapes = [[list(value.shape) for value in side] for side in (ours, theirs)]
        if shapes[0] != shapes[1]:
            raise refusal(f"its outputs have the shapes {shapes[0]}, not {shapes[1]}")
    for number, port in enumerate(model.outputs):
        exported = np.array([outputs[number] for outputs in found])
        true = np.array([outputs[number] for outputs in expected])
        share = _HALF_TOLERANCE if port.dtype == np.float16 else _TOLERANCE
        size = np.abs(true[np.isfinite(true)]).max(initial=_LEAST_SIZE)
        differs = ~np.isclose(exported, true, share, share * size, equal_nan=True)
        if differs.any():
            values = f"{exported[differs][0]:.6g} where the module gives {true[differs][0]:.6g}"
            raise refusal(f"it gives {values}")
