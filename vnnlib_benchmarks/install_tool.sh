#!/usr/bin/env bash
# VNN-COMP: install_tool.sh v1
# Installs this checkout into $POLYPATH_VENV, by default the folder .venv beside this script.
set -euo pipefail
[ "${1:-}" = v1 ] || { echo "usage: install_tool.sh v1" >&2; exit 2; }
here=$(cd "$(dirname "$0")" && pwd)
environment=${POLYPATH_VENV:-$here/.venv}

for python in python3 python3.14 python3.13 python3.12 python3.11; do
  if "$python" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2> /dev/null; then
    "$python" -m venv "$environment"
    "$environment/bin/pip" install --quiet "$here/.."
    exec "$environment/bin/polypath" --version
  fi
done
echo "polypath needs Python 3.11 or newer with its venv module (on Ubuntu: python3-venv)" >&2
exit 1
