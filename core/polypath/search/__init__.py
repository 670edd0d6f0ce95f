"""Branch and bound: one loop, whatever is being split."""

from polypath.search.frontier import BestFirst, DepthFirst
from polypath.search.loop import Outcome, Search, Splitter
from polypath.search.rules import InputRule, NeuronRule
from polypath.search.runner import run_search
from polypath.search.subproblems import Subproblems

__all__ = [
    "BestFirst",
    "DepthFirst",
    "InputRule",
    "NeuronRule",
    "Outcome",
    "Search",
    "Splitter",
    "Subproblems",
    "run_search",
]
