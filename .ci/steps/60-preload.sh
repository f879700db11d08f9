#!/usr/bin/env bash
# The preload and `vralloc run`, on the stand-in drivers.
source .ci/lib.sh
tools=$(venv preload pytest==9.2.0)

cargo build --locked --release --workspace
VRALLOC_HIP_INCLUDE=$(hip_headers)
export VRALLOC_HIP_INCLUDE
"$tools/bin/pytest" -q -rs -p no:cacheprovider tests/preload

# The programs that need a GPU are only compiled.
nvcc=$(cuda_toolkit)/bin/nvcc
objects=$(mktemp -d)
trap 'rm -rf "$objects"' EXIT
for source in tests/preload/gpu/{behaviour.cu,crowd.cu,full_card.cu,ipc.cu,ordered.cu,driver_api.c} bench/preload/*.cu; do
    "$nvcc" -Werror all-warnings -c "$source" -o "$objects/program.o"
done
