"""Soundness checks for plugin authors. Each raises AssertionError at the first bound that fails."""

from polypath.testing.activations import check_activation
from polypath.testing.domains import check_domain, random_graph
from polypath.testing.lowerings import check_lowering

__all__ = ["check_activation", "check_domain", "check_lowering", "random_graph"]
