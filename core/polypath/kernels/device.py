"""Starting a PyTorch device, and making sure that its arithmetic is fit for proofs."""

from typing import Any

import numpy as np
import torch

from polypath.kernels import functions  # noqa: F401  (it fills the table of functions)
from polypath.kernels.tensor import DeviceArray, to_tensor
from polypath_specs import InputError


def _place(device: str) -> torch.device:
    return torch.device("cpu" if device == "torch" else device)


def put(array: np.ndarray, device: str) -> Any:
    return DeviceArray(to_tensor(array, _place(device)))


def free_memory(device: str) -> int:
    place = _place(device)
    cached = torch.cuda.memory_reserved(place) - torch.cuda.memory_allocated(place)
    return int(0.8 * (torch.cuda.mem_get_info(place)[0] + cached))


def start(device: str) -> None:
    place = _place(device)
    if place.type == "cuda" and (place.index or 0) >= torch.cuda.device_count():
        build = "" if torch.version.cuda else ", which was built without CUDA,"
        cause = f"PyTorch {torch.__version__}{build} finds no such GPU; leave out --device"
        raise InputError(f"device {device}", cause)
    # TF32 and its kind drop bits that the rounding terms count on.
    fine = torch.full((256, 256), 1 + 2.0**-20, dtype=torch.float32, device=place)
    if not (fine @ torch.eye(256, dtype=torch.float32, device=place) == fine).all():
        fix = 'call torch.set_float32_matmul_precision("highest"), and leave autocast and TF32 off'
        raise InputError(f"device {device}", f"its products are too coarse for a proof; {fix}")
