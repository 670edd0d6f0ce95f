"""Reading a query together with its models."""

import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from polypath.model.files import Model, read_model
from polypath.model.nnet import NnetUnits
from polypath.model.sources import ModelSource, as_model, is_module
from polypath_specs import Network, Property, Query, normal_form, parse_query, read_query
from polypath_specs.files import FilePath

QuerySource = FilePath | Query | Property
Networks = ModelSource | Mapping[str, ModelSource]

_RANDOM_POINTS = 5  # at which a module is compared with its export, besides a centre and 2 corners
_SHAPE_ADVICE = "give its shape as Property(inputs=SHAPE) or in a VNN-LIB 2.0 query"


def load_models(
    query: QuerySource, network: Networks, nnet_units: NnetUnits | None = None
) -> tuple[Query, dict[str | None, Model]]:
    """The query, and each network's model by its name."""
    if isinstance(query, Property):
        parsed, shape = parse_query(str(query), "property"), query.x.texts.shape
    else:
        parsed, shape = query if isinstance(query, Query) else read_query(query), None
    sources: Mapping[Any, ModelSource] = (
        network if isinstance(network, Mapping) else {None: network}
    )
    read, models = functools.cache(read_model), {}
    for name, source in sources.items():
        if isinstance(source, str | os.PathLike):
            models[name] = read(os.fspath(source), nnet_units)
        elif is_module(source):
            declared = next((n for n in parsed.networks if n.name == name), parsed.networks[0])
            examples = _examples(parsed, declared, shape)
            models[name] = as_model(source, examples, advice=_SHAPE_ADVICE)
        else:
            models[name] = as_model(source)
    return parsed, models


def _examples(
    query: Query, network: Network, shape: tuple[int, ...] | None
) -> list[list[np.ndarray]]:
    """Values for the network's inputs. VNN-LIB 1.0 has a batch of one, of this shape or flat."""
    examples = []
    for point in _points(query):
        example = []
        for declared in network.declared("input"):
            value = point[declared.variables]
            if declared.element_type.startswith(("int", "uint", "bool")):
                value = value.round().astype(declared.element_type)
            fed_shape = (1, *(shape or (-1,))) if query.version == "1.0" else declared.shape
            example.append(value.reshape(fed_shape))
        examples.append(example)
    return examples


def _points(query: Query) -> np.ndarray:
    """(points, variables) with inputs from the query's boxes, the first at a centre."""
    boxes, _ = normal_form(query)
    random, count = np.random.default_rng(0), len(query.inputs)
    shares = np.vstack(
        [np.full((3, count), [[0.5], [0], [1]]), random.random((_RANDOM_POINTS, count))]
    )
    lower, upper = np.zeros(count), np.ones(count)  # if there is no box, any points will do
    if len(boxes):
        chosen = np.linspace(0, len(boxes.lower) - 1, len(shares)).round().astype(int)
        lower, upper = boxes.lower[chosen], boxes.upper[chosen]
        # A side that is open is closed one unit from the other.
        lower = np.where(np.isfinite(lower), lower, np.where(np.isfinite(upper), upper, 0.5) - 1)
        upper = np.where(np.isfinite(upper), upper, lower + 1)
    points = np.zeros((len(shares), query.size))
    points[:, query.inputs] = (1 - shares) * lower + shares * upper
    return points
