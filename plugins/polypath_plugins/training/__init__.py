"""Making models: `polypath harden` and `polypath watermark`, behind the extra `train`.

Only the two command modules are imported without it.
"""

from polypath.commands import require_extra


def start() -> None:
    require_extra("train", "torch", "pywt", "cryptography", "safetensors")
    import torch

    torch.set_num_threads(1)  # the networks are small, and results must not depend on the cores
