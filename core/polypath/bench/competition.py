"""One instance as VNN-COMP's run_instance.sh gets it: ONNX VNNLIB RESULT_FILE TIMEOUT."""

import gc
import sys
import time
from pathlib import Path

from polypath.api import verify
from polypath.bench.instances import Instance, listed_models
from polypath.bench.runs import result_text
from polypath.machine.worker import leave
from polypath.version import STARTED
from polypath_specs import InputError
from polypath_specs.files import blaming


def main(onnx: str, vnnlib: str, result_file: str, timeout: str) -> None:
    instance = Instance("", Path(), onnx, vnnlib, listed_models(onnx, "ONNX"), float(timeout))
    seconds = max(instance.timeout - (time.monotonic() - STARTED), 0.0)
    result = verify(instance.locate(vnnlib), instance.networks, timeout=seconds)
    with blaming(result_file):
        Path(result_file).write_text(result_text(result), "utf-8")


if __name__ == "__main__":
    gc.set_threshold(200_000)
    try:
        main(*sys.argv[1:])
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        leave(2)
    leave(0)
