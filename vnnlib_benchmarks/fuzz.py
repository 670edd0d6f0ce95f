"""Fuzz one of our parsers: python vnnlib_benchmarks/fuzz.py vnnlib|nnet|instances [libFuzzer flags]

It needs `pip install atheris`. Anything but a result or an InputError is a fault.
"""

import contextlib
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import atheris

with atheris.instrument_imports(
    include=["polypath_specs", "polypath.model.nnet", "polypath.bench"]
):
    import numpy as np

    from polypath.bench import read_instances
    from polypath.model.nnet import read_nnet
    from polypath_specs import InputError, holds, in_declared_types, normal_form, read_query

SEEDS = {
    "vnnlib": [
        """(declare-const X_0 Real)(declare-const X_1 Real) ; inputs\n(declare-const Y_0 Real)
        (assert (>= X_0 -1))(assert (< X_0 2.5e-1))(assert (<= (- 0.5) X_1 (/ 1 3)))
        (assert (or (and (<= X_1 1) (> Y_0 0)) (not (= (+ X_0 (* 2 Y_0)) 1)) false))""",
        """(vnnlib-version <2.0>)(declare-network a (declare-input U float32 [1,2])
        (declare-hidden H real [2] "h") (declare-output V float32 []))
        (declare-network b (equal-to a)
        (declare-input P real [1, 2]) (declare-output Q real []))
        (assert (and (>= U[0,0] 0.0) (== U[0,1] P[0,1]) (!= (* V Q H[1]) -0.5)))""",
    ],
    "nnet": [
        "// comment\n2,1,1,2,\n1,2,1,\n0,\n0,\n1,\n0,0,\n1,1,\n1.5,\n-2e0,\n0,\n1,\n1,1,\n0.5,\n"
    ],
    "instances": [
        "onnx,vnnlib,timeout\r\na.onnx,b.vnnlib,30.0\n"
        "\"[('f', 'a.onnx'), ('g', 'b')]\",q.vnnlib,5\n"
    ],
}


def _query(path: Path) -> None:
    query = read_query(path)
    if query.size < 1000:
        normal_form(in_declared_types(query))
        holds(query, np.zeros(query.size), [None] * len(query.declarations))


def main() -> None:
    target = sys.argv.pop(1)
    readers: dict[str, Callable[..., object]] = {
        "vnnlib": _query,
        "nnet": read_nnet,
        "instances": lambda path: read_instances([path]),
    }
    read = readers[target]
    with tempfile.TemporaryDirectory() as folder:
        path, corpus = Path(folder, "input"), Path(folder, "corpus")
        corpus.mkdir()
        for number, seed in enumerate(SEEDS[target]):
            (corpus / str(number)).write_text(seed)

        def one(data: bytes) -> None:
            path.write_bytes(data)
            with contextlib.suppress(InputError), np.errstate(all="ignore"):
                read(path)

        atheris.Setup([*sys.argv, str(corpus)], one)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
