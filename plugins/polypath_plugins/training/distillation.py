"""Federated training that resumes, and defensive distillation on top of it (Papernot et al.)."""

import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from polypath import InputError
from polypath_plugins.training import storage
from polypath_plugins.training.examples import Examples
from polypath_plugins.training.federated import Client, Federation
from polypath_plugins.training.messages import Codec
from polypath_plugins.training.model_files import ModelFiles
from polypath_plugins.training.network import Network

_SAVE_SECONDS = 1.0


@dataclass(frozen=True)
class Training:
    clients: int = 10
    rounds: int = 400
    density: float = 0.01
    temperature: float = 1.0
    rate: float = 3.0
    batch: int = 32
    seed: int = 0


def _client(network: Network, shard: Examples, number: int, plan: Training) -> Client:
    def step(weights: np.ndarray, round_: int) -> np.ndarray:
        """One step of a fixed length, since the gradient's own varies with the temperature."""
        batch = shard.batch(plan.batch, np.random.default_rng([plan.seed, number, round_]))
        logits = network.load(weights)(batch.x) / plan.temperature
        loss = torch.nn.functional.cross_entropy(logits, batch.y)
        parts = torch.autograd.grad(loss, list(network.parameters()))
        gradient = torch.cat([part.reshape(-1) for part in parts]).numpy()
        length = plan.rate * plan.temperature**0.25 / (1 + round_ / 200)
        return weights - np.float32(length / (np.linalg.norm(gradient) + 1e-12)) * gradient

    return step


def _settings(shards: list[Examples], plan: Training) -> dict[str, Any]:
    return asdict(replace(plan, rounds=0)) | {"inputs": [shard.digest for shard in shards]}


def read_checkpoint(
    shards: list[Examples], plan: Training, checkpoint: Path
) -> dict[str, np.ndarray] | None:
    """The state to go on from, if there is one. That of any other training is refused."""
    if not checkpoint.exists():
        return None
    state, earlier = storage.load(checkpoint)
    other = [
        f"other --{k}" for k, value in _settings(shards, plan).items() if earlier.get(k) != value
    ]
    if state["counts"][0] > plan.rounds:
        other.append("more --rounds")
    if other:
        raise InputError(checkpoint, f"it was trained with {other[0]}; choose another --out")
    return state


def train(shards: list[Examples], plan: Training, checkpoint: Path) -> tuple[Network, int]:
    """The network, and the bytes that were sent. It goes on from any checkpoint."""
    network = Network(shards[0].shape, shards[0].classes, False, plan.seed)
    clients = [_client(network, shard, number, plan) for number, shard in enumerate(shards)]
    codec = Codec([tensor.numel() for tensor in network.tensors()], plan.density)
    federation = Federation(network.flat(), clients, codec)
    settings = _settings(shards, plan)
    if state := read_checkpoint(shards, plan, checkpoint):
        federation.restore(state)
    saved = time.monotonic()
    while federation.rounds < plan.rounds:
        federation.round()
        if federation.rounds == plan.rounds or time.monotonic() > saved + _SAVE_SECONDS:
            storage.save(checkpoint, federation.state(), **settings)
            saved = time.monotonic()
    if not np.isfinite(federation.server.weights).all():
        raise InputError("--rate", "training has diverged; try a smaller one, in another --out")
    return network.load(federation.server.weights), federation.bytes


def distil(shards: list[Examples], plan: Training, files: ModelFiles) -> tuple[Network, int]:
    """Teacher and student both train at the temperature. Each client softens its own labels."""
    teacher, taught = train(shards, plan, files.first_checkpoint)
    soft = [replace(s, y=(teacher.logits(s.x) / plan.temperature).softmax(1)) for s in shards]
    # A teacher that has trained for longer gets a new student.
    student, learnt = train(soft, plan, files.student(plan.rounds))
    return student, taught + learnt
