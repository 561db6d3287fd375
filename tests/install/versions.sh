#!/usr/bin/env bash
# Runs the tests beside the oldest and the newest torch and transformers that pyproject.toml allows.
# Each environment takes about 6 GB, and is kept under ENVIRONMENTS for the next run.
#
#   tests/install/versions.sh [old|new [PYTEST_ARGUMENT...]]
set -euo pipefail
cd "$(dirname "$0")/../.."

floor() { sed -n "s/.*\"$1>=\([0-9.]*\).*/$1==\1/p" pyproject.toml; }

check() (
  case $1 in
    old) wanted=("$(floor torch)" "$(floor transformers)") ;;
    new) wanted=(--upgrade torch transformers) ;;
    *) echo "$1 is neither old nor new" >&2; exit 2 ;;
  esac
  venv=${ENVIRONMENTS:-$PWD/build/versions}/$1
  shift
  [ -d "$venv" ] || "${PYTHON:-python3}" -m venv "$venv"
  export PATH=$venv/bin:$PATH
  unset PYTHONDONTWRITEBYTECODE  # Modules are compiled as they are used, which is quicker in all.
  grep -Ev '^(torch|transformers)==' constraints.txt >"$venv/constraints.txt"
  add() { pip install --quiet --no-compile --constraint "$venv/constraints.txt" "$@"; }
  add scikit-build-core nanobind cmake ninja setuptools wheel
  add --no-build-isolation --editable ".[serve,quantised,dev]" "${wanted[@]}"
  pip list 2>/dev/null | grep -E '^(torch|transformers) '
  OMP_WAIT_POLICY=passive pytest "$@"
)

if [ $# -gt 0 ]; then
  check "$@"
else
  check old
  check new
fi
