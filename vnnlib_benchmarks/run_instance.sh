#!/usr/bin/env bash
# VNN-COMP: run_instance.sh v1 CATEGORY ONNX VNNLIB RESULT_FILE TIMEOUT
# The category is not passed on: the default chain goes by the problem's structure alone.
set -euo pipefail
[ "${1:-}" = v1 ] && [ $# -eq 6 ] ||
  { echo "usage: $0 v1 CATEGORY ONNX VNNLIB RESULT_FILE TIMEOUT" >&2; exit 2; }
python=${POLYPATH_VENV:-$(dirname "$0")/.venv}/bin/python
[ -x "$python" ] || python=python3
echo error > "$5"
# Any status but 0 would discard the result.
"$python" -P -m polypath.bench.competition "$3" "$4" "$5" "$6" || true
