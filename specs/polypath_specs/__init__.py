"""VNN-LIB queries: reading them, their normal form, and their truth on given values."""

from polypath_specs.builder import Property
from polypath_specs.files import InputError, read_bytes, read_rows, read_text
from polypath_specs.floats import in_declared_types
from polypath_specs.normal_form import Disjuncts, normal_form
from polypath_specs.parser import parse_query, read_query
from polypath_specs.query import Declaration, Network, Query
from polypath_specs.truth import holds, is_witness, passes_checker

__all__ = [
    "Declaration",
    "Disjuncts",
    "InputError",
    "Network",
    "Property",
    "Query",
    "holds",
    "in_declared_types",
    "is_witness",
    "normal_form",
    "parse_query",
    "passes_checker",
    "read_bytes",
    "read_query",
    "read_rows",
    "read_text",
]
