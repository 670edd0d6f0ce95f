"""From a query and its models to a Problem."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from polypath.compile.binding import Binding
from polypath.compile.forms import lower_forms
from polypath.compile.inputs import reduce_inputs
from polypath.compile.query_problem import QueryProblem
from polypath.compile.witness import Replay, flatten
from polypath.graph import Graph
from polypath.graph.cone import cone
from polypath.graph.pairing import pair_networks
from polypath.model.fidelity import check_fidelity
from polypath.model.lowering import Lowering, lower
from polypath.model.tensor import Builder, Tensor, concatenate
from polypath_specs import Declaration, Disjuncts, Query, normal_form
from polypath_specs.normal_form import Form

_WORTH_TRIMMING = 1 << 20  # multiply-adds in one pass; a cheaper graph is quick as it is
_TRIMMED_SHARE = 0.9  # of the cost; to save less, the graph's regular shape is not given up
_SCATTER = 0.7548776662  # 1 / the plastic number, whose multiples spread evenly modulo 1


def compile_problem(
    query: Query, bindings: Sequence[Binding], rules: Mapping[str, Lowering], rounding: bool = False
) -> QueryProblem:
    """With `rounding`, the graph also covers the errors of the models' own float arithmetic."""
    return compile_disjuncts(query, *normal_form(query), bindings, rules, rounding)


def compile_disjuncts(
    query: Query,
    original: Disjuncts,
    forms: list[Form],
    bindings: Sequence[Binding],
    rules: Mapping[str, Lowering],
    rounding: bool = False,
) -> QueryProblem:
    """The same for any disjuncts over the query's variables."""
    empty = not len(original)
    if empty:  # the models are still checked, on some box
        box, rows = np.zeros((1, len(query.inputs))), np.zeros((1, 0), int)
        original = Disjuncts(box, box, np.zeros(1, int), rows, rows + 0.0, rows > 0)
    if not original.form.size:  # nothing is asked of the outputs: one row that always holds
        shape, forms = (len(original), 1), [()]
        original = replace(
            original, form=np.zeros(shape, int), limit=np.ones(shape), strict=np.zeros(shape, bool)
        )
    ports = [pair for binding in bindings for pair in binding.input_ports]
    dtypes = np.repeat(
        [port.dtype.char for _, port in ports], [declared.size for declared, _ in ports]
    )
    inputs, disjuncts = reduce_inputs(original, forms, query.inputs, dtypes)
    tensor, start = inputs.tensor(rounding), 0
    tensors: dict[Declaration, Tensor] = {}
    for binding in bindings:
        size = sum(declaration.size for declaration in binding.inputs)
        tensors |= _lower_network(binding, tensor[start : start + size], rules)
        start += size
    replay = Replay(query, bindings, original, inputs)
    _check_fidelity(replay, disjuncts, tensors, rules)
    variables = [tensors[declaration] for declaration in query.declarations]
    graph = tensor.builder.graph(lower_forms(query, forms, disjuncts, variables))
    if len(bindings) > 1 and inputs.anchor.max() >= 0:
        graph = pair_networks(graph, *_first_box(disjuncts))
    graph = _trimmed(graph)
    possible = np.all(disjuncts.lower <= disjuncts.upper, axis=1)[disjuncts.box] & (not empty)
    if not possible.all():
        kept = np.flatnonzero(possible)
        disjuncts, replay.disjuncts = disjuncts.select(kept), original.select(kept)
    declared = tensor.builder.graph(concatenate(variables, 0))
    return QueryProblem(graph, disjuncts, replay, forms, declared)


def _trimmed(graph: Graph) -> Graph:
    """Without what no output depends on: a query may ask about a few pixels of a large image."""
    if sum(graph.costs) <= _WORTH_TRIMMING:
        return graph
    part, _ = cone(graph, graph.output, np.arange(graph.outputs), np.arange(graph.inputs))
    return part if sum(part.costs) < _TRIMMED_SHARE * sum(graph.costs) else graph


def _first_box(disjuncts: Disjuncts) -> np.ndarray:
    """(2, inputs) finite and in order, for sampling."""
    return np.sort(np.clip([disjuncts.lower[0], disjuncts.upper[0]], -1e6, 1e6), 0)


def _check_fidelity(
    replay: Replay,
    disjuncts: Disjuncts,
    tensors: Mapping[Declaration, Tensor],
    rules: Mapping[str, Lowering],
) -> None:
    """Compare each network with onnxruntime at three scattered points of the first box."""
    lower, upper = _first_box(disjuncts)
    fractions = np.modf(np.arange(3 * len(lower)).reshape(3, -1) ** 2 * _SCATTER + 0.4)[0]
    runs = [replay.run(replay.feeds(0, point)) for point in lower + fractions * (upper - lower)]
    given = [declaration for binding in replay.bindings for declaration in binding.inputs]
    points = np.array([replay.inputs.project(flatten(run, given)) for run in runs])
    for binding in replay.bindings:
        fed, expected = (
            np.array([flatten(run, part) for run in runs])
            for part in (binding.inputs, binding.computed)
        )

        def rounded(binding: Binding = binding, size: int = fed.shape[1]) -> Graph:
            builder = Builder(size, rounding=True)
            return _graph_of(binding, _lower_network(binding, builder.tensor(0), rules))

        ours = _graph_of(binding, tensors).evaluate(points)[-1]
        check_fidelity(binding.model, ours, expected, fed, rounded)


def _graph_of(binding: Binding, tensors: Mapping[Declaration, Tensor]) -> Graph:
    output = concatenate([tensors[declaration] for declaration in binding.computed], 0)
    return output.builder.graph(output)


def _lower_network(
    binding: Binding, inputs: Tensor, rules: Mapping[str, Lowering]
) -> dict[Declaration, Tensor]:
    """A flat tensor for each of the network's declarations."""
    tensors, start = {}, 0
    for declaration in binding.inputs:
        tensors[declaration] = inputs[start : start + declaration.size]
        start += declaration.size
    feeds = [
        tensor.reshape(shape)
        for tensor, shape in zip(tensors.values(), binding.shapes, strict=True)
    ]
    for declaration, result in zip(
        binding.computed, lower(binding.model, feeds, binding.tensors, rules), strict=True
    ):
        binding.check_result(declaration, result.shape)
        tensors[declaration] = result.reshape(-1)
    return tensors
