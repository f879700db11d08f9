#!/usr/bin/env bash
# Usage: test-versions.sh WHEEL [TORCH_VERSION...]
# Runs the PyTorch tests on stand-in GPUs under each of those releases, by default all in
# torch-versions.txt. Each is installed beside the wheel, and removed again, since it takes 7 GB.
set -euo pipefail
wheel=$(realpath "$1")
shift
cd "$(dirname "$0")/../.."

test_version() {
    folder=$(mktemp -d)
    trap 'rm -rf "$folder"' EXIT
    python3 -m venv "$folder"
    "$folder/bin/pip" install --quiet --disable-pip-version-check --no-compile "$1" "torch==$2" numpy pytest
    # Dozens of tests import PyTorch in a new process, which is slow without bytecode.
    PYTHONDONTWRITEBYTECODE='' tests/python/stand_in/run.sh "$folder/bin/python" -m pytest -q -rf \
        -p no:cacheprovider --disable-warnings tests/python/pytorch -k 'not compile_once' | sed "s/^/$2: /"
}
export -f test_version

xargs -n 1 -P "$(nproc)" bash -euo pipefail -c 'test_version "$0" "$1"' "$wheel" \
    <<<"${*:-$(<python/tools/torch-versions.txt)}"
