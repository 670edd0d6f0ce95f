"""What a plugin's command shares with the built-in ones: options, workers and careful files."""

from polypath.cli.options import (
    Arithmetic,
    Chain,
    Clip,
    Cores,
    Device,
    Header,
    Inputs,
    Labels,
    Limit,
    Norm,
    Report,
    Shape,
    White,
    amount,
    numbers,
)
from polypath.cli.progress import Counter
from polypath.extras import require_extra
from polypath.machine.budget import machine_budget
from polypath.machine.executors import Lost, one_core_each
from polypath_specs.files import blaming, locked, new_folder, read_bytes, read_text, replacing

__all__ = [
    "Arithmetic",
    "Chain",
    "Clip",
    "Cores",
    "Counter",
    "Device",
    "Header",
    "Inputs",
    "Labels",
    "Limit",
    "Lost",
    "Norm",
    "Report",
    "Shape",
    "White",
    "amount",
    "blaming",
    "locked",
    "machine_budget",
    "new_folder",
    "numbers",
    "one_core_each",
    "read_bytes",
    "read_text",
    "replacing",
    "require_extra",
]
