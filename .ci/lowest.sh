#!/usr/bin/env bash
# Runs the tests that lean most on libraries, with the oldest Python and dependencies that pyproject.toml allows.
set -euo pipefail
cd "$(dirname "$0")/.."

if [ -z "${NEOPHOBE_REQUIRE_PEERS:-}" ] && ! command -v micromamba >/dev/null; then
    echo "SKIPPED the tests of the lowest versions, which need micromamba." >&2
    exit 0
fi

# Made anew each time, since an installed version would stay when its bound is lowered.
venv="$PWD/.venv-lowest"
rm -rf "$venv"
micromamba create --quiet --yes --prefix "$venv" --channel conda-forge python=3.10 uv
uv=("$venv/bin/uv" pip)
"${uv[@]}" install --quiet --python "$venv" --resolution lowest-direct --editable .
# The tests' own packages come at their latest, and may not raise the others.
"${uv[@]}" list --python "$venv" --format freeze --exclude-editable >"$venv/lowest.txt"
"${uv[@]}" install --quiet --python "$venv" --constraint "$venv/lowest.txt" --group test playwright

export OPENBLAS_NUM_THREADS=1
# Every format, the encoder, saved models, the commands, the pages and a Foxglove server.
"$venv/bin/pytest" --numprocesses 2 --dist loadfile --suite quick "$@" \
    tests/recordings tests/imaging tests/survey tests/training/test_cameras.py tests/detectors/episodes \
    tests/persistence/test_migrations.py tests/test_cli.py tests/results tests/live/test_foxglove_types.py
# The review's server, by the tests that need no browser.
"$venv/bin/pytest" "$@" tests/review -k "cross_origin or outside_results or loopback"
