#!/usr/bin/env bash
# Usage: run.sh COMMAND...
# Runs the command on two stand-in GPUs of 4 GiB, whose streams lag behind the host.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../../..")
source "$root/.ci/lib.sh"
toolkit=$(cuda_toolkit)
built=$(mktemp -d)
trap 'rm -rf "$built"' EXIT

"$root/c_tests/stand_ins/build.sh" "$built"
"${CC:-cc}" -Wall -Werror -shared -fPIC -isystem "$toolkit/include" -o "$built/runtime.so" \
    "$root/tests/python/stand_in/runtime.c" "$built/cuda/libcuda.so.1"
STAND_IN_LAG=16 LD_LIBRARY_PATH=$built/cuda LD_PRELOAD=$built/runtime.so "$@"
