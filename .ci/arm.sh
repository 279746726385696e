#!/usr/bin/env bash
# Learns a model here, and holds its scores and events under qemu-aarch64, with the wheels that an Arm robot gets.
set -euo pipefail
cd "$(dirname "$0")/.."

if [ "$(uname -m)" = aarch64 ]; then
    echo "SKIPPED the emulation of Arm, since all tests run on it here." >&2
    exit 0
fi
if [ -z "${NEOPHOBE_REQUIRE_PEERS:-}" ] && ! { command -v micromamba && command -v qemu-aarch64; } >/dev/null; then
    echo "SKIPPED the test of Arm, which needs micromamba and qemu-aarch64." >&2
    exit 0
fi

python="${1:-.venv-all/bin/python}" # of this machine, with neophobe installed
venv="$PWD/.venv-arm"
if [ ! "$venv/.ready" -nt constraints.txt ]; then
    # The same version on both sides, so that this machine can choose the packages.
    version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
    rm -rf "$venv"
    micromamba create --quiet --yes --prefix "$venv" --channel conda-forge --platform linux-aarch64 --no-pyc \
        "python=$version" "sysroot_linux-aarch64>=2.28" libstdcxx
    "$python" -m uv pip install --quiet --python "$python" --target "$venv/wheels" --only-binary :all: \
        --python-platform aarch64-manylinux_2_28 --constraint constraints.txt --requirement pyproject.toml
    touch "$venv/.ready"
fi
exec timeout 900 "$python" .ci/arm.py "$venv"
