"""Where `harden` keeps one model, and whether the file that lies there is its own."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from polypath import InputError
from polypath.commands import read_bytes
from polypath.networks import read_weights
from polypath_plugins.training import storage


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    density: float
    temperature: float | None  # None for a plain model

    @property
    def name(self) -> str:
        kind = f"distilled_T{self.temperature:g}" if self.temperature else "plain"
        return f"{kind}_density{self.density:g}"

    @property
    def model(self) -> Path:
        return self.folder / f"{self.name}.onnx"

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def first_checkpoint(self) -> Path:
        """Of the plain model, or of a distilled one's teacher."""
        role = "_teacher" if self.temperature else ""
        return self.checkpoints / f"{self.name}{role}.safetensors"

    def student(self, rounds: int) -> Path:
        return self.checkpoints / f"{self.name}_student{rounds}.safetensors"

    def keep_copy(self, rounds: int) -> None:
        """Before the model is replaced by one that has trained for longer."""
        copy = self.checkpoints / f"{self.name}_rounds{rounds}.onnx"
        storage.write_file(copy, read_bytes(self.model))

    def rounds_of_model(self) -> int:
        """For how long it was trained, or 0 if there is none. Any other file there is refused."""
        if not self.model.exists():
            return 0
        if self.first_checkpoint.exists():
            # After an interruption the checkpoint is ahead of the model, which was copied before.
            for copy in self.checkpoints.glob(f"{self.name}_rounds*.onnx"):
                rounds = copy.stem.rpartition("_rounds")[2]
                if rounds.isdecimal() and read_bytes(copy) == read_bytes(self.model):
                    return int(rounds)
            weights = self._sorted_weights()
            students = self.checkpoints.glob(f"{self.name}_student*.safetensors")
            for checkpoint in students if self.temperature else [self.first_checkpoint]:
                state = storage.load(checkpoint)[0]
                if np.array_equal(weights, np.sort(state["weights"])):
                    return int(state["counts"][0])
        cause = "it is not the model of any checkpoint here, and would be replaced"
        raise InputError(self.model, f"{cause}; move it, or choose another --out")

    def _sorted_weights(self) -> np.ndarray:
        """Their names and layout in the file depend on the exporter's version."""
        try:
            arrays = [array.ravel() for array in read_weights(self.model)]
            return np.sort(np.concatenate([array for array in arrays if array.dtype == np.float32]))
        except (ValueError, TypeError):  # it is no model, or has no weights
            return np.empty(0)
