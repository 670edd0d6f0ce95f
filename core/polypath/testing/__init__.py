"""Soundness checks for plugin authors. Each raises AssertionError at the first bound that fails."""

from polypath.testing.activations import check_activation
from polypath.testing.domains import check_domain
from polypath.testing.executions import random_graph
from polypath.testing.lowerings import check_lowering
from polypath.testing.stages import check_stage

__all__ = ["check_activation", "check_domain", "check_lowering", "check_stage", "random_graph"]
