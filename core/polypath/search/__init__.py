"""Branch and bound: one loop, whatever is being split."""

from polypath.search.frontier import Frontier, Outcome, Search, Splitter, pick
from polypath.search.rules import InputRule, NeuronRule
from polypath.search.runner import run_search

__all__ = [
    "Frontier",
    "InputRule",
    "NeuronRule",
    "Outcome",
    "Search",
    "Splitter",
    "pick",
    "run_search",
]
