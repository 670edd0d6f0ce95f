#!/usr/bin/env bash
# VNN-COMP: prepare_instance.sh v1 CATEGORY ONNX VNNLIB
# There is nothing to convert. This only brings the libraries into the page cache.
set -euo pipefail
[ "${1:-}" = v1 ] && [ $# -eq 4 ] || { echo "usage: $0 v1 CATEGORY ONNX VNNLIB" >&2; exit 2; }
python=${POLYPATH_VENV:-$(dirname "$0")/.venv}/bin/python
[ -x "$python" ] || python=python3
exec "$python" -P -c 'import onnxruntime, polypath.bench.competition'
