"""VNN-LIB queries: reading them, their normal form, and their truth on given values."""

from polypath_specs.files import InputError, read_bytes, read_text
from polypath_specs.normal_form import Disjuncts, normal_form
from polypath_specs.parser import parse_query, read_query
from polypath_specs.query import Declaration, Network, Query
from polypath_specs.truth import holds

__all__ = [
    "Declaration",
    "Disjuncts",
    "InputError",
    "Network",
    "Query",
    "holds",
    "normal_form",
    "parse_query",
    "read_bytes",
    "read_query",
    "read_text",
]
