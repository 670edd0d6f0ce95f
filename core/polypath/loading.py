"""Reading a query together with its models."""

import functools
import math
import os
from collections.abc import Mapping
from typing import Any

from polypath.model.files import Model, read_model
from polypath.model.nnet import NnetUnits
from polypath.model.sources import ModelSource, as_model
from polypath_specs import Property, Query, parse_query, read_query
from polypath_specs.files import FilePath

QuerySource = FilePath | Query | Property
Networks = ModelSource | Mapping[str, ModelSource]


def load_models(
    query: QuerySource, network: Networks, nnet_units: NnetUnits | None = None
) -> tuple[Query, dict[str | None, Model]]:
    """The query, and each network's model by its name."""
    if isinstance(query, Property):
        parsed, known = parse_query(str(query), "property"), [[(1, *query.x.texts.shape)]]
    else:
        parsed, known = query if isinstance(query, Query) else read_query(query), []
    sources: Mapping[Any, ModelSource] = (
        network if isinstance(network, Mapping) else {None: network}
    )
    read, models = functools.cache(read_model), {}
    for name, source in sources.items():
        own = next((n for n in parsed.networks if n.name == name), parsed.networks[0])
        shapes = [declaration.shape for declaration in own.declared("input")]
        if parsed.version == "1.0":
            shapes = [(1, math.prod(shape)) for shape in shapes]
        if isinstance(source, str | os.PathLike):
            source = read(os.fspath(source), nnet_units)
        models[name] = as_model(source, [*known, shapes])
    return parsed, models
